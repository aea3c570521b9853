"""The members of a zip, from its central directory or, when that is gone, from their own headers."""

import struct
from collections.abc import Callable
from typing import NamedTuple

from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.io.sources import Reader
from ckpt_doctor.core.io.storages import ZIP_HEADER_MAGIC
from ckpt_doctor.core.limits import limit, over_limit

STORED, DEFLATED = 0, 8
_END = struct.Struct("<4s6xHII2x")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR64 = struct.Struct("<4s4xQ4x")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
CRC_IN_ENTRY, NAME_IN_ENTRY = 16, _ENTRY.size
_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_DESCRIPTOR = b"PK\7\x08"
_IN_EXTRA = 0xFFFFFFFF
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_LONGEST_END = _END.size + 0xFFFF + _LOCATOR64.size


class Member(NamedTuple):
    header_offset: int
    size: int
    stored_size: int
    crc: int
    method: int
    lost: int = 0


def read_directory(reader: Reader, start: int, stop: int) -> dict[str, Member] | None:
    """List the zip that lies from `start` to `stop` of a source. None if it has no end record."""
    for length in (min(128, stop - start), min(_LONGEST_END, stop - start)):
        tail = reader.read(stop - length, length)
        at = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
        if at >= _LOCATOR64.size:
            break
    else:
        return None
    _, count, size, offset = _END.unpack_from(tail, at)
    end = stop - length + at
    magic, end64 = _LOCATOR64.unpack_from(tail, at - _LOCATOR64.size)
    if magic == b"PK\6\7" and start + end64 + _END64.size <= end:
        end = start + end64
        magic, count, size, offset = _END64.unpack(reader.read(end, _END64.size))
    if start + offset + size != end:
        return None  # Such as the end record of a zip that is a tensor's data, in a file cut just after it.
    path = reader.source.path
    if size > limit("pickle-bytes"):
        raise over_limit("pickle-bytes", path, f"the zip's directory has {size:,} bytes")
    try:
        return _parse_directory(reader.read(start + offset, size), count, start, start + offset, path)
    except struct.error:
        raise corrupt(path, "the zip's directory is malformed") from None


def _parse_directory(data: bytes, count: int, start: int, data_end: int, path: str) -> dict[str, Member]:
    members: dict[str, Member] = {}
    at = 0
    while at < len(data):
        magic, flags, method, crc, stored_size, size, name_length, extra_length, comment_length, offset = (
            _ENTRY.unpack_from(data, at)
        )
        if magic != b"PK\1\2":
            raise struct.error
        extra = at + _ENTRY.size + name_length
        name = data[at + _ENTRY.size : extra].decode("utf-8", "replace")
        if _IN_EXTRA in (size, stored_size, offset):
            size, stored_size, offset = _widened(data[extra : extra + extra_length], size, stored_size, offset)
        if flags & _ENCRYPTED:
            raise corrupt(path, f"the zip member {name} is encrypted")
        if start + offset + stored_size > data_end or (method == STORED and size != stored_size):
            raise corrupt(path, f"the zip's directory gives {name} a size or place that does not fit the file")
        if name in members:
            raise corrupt(path, f"the zip has two members named {name}, and readers differ on which counts")
        members[name] = Member(start + offset, size, stored_size, crc, method)
        at = extra + extra_length + comment_length
    if (len(members) - count) % 0x10000:
        raise corrupt(path, f"the zip's directory has {len(members):,} members, but announces {count:,}")
    return members


def _widened(extra: bytes, *fields: int) -> list[int]:
    """Read the fields that are too large for 32 bits, which stand in order in extra field 1."""
    at = 0
    while (block := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + block[1]
    wide = iter(struct.unpack_from(f"<{fields.count(_IN_EXTRA)}Q", extra, at + 4))
    return [next(wide) if field == _IN_EXTRA else field for field in fields]


def walk_headers(
    reader: Reader, start: int, stop: int, members: dict[str, Member], length_of: Callable[[str, int], int | None]
) -> int:
    """Add the members that survive, and return where they end.

    torch writes a member's size only after its data. `length_of(name, data offset)` supplies it from the pickle,
    because a search for the descriptor could match tensor bytes.
    """
    at = start
    while at + _HEADER.size <= stop:
        magic, flags, method, crc, stored_size, size, name_length, extra_length = _HEADER.unpack(
            reader.read(at, _HEADER.size)
        )
        data = at + _HEADER.size + name_length + extra_length
        if magic != ZIP_HEADER_MAGIC or data > stop:
            break
        name = reader.read(at + _HEADER.size, name_length).decode("utf-8", "replace")
        end = data + stored_size
        if flags & _HAS_DESCRIPTOR:
            length = length_of(name, data) if method == STORED else None
            length = _length_by_descriptor(reader, data, stop) if length is None else length
            if length is None:
                break
            size = stored_size = length
            # The descriptor has 64-bit sizes once the size or the offset needs them.
            layout = struct.Struct("<4sIQQ" if max(size, at - start) >= _IN_EXTRA else "<4sIII")
            end, crc = data + size + layout.size, 0
            if end <= stop:
                magic, crc, _, described = layout.unpack(reader.read(data + size, layout.size))
                if (magic, described) != (_DESCRIPTOR, size):
                    break  # Overwritten, as by the zeros of a preallocated download: the data cannot be trusted.
        elif _IN_EXTRA in (size, stored_size):
            break
        missing = max(0, data + stored_size - stop)
        members[name] = Member(at, size, stored_size, crc, method, size if missing and method != STORED else missing)
        at = end
    return at


def _length_by_descriptor(reader: Reader, data: int, stop: int) -> int | None:
    """Find the length of a small text member, by a descriptor whose size field equals the distance to it."""
    ahead = reader.read(data, min(256, stop - data))
    at = ahead.find(_DESCRIPTOR)
    return at if at >= 0 and ahead[at + 8 : at + 12] == struct.pack("<I", at) else None
