"""Running work on an executor, a few items ahead, and reporting progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_JOBS = 4

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class Threads(ThreadPoolExecutor):
    """A thread pool whose workers see the caller's limits."""

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        return super().submit(copy_context().run, fn, *args, **kwargs)


def in_order(executor: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Like `Executor.map`, but it draws items lazily, so memory does not grow with their number."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(work, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def in_threads(work: Callable[[T], R], items: Iterable[T], jobs: int) -> Iterator[R]:
    with Threads(jobs) as threads:
        yield from in_order(threads, work, items, 2 * jobs)
