"""Running work in threads, a few items ahead, and reporting progress."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_JOBS = 4
REQUESTS_AT_ONCE = 16
"""For the small reads of remote files, each of which mostly waits."""

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


def in_threads(work: Callable[[T], R], items: Iterable[T], jobs: int) -> Generator[R, None, None]:
    """Like `Executor.map`, but items are drawn lazily, and the workers see the caller's limits."""
    from concurrent.futures import Future, ThreadPoolExecutor  # It imports logging, a tenth of a scan's time.

    pending: deque[Future[R]] = deque()
    threads = ThreadPoolExecutor(jobs)
    try:
        for item in items:
            pending.append(threads.submit(copy_context().run, work, item))
            if len(pending) >= 2 * jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def reading_each(read: Callable[[T], R], items: Iterable[T], is_remote: bool) -> list[R]:
    """Do many small reads. Parsing holds the interpreter's lock, so threads pay only where each request is slow."""
    return list(in_threads(read, items, REQUESTS_AT_ONCE) if is_remote else map(read, items))
