"""Reading out of order from storages that can only be read cheaply in order: deflated or remote ones."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache

from zlib_ng.zlib_ng import crc32

from ckpt_doctor.core.io.fetching import NOTHING_FETCHED, REQUEST_BYTES, Fetched, fetching
from ckpt_doctor.core.io.members import release_inflated
from ckpt_doctor.core.io.scratch import scratch_failure, scratch_file
from ckpt_doctor.core.io.sources import Reader, Source
from ckpt_doctor.core.io.storages import BLOCK, Storage
from ckpt_doctor.core.parallel import REQUESTS_AT_ONCE


def needs_spool(storage: Storage, *, scattered: bool) -> bool:
    return storage.deflated_size is not None or (scattered and storage.source.is_remote)


@contextmanager
def random_access(storage: Storage, fetched: Fetched, *, scattered: bool, stop: int) -> Iterator[tuple[Reader, int]]:
    """A reader, and the offset in it of the storage's first byte. Nothing past `stop` may be read."""
    if not needs_spool(storage, scattered=scattered):
        with fetched.open(storage.source) as reader:
            begin = storage.data_offset(reader)
            storage.source.require(begin, stop)
            yield reader, begin
        return
    spool = _spool_of(storage)
    with spool.lock:
        spool.extend(stop, fetched)
        yield spool, 0


def checked_copy(storage: Storage, holder: str) -> Storage:
    """The same bytes, spooled whole and held against the CRC before any is read. `holder` names a tensor in it.

    A CRC that is taken of another download would vouch for other bytes.
    """
    return Storage(_CheckedCopy(storage, holder), 0, storage.size, storage.name, big_endian=storage.big_endian)


class _CheckedCopy(Source):
    def __init__(self, storage: Storage, holder: str) -> None:
        self.path, self.size = storage.source.path, storage.size
        self._storage, self._holder = storage, holder

    @contextmanager
    def open(self) -> Iterator[Reader]:
        spool = _spool_of(self._storage)
        with spool.lock:
            spool.extend(self.size, NOTHING_FETCHED)
            if spool.crc != self._storage.crc:
                raise self._storage.mismatch(spool.crc, self._holder)
            yield spool


class _Spool(Reader):
    """The start of a storage in a nameless temporary file, which grows as far as it is read."""

    def __init__(self, storage: Storage) -> None:
        self.source = storage.source
        self.lock = threading.Lock()
        self._storage = storage
        self._file = scratch_file(BLOCK // 4)
        weakref.finalize(self, self._file.close)
        self._length = 0
        self.crc = 0

    def extend(self, stop: int, fetched: Fetched) -> None:
        if stop <= self._length:
            return
        # Inflating starts over each time, so grow by doubling.
        stop = min(max(stop, 2 * self._length), self._storage.size - self._storage.lost)
        self._file.seek(self._length)
        if self._storage.deflated_size is not None:
            self._append(stop, fetched)
            return
        # Even a short storage is cut so that every connection has a part.
        step = min(max((stop - self._length) // REQUESTS_AT_ONCE, BLOCK // 2), REQUEST_BYTES)
        spans = [(start, min(start + step, stop)) for start in range(self._length, stop, step)]
        with closing(fetching(spans, lambda span: self._storage.extents(*span), request_bytes=step)) as parts:
            for (_, end), part in parts:
                self._append(end, part)

    def _append(self, stop: int, fetched: Fetched) -> None:
        with fetched.open(self.source) as reader:
            for block in self._storage.blocks(reader, self._length, stop):
                try:
                    self._file.write(block)
                except OSError as failure:
                    raise scratch_failure(failure) from failure
                self._length += len(block)
                self.crc = crc32(block, self.crc)

    def fill(self, buffer: memoryview, offset: int) -> None:
        self._file.seek(offset)
        buffer[:] = self._file.read(len(buffer))


_spools = lru_cache(maxsize=64)(_Spool)
_lock = threading.Lock()


def _spool_of(storage: Storage) -> _Spool:
    with _lock:  # Or two threads that start on one storage would each download it.
        return _spools(storage)


def release_spools() -> None:
    """Give up all temporary files. Whatever is read again is fetched or inflated again."""
    _spools.cache_clear()
    release_inflated()
