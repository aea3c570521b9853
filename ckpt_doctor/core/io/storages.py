"""A range of a source that tensors are views on."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, refusal
from ckpt_doctor.core.help import COPY_AGAIN
from ckpt_doctor.core.io.sources import Extent, InMemory, Reader, Source

BLOCK = 1 << 20
ZIP_HEADER = struct.Struct("<4s22xHH")
ZIP_HEADER_MAGIC = b"PK\3\4"
_FEW_BYTES = 1 << 16
_ZIP_HEADER_ROOM = 1024
_MOST_DEFLATED_AT_ONCE = 8 << 20


@dataclass(eq=False, slots=True)
class Storage:
    source: Source
    offset: int
    size: int
    name: str = ""
    crc: int = 0
    """0 means that none was stored."""
    behind_zip_header: bool = False
    """`offset` is that of a zip member's header. It is read with the data, which saves a request per tensor."""
    deflated_size: int | None = None
    big_endian: bool = False
    lost: int = 0
    """How many of the last bytes are not in the file."""
    key: str = ""
    """What a torch pickle calls it."""
    _header_size: int = field(default=0, init=False, repr=False)
    """That of the zip header, once it has been read."""

    @classmethod
    def holding(cls, data: bytes, path: str) -> "Storage":
        return cls(InMemory(path, data), 0, len(data))

    @property
    def stored_size(self) -> int:
        return self.size if self.deflated_size is None else self.deflated_size

    def data_offset(self, reader: Reader) -> int:
        if self.behind_zip_header and not self._header_size:
            magic, name_length, extra_length = ZIP_HEADER.unpack(reader.view(self.offset, ZIP_HEADER.size))
            if magic != ZIP_HEADER_MAGIC:
                message = f"the zip header of {self.name} at byte {self.offset:,} is overwritten"
                raise corrupt(self.source.path, message)
            self._header_size = ZIP_HEADER.size + name_length + extra_length
        return self.offset + self._header_size

    def extents(self, start: int, stop: int) -> list[Extent]:
        """What of the source is likely to be read for these bytes. A long deflated storage is left to be streamed."""
        if self.deflated_size is not None:
            start, stop = 0, self.deflated_size if self.deflated_size <= _MOST_DEFLATED_AT_ONCE else 0
        if start >= stop:
            return []
        return [Extent(self.source, self.offset + start, self.end_of(stop) - self.offset - start)]

    def end_of(self, stop: int) -> int:
        """An offset in the source that the first `stop` bytes are likely to end before, found without a read."""
        return self.offset + stop + (_ZIP_HEADER_ROOM if self.behind_zip_header else 0)

    def require(self, stop: int) -> None:
        if stop > self.size - self.lost:
            message = f"{self.lost:,} of the {self.size:,} bytes of {self.name} are not in the file"
            raise refusal(Code.TRUNCATED, self.source.path, message, COPY_AGAIN)

    def blocks(self, reader: Reader, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """The bytes from `start` to `stop`, each block but the last `BLOCK` long and valid until the next."""
        stop = self.size if stop is None else stop
        if start >= stop:
            return
        self.require(stop)
        begin = self.data_offset(reader)
        if self.deflated_size is not None:
            yield from self._inflate(reader, begin, start, stop)
            return
        if stop - start <= _FEW_BYTES:
            yield reader.view(begin + start, stop - start)
            return
        self.source.require(begin + start, stop - start)
        reader.expect(begin + start, stop - start)
        buffer = memoryview(bytearray(min(BLOCK, stop - start)))
        for position in range(start, stop, BLOCK):
            block = buffer[: stop - position]
            reader.fill(block, begin + position)
            yield block

    def _inflate(self, reader: Reader, begin: int, start: int, stop: int) -> Iterator[memoryview]:
        from zlib_ng import zlib_ng

        inflater = zlib_ng.decompressobj(-15)
        end = begin + self.stored_size
        reader.expect(begin, self.stored_size)
        position, packed = 0, b""
        while position < stop:
            wanted = min(BLOCK, (start if position < start else stop) - position)
            block = bytearray()
            while len(block) < wanted:
                if not packed and begin < end:
                    packed = reader.read(begin, min(BLOCK, end - begin))
                    begin += len(packed)
                try:
                    more = inflater.decompress(packed, wanted - len(block))
                except zlib_ng.error as failure:  # type: ignore[misc]  # Its stub lacks the base class.
                    raise corrupt(self.source.path, f"{self.name} cannot be inflated: {failure}") from failure
                packed = inflater.unconsumed_tail
                if not more and (inflater.eof or (begin == end and not packed)):
                    raise corrupt(self.source.path, f"{self.name} inflates to less than its {self.size:,} bytes")
                block += more
            if position >= start:
                yield memoryview(block)
            position += wanted

    def read(self, reader: Reader, start: int = 0, stop: int | None = None) -> bytes:
        return b"".join(bytes(block) for block in self.blocks(reader, start, stop))

    def verify(self, consume: Callable[[memoryview], object] | None = None) -> None:
        """Read all the bytes, and raise if the file records another CRC. `consume` is handed each block on the way."""
        from zlib_ng.zlib_ng import crc32

        crc = 0
        with self.source.open() as reader:
            for block in self.blocks(reader):
                if self.crc:
                    crc = crc32(block, crc)
                if consume is not None:
                    consume(block)
        if self.crc != crc:
            raise self.mismatch(crc)

    def mismatch(self, crc: int, holding: str = "") -> CheckpointError:
        what = f"{self.name} ({holding})" if holding else self.name
        message = f"the bytes of {what} changed after saving: their CRC is {crc:08x}, the file records {self.crc:08x}"
        return refusal(Code.CHECKSUM_MISMATCH, self.source.path, message, "copy the file again from where it was saved")
