"""Bytes with a size that can be read at an offset."""

import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, os_failure, refusal
from ckpt_doctor.core.help import COPY_AGAIN
from ckpt_doctor.core.limits import Budget


class Reader(ABC):
    """An open source. A read returns all that was asked for, or raises `CheckpointError`."""

    source: "Source"

    @abstractmethod
    def fill(self, buffer: memoryview, offset: int) -> None: ...

    def expect(self, offset: int, length: int) -> None:  # noqa: B027
        """A hint that these bytes are read next, in order."""

    def read(self, offset: int, length: int) -> bytes:
        self.source.require(offset, length)
        buffer = bytearray(length)
        self.fill(memoryview(buffer), offset)
        return bytes(buffer)

    def view(self, offset: int, length: int) -> memoryview:
        """As `read`, but without a copy if the bytes are in memory."""
        return memoryview(self.read(offset, length))


class Enclosure(NamedTuple):
    """The archives around a member."""

    budget: Budget
    depth: int


class Source(ABC):
    """A local file, a URL or bytes in memory. Picklable, and holds nothing open."""

    path: str
    size: int
    is_remote = False
    enclosure: Enclosure | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def outermost(self) -> "Source":
        """The file on a disk or at a URL that it lies in, which is itself unless it is an archive's member."""
        return self

    @abstractmethod
    def open(self) -> AbstractContextManager[Reader]:
        """Raises `input-changed` if the bytes are no longer those that were listed."""

    def read(self, offset: int, length: int) -> bytes:
        with self.open() as reader:
            return reader.read(offset, length)

    def peek(self, offset: int, length: int) -> bytes:
        """As many of these bytes as there are."""
        if offset and offset >= self.size:
            return b""
        return self.read(offset, min(length, self.size - offset))

    def require(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            message = f"the file has {self.size:,} bytes, but describes data up to byte {offset + length:,}"
            raise refusal(Code.TRUNCATED, self.path, message, COPY_AGAIN)


def changed(path: str) -> CheckpointError:
    help = "wait until the save or download has ended, then run the command again"
    return refusal(Code.INPUT_CHANGED, path, "the file changed while it was being read", help)


def absolute(path: str) -> str:
    """Put the working directory before a relative path. `..` is kept, since it may follow a link.

    A run that rotates its checkpoints can delete the working directory, which must not matter to an absolute path.
    """
    if os.path.isabs(path):
        return path
    try:
        return os.path.join(os.getcwd(), path)
    except FileNotFoundError:
        help = "change to a folder that exists, or give an absolute path"
        raise refusal(Code.MISSING_FILE, path, "the working directory has been deleted", help) from None


def _stamp(status: os.stat_result) -> tuple[int, int]:
    # No inode or device number: they differ between the nodes of a cluster.
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class LocalFile(Source):
    path: str
    size: int
    modified_ns: int
    absolute_path: str

    @classmethod
    def at(cls, path: str) -> "LocalFile":
        """Note a file's size and time. One that cannot be reached, such as a dangling link, fails when opened."""
        try:
            size, modified_ns = _stamp(os.stat(path))
        except OSError:
            size = modified_ns = 0
        return cls(path, size, modified_ns, absolute(path))

    @contextmanager
    def open(self) -> Iterator[Reader]:
        try:
            descriptor = os.open(self.absolute_path, os.O_RDONLY)
        except OSError as failure:
            raise os_failure(self.path, failure) from failure
        try:
            self._require_unchanged(descriptor)
            yield _LocalReader(self, descriptor)
            self._require_unchanged(descriptor)
        finally:
            os.close(descriptor)

    def _require_unchanged(self, descriptor: int) -> None:
        if _stamp(os.fstat(descriptor)) != (self.size, self.modified_ns):
            raise changed(self.path)


class _LocalReader(Reader):
    def __init__(self, source: LocalFile, descriptor: int) -> None:
        self.source = source
        self._descriptor = descriptor

    def fill(self, buffer: memoryview, offset: int) -> None:
        try:
            while (count := os.preadv(self._descriptor, [buffer], offset)) < len(buffer):
                if not count:
                    self.source.require(offset, len(buffer))
                    raise changed(self.source.path)
                buffer, offset = buffer[count:], offset + count
        except OSError as failure:
            raise os_failure(self.source.path, failure) from failure


class InMemory(Source, Reader):
    """Bytes that were held inside a pickle. `path` is the file that they came from."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.size, self.source = path, len(data), self
        self._data = data

    def open(self) -> AbstractContextManager[Reader]:
        return nullcontext(self)

    def fill(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        buffer[:] = memoryview(self._data)[offset : offset + len(buffer)]

    def read(self, offset: int, length: int) -> bytes:
        self.require(offset, length)
        return self._data[offset : offset + length]


class Zeros(Reader, Source):  # In the other order, `Source.read` would call itself.
    """Zero bytes that lie in no file, such as padding."""

    path = "<zeros>"

    def __init__(self, size: int) -> None:
        self.size, self.source = size, self

    def open(self) -> AbstractContextManager[Reader]:
        return nullcontext(self)

    def fill(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        buffer[:] = bytes(len(buffer))


class ReadAhead(Reader):
    """Serves small ascending reads from one larger request, which never goes past `end`."""

    def __init__(self, reader: Reader, window: int, end: int | None = None) -> None:
        self.source = reader.source
        self._reader, self._window = reader, window
        self._end = self.source.size if end is None else min(end, self.source.size)
        self._start, self._held = 0, memoryview(b"")

    def view(self, offset: int, length: int) -> memoryview:
        begin = offset - self._start
        if 0 <= begin <= len(self._held) - length:
            return self._held[begin : begin + length]
        return super().view(offset, length)

    def fill(self, buffer: memoryview, offset: int) -> None:
        begin = offset - self._start
        if 0 <= begin < len(self._held):
            known = self._held[begin : begin + len(buffer)]
            buffer[: len(known)] = known
            buffer, offset = buffer[len(known) :], offset + len(known)
        ahead = min(self._window, self._end - offset)
        if len(buffer) >= max(ahead, 1):
            self._reader.fill(buffer, offset)
        elif buffer:
            self._start, self._held = offset, memoryview(self._reader.read(offset, ahead))
            buffer[:] = self._held[: len(buffer)]


class Extent(NamedTuple):
    source: Source
    offset: int
    length: int


class Joined(Source):
    """Ranges of other sources, end to end. `path` is for messages."""

    def __init__(self, path: str, extents: Sequence[Extent]) -> None:
        self.path, self.extents = path, extents
        *self.starts, self.size = accumulate((extent.length for extent in extents), initial=0)
        self.is_remote = any(extent.source.is_remote for extent in extents)

    @property
    def outermost(self) -> Source:
        return self.extents[-1].source.outermost if self.extents else self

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
