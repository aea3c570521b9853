"""Running work in threads, a few items ahead, and reporting progress."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_JOBS = 4
REQUESTS_AT_ONCE = 16
"""For the small reads of remote files, each of which mostly waits."""

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""

_closings: ContextVar[tuple[threading.Event, ...]] = ContextVar("closings", default=())
"""In a worker, one event for each `Workers` that it runs under."""


class _Abandoned(BaseException):
    """Ends work whose result nobody waits for. It is no `Exception`, which would be taken for a failed request."""


class Workers:
    """A pool of threads that see the caller's limits."""

    def __init__(self, count: int) -> None:
        from concurrent.futures import ThreadPoolExecutor  # It imports logging, a tenth of a scan's time.

        self._threads = ThreadPoolExecutor(count)
        self._closing = threading.Event()

    def submit(self, work: Callable[..., R], *arguments: Any) -> "Future[R]":
        context = copy_context()
        context.run(_closings.set, (*_closings.get(), self._closing))
        return self._threads.submit(context.run, work, *arguments)

    def close(self) -> None:
        """Drop the work that has not begun, and wait for the rest to end or to call `stop_if_abandoned`."""
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """Slow work calls this as it goes, so that Ctrl-C or another worker's error need not wait for it."""
    if any(event.is_set() for event in _closings.get()):
        raise _Abandoned


def in_threads(work: Callable[[T], R], items: Iterable[T], jobs: int) -> Generator[R, None, None]:
    """Like `Executor.map`, but items are drawn lazily."""
    pending: deque[Future[R]] = deque()
    with closing(Workers(jobs)) as workers:
        for item in items:
            pending.append(workers.submit(work, item))
            if len(pending) >= 2 * jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def reading_each(read: Callable[[T], R], items: Iterable[T], is_remote: bool) -> list[R]:
    """Do many small reads. Parsing holds the interpreter's lock, so threads pay only where each request is slow."""
    return list(in_threads(read, items, REQUESTS_AT_ONCE) if is_remote else map(read, items))
