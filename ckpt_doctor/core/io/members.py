"""Sources that lie inside another: a range of it, or what a compressed range inflates to."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache

from ckpt_doctor.core.findings import CheckpointError, corrupt
from ckpt_doctor.core.io.compression import Codec, inflate
from ckpt_doctor.core.io.scratch import scratch_failure, scratch_file
from ckpt_doctor.core.io.sources import Enclosure, Reader, Source

_HELD_IN_MEMORY = 1 << 20


class Window(Source):
    """`size` bytes of `whole`, from `offset` on."""

    def __init__(self, path: str, whole: Source, offset: int, size: int, enclosure: Enclosure | None = None) -> None:
        self.path, self.whole, self.offset, self.size = path, whole, offset, size
        self.is_remote, self.enclosure = whole.is_remote, enclosure

    @property
    def outermost(self) -> Source:
        return self.whole.outermost

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self.whole.open() as reader:
            yield _WindowReader(self, reader)


class _WindowReader(Reader):
    source: Window

    def __init__(self, source: Window, whole: Reader) -> None:
        self.source, self._whole = source, whole

    def expect(self, offset: int, length: int) -> None:
        self._whole.expect(self.source.offset + offset, length)

    def fill(self, buffer: memoryview, offset: int) -> None:
        self.source.require(offset, len(buffer))
        self._whole.fill(buffer, self.source.offset + offset)


class Inflated(Source, Reader):
    """What `packed` inflates to. It is kept in a nameless temporary file, which grows as far as it is read.

    A zip records the `size` and `crc` of a member. Any other stream tells its size only when all of it is inflated.
    """

    enclosure: Enclosure

    def __init__(
        self,
        path: str,
        packed: Source,
        codec: Codec,
        enclosure: Enclosure,
        size: int | None = None,
        crc: int | None = None,
    ) -> None:
        self.path, self.source, self.packed, self.codec = path, self, packed, codec
        self.enclosure, self.recorded_size, self.crc = enclosure, size, crc
        self.charged = size or 0
        """How many of its bytes the budget has been asked for."""
        self._size = size

    @property
    def size(self) -> int:  # type: ignore[override]  # Nothing sets a source's size.
        if self._size is None:
            self._size = _spool_of(self).inflate_all()
        return self._size

    @property
    def outermost(self) -> Source:
        return self.packed.outermost

    @property
    def damage(self) -> CheckpointError | None:
        """What is wrong with the part that has been inflated so far."""
        return _spool_of(self).damage

    def require_intact(self) -> None:
        """Inflate all of it, and raise if it is cut or damaged. What comes before the damage can still be read."""
        spool = _spool_of(self)
        spool.inflate_all()
        if spool.damage:
            raise spool.damage

    def open(self) -> AbstractContextManager[Reader]:
        return nullcontext(self)

    def peek(self, offset: int, length: int) -> bytes:
        return _spool_of(self).read(offset, length)

    def fill(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.read(offset, len(buffer))

    def read(self, offset: int, length: int) -> bytes:
        self.require(offset, length)
        spool = _spool_of(self)
        data = spool.read(offset, length)
        if len(data) < length:
            raise spool.damage or corrupt(self.path, f"it inflates to less than its {self.size:,} bytes")
        return data


class _Spool:
    def __init__(self, source: Inflated) -> None:
        self.damage: CheckpointError | None = None
        self._source, self._length = source, 0
        self._failure: CheckpointError | None = None
        self._blocks = inflate(source.packed, source.codec, source.recorded_size, source.crc)
        self._lock = threading.Lock()
        self._file = scratch_file(_HELD_IN_MEMORY)
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, length: int) -> bytes:
        """As many of these bytes as there are."""
        with self._lock:
            while self._length < offset + length and self._grow():
                pass
            if offset >= self._length:
                return b""
            self._file.seek(offset)
            return self._file.read(length)

    def inflate_all(self) -> int:
        with self._lock:
            while self._grow():
                pass
            return self._length

    def _grow(self) -> bool:
        """Add a block, unless the stream has ended or is damaged here."""
        if self._failure:
            raise self._failure
        try:
            block = next(self._blocks, b"")
            self._append(block)
        except CheckpointError as failure:
            if failure.finding.is_about_access:
                self._failure = failure
                raise
            self.damage = failure
            return False
        return bool(block)

    def _append(self, block: bytes) -> None:
        source, end = self._source, self._length + len(block)
        if end > source.charged:
            source.enclosure.budget.inflate(end - source.charged)
            source.charged = end
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(block)
        except OSError as failure:
            raise scratch_failure(failure) from failure
        self._length = end


_spool_of = lru_cache(maxsize=64)(_Spool)
release_inflated = _spool_of.cache_clear
