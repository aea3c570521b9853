"""Fetches the remote bytes that a sequence of work will read: ahead of it, in few requests, on many connections.

It only ever saves time. A read that was not announced, or not fetched, goes to the source as usual.
"""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from math import ceil
from operator import attrgetter
from typing import TYPE_CHECKING, Generic, TypeVar

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.sources import Extent, Reader, Source
from ckpt_doctor.core.parallel import REQUESTS_AT_ONCE, Workers

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

REQUEST_BYTES = 3 << 20
"""On a connection of 20 MB/s, this takes five times as long as waiting 30 ms for an answer."""
_GAP_WORTH_FETCHING = 1 << 16
_BATCH_BYTES_A_SOURCE = REQUEST_BYTES // 2
_LEAST_BATCH_BYTES, _MOST_BATCH_BYTES = 2 * REQUEST_BYTES, 128 << 20
_MOST_BATCH_ITEMS = 4096


@dataclass
class _Range:
    start: int
    data: memoryview
    failure: CheckpointError | None = None
    is_whole: bool = True

    def fetch(self, source: Source, begin: int, end: int, given_up: threading.Event) -> None:
        """Fill in a part. A refusal is kept for whoever reads the range, who knows what it means for the work.

        A network error ends all fetching ahead. The server may allow fewer connections, and then the plain reads
        succeed. Or it is down, and then the first of them says so, without each range going through its retries.
        """
        if given_up.is_set():
            self.is_whole = False
            return
        try:
            with source.open() as reader:
                reader.fill(self.data[begin:end], self.start + begin)
        except CheckpointError as failure:
            if failure.finding.code == Code.NETWORK_ERROR:
                self.is_whole = False
                given_up.set()
            else:
                self.failure = failure


@dataclass(eq=False)
class Fetched:
    """Ranges of remote sources that are in memory, in ascending order."""

    ranges: dict[Source, list[_Range]] = field(default_factory=dict)

    def open(self, source: Source) -> AbstractContextManager[Reader]:
        """Open any source. The reader serves from memory what it can."""
        return self._open(source) if source.is_remote and source in self.ranges else source.open()

    @contextmanager
    def _open(self, source: Source) -> Iterator[Reader]:
        with source.open() as reader:
            yield _FetchedReader(reader, self.ranges[source])


NOTHING_FETCHED = Fetched()


class _FetchedReader(Reader):
    def __init__(self, reader: Reader, ranges: list[_Range]) -> None:
        self.source, self._reader, self._ranges = reader.source, reader, ranges

    def expect(self, offset: int, length: int) -> None:
        if self._held(offset, length) is None:
            self._reader.expect(offset, length)

    def fill(self, buffer: memoryview, offset: int) -> None:
        held = self._held(offset, len(buffer))
        if held is None:
            self._reader.fill(buffer, offset)
        else:
            buffer[:] = held

    def _held(self, offset: int, length: int) -> memoryview | None:
        found = self._ranges[bisect_right(self._ranges, offset, key=attrgetter("start")) - 1]
        begin = offset - found.start
        if not 0 <= begin <= len(found.data) - length:
            return None
        if found.failure:
            raise found.failure
        return found.data[begin : begin + length] if found.is_whole else None


class _Batch(Generic[T]):
    """Neighbouring items, whose bytes are fetched together."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.size = 0
        self.fetched = Fetched()
        self.requests: list[Future[None]] = []
        self._wanted: dict[Source, list[tuple[int, int]]] = {}

    def add(self, item: T, extents: Iterable[Extent]) -> None:
        self.items.append(item)
        for source, offset, length in extents:
            if source.is_remote and offset < (stop := min(offset + length, source.size)):
                self._wanted.setdefault(source, []).append((offset, stop))
                self.size += stop - offset

    @property
    def is_full(self) -> bool:
        """A tensor of many ranks has a little in each file, so it takes more of them to fill a request."""
        enough = min(max(len(self._wanted) * _BATCH_BYTES_A_SOURCE, _LEAST_BATCH_BYTES), _MOST_BATCH_BYTES)
        return not self.size or self.size >= enough or len(self.items) >= _MOST_BATCH_ITEMS

    def start(self, workers: Workers, request_bytes: int, given_up: threading.Event) -> None:
        for source, spans in self._wanted.items():
            ranges = [_Range(start, memoryview(bytearray(stop - start))) for start, stop in _joined(spans)]
            self.fetched.ranges[source] = ranges
            for each in ranges:
                size = len(each.data)
                step = ceil(size / max(1, round(size / request_bytes)))  # Equal parts, so that none is tiny.
                for at in range(0, size, step):
                    self.requests.append(workers.submit(each.fetch, source, at, at + step, given_up))

    def finished(self) -> Iterator[tuple[T, Fetched]]:
        for request in self.requests:
            request.result()
        return ((item, self.fetched) for item in self.items)


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join spans that overlap or lie close together. The gaps may take about as many bytes as the spans."""
    allowance = sum(stop - start for start, stop in spans) + _GAP_WORTH_FETCHING
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and (gap := max(0, start - joined[-1][1])) <= min(_GAP_WORTH_FETCHING, allowance):
            allowance -= gap
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        else:
            joined.append((start, stop))
    return joined


def _batches(items: Iterable[T], extents_of: Callable[[T], Iterable[Extent]]) -> Iterator[_Batch[T]]:
    batch: _Batch[T] = _Batch()
    for item in items:
        batch.add(item, extents_of(item))
        if batch.is_full:
            yield batch
            batch = _Batch()
    yield batch


def fetching(
    items: Iterable[T],
    extents_of: Callable[[T], Iterable[Extent]],
    connections: int = REQUESTS_AT_ONCE,
    request_bytes: int = REQUEST_BYTES,
) -> Generator[tuple[T, Fetched], None, None]:
    """Give each item, in order, once the remote ones among its extents are in memory.

    An item's extents should take a few megabytes at most. Memory then grows only with `connections`.
    """
    pending: deque[_Batch[T]] = deque()
    given_up = threading.Event()

    def is_far_enough_ahead() -> bool:
        """Whether the later batches keep every connection busy while the first is worked on."""
        later = list(pending)[1:]
        has_many_requests = sum(len(batch.requests) or 1 for batch in later) >= 4 * connections
        return has_many_requests or sum(batch.size for batch in later) >= connections * request_bytes

    with closing(Workers(connections)) as workers:
        for batch in _batches(items, extents_of):
            batch.start(workers, request_bytes, given_up)
            pending.append(batch)
            while pending and (not pending[0].requests or is_far_enough_ahead()):
                yield from pending.popleft().finished()
        while pending:
            yield from pending.popleft().finished()
