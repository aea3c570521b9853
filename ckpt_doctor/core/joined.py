"""Ranges of several sources, read as one."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import NamedTuple

from ckpt_doctor.core.sources import Reader, Source


class Extent(NamedTuple):
    source: Source
    offset: int
    length: int


class Joined(Source):
    """`path` is for messages."""

    def __init__(self, path: str, extents: Sequence[Extent]) -> None:
        self.path, self.extents = path, extents
        *self.starts, self.size = accumulate((extent.length for extent in extents), initial=0)
        self.is_remote = any(extent.source.is_remote for extent in extents)

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with ExitStack() as opened:
            yield _JoinedReader(self, opened)


class _JoinedReader(Reader):
    source: Joined

    def __init__(self, source: Joined, opened: ExitStack) -> None:
        self.source, self._opened = source, opened
        self._readers: dict[str, Reader] = {}

    def fill(self, buffer: memoryview, offset: int) -> None:
        self.source.require(offset, len(buffer))
        while buffer:
            index = bisect_right(self.source.starts, offset) - 1
            source, begin, length = self.source.extents[index]
            if source.path not in self._readers:
                self._readers[source.path] = self._opened.enter_context(source.open())
            skipped = offset - self.source.starts[index]
            part = buffer[: length - skipped]
            self._readers[source.path].fill(part, begin + skipped)
            buffer, offset = buffer[len(part) :], offset + len(part)
