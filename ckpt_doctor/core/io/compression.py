"""Compressed streams, inflated a block at a time however much a few bytes stand for."""

from collections.abc import Iterator
from enum import Enum
from itertools import chain, repeat
from typing import Any

from zlib_ng import zlib_ng

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import corrupt, refusal
from ckpt_doctor.core.help import COPY_AGAIN
from ckpt_doctor.core.io.sources import Source

# A look at the first bytes costs little, and damage further on does not hide them.
_FIRST_BLOCKS, _BLOCK = (64, 448, 1 << 16), 1 << 20
_LARGEST_DICTIONARY = 1 << 28  # xz -9 needs 65 MiB.


class Codec(Enum):
    """The value is what a further stream starts with, where several may follow one another."""

    GZIP = b"\x1f\x8b"
    BZIP2 = b"BZh"
    XZ = b"\xfd7zXZ"
    LZMA = "lzma"
    ZLIB = "zlib"
    DEFLATE = "deflate"


_WINDOW_BITS = {Codec.GZIP: 31, Codec.ZLIB: 15, Codec.DEFLATE: -15}


def _decompressor(codec: Codec) -> tuple[Any, type[Exception]]:
    """A new decompressor, and what it raises."""
    if codec is Codec.BZIP2:
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if codec in (Codec.XZ, Codec.LZMA):
        import lzma

        return lzma.LZMADecompressor(memlimit=_LARGEST_DICTIONARY), lzma.LZMAError
    return zlib_ng.decompressobj(_WINDOW_BITS[codec]), zlib_ng.error  # type: ignore[return-value]


def inflate(packed: Source, codec: Codec, size: int | None = None, crc: int | None = None) -> Iterator[bytes]:
    """The blocks of a stream, none empty. Raises `CheckpointError` where it is damaged or cut.

    With the `size` and `crc` that a zip records, it ends after so many bytes, and holds back the last if they differ.
    """
    if size is None:
        yield from _blocks(packed, codec)
        return
    left, found = size, 0
    for block in _blocks(packed, codec):
        block = block[:left]
        left, found = left - len(block), zlib_ng.crc32(block, found)
        if not left and crc and found != crc:
            raise refusal(Code.CHECKSUM_MISMATCH, packed.path, "its bytes changed after it was packed", COPY_AGAIN)
        yield block
        if not left:
            return


def _blocks(packed: Source, codec: Codec) -> Iterator[bytes]:
    chunks, lengths = _chunks(packed), chain(_FIRST_BLOCKS, repeat(_BLOCK))
    decompressor, error = _decompressor(codec)
    data, length = b"", next(lengths)
    while True:
        try:
            block = decompressor.decompress(data, length)
        except error as failure:
            raise corrupt(packed.path, f"it cannot be inflated: {failure}") from failure
        data = getattr(decompressor, "unconsumed_tail", b"")  # Only zlib's hands back what it has not used.
        if block:
            length = next(lengths)
            yield block
        if decompressor.eof:
            data = _next_stream(decompressor.unused_data, chunks, codec)
            if not data:
                return
            decompressor, _ = _decompressor(codec)
        elif not block and not data and not (data := next(chunks, b"")):
            raise refusal(Code.TRUNCATED, packed.path, "the compressed data breaks off", COPY_AGAIN)


def _chunks(packed: Source) -> Iterator[bytes]:
    # A decompressor copies what it has left at the end of each stream, so only a slow source is read in large chunks.
    position, length, largest = 0, 1 << 12, 1 << 23 if packed.is_remote else 1 << 16
    while chunk := packed.peek(position, length):
        position, length = position + len(chunk), min(8 * length, largest)
        yield from (chunk[at : at + (1 << 16)] for at in range(0, len(chunk), 1 << 16))


def _next_stream(rest: bytes, chunks: Iterator[bytes], codec: Codec) -> bytes:
    """The start of the stream that follows, perhaps after padding. Empty if none does."""
    if not isinstance(codec.value, bytes):
        return b""
    rest = rest.lstrip(b"\0")
    while len(rest) < len(codec.value) and (chunk := next(chunks, b"")):
        rest = (rest + chunk).lstrip(b"\0")
    return rest if rest.startswith(codec.value) else b""
