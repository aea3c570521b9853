"""torch's zip container, laid out in advance so that the storages can be streamed into it."""

import struct
from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckpt_doctor.converters.writers.base import OutputFile, Placement
from ckpt_doctor.core.io.storages import BLOCK, ZIP_HEADER_MAGIC
from ckpt_doctor.core.tensors.recipes import LazyPieces, Tensor
from ckpt_doctor.core.tensors.views import verbatim

_ALIGNMENT = 64
_MOST = 0xFFFFFFFF
"""In a 32-bit field, this says that the number is in the zip64 extra field."""
_ZIP64_VERSION = 45
_UTF8_NAMES = 0x800
_JANUARY_1980 = 0x21
_PADDING_FIELD = b"FB"
_HEADER_SIZE = 34
"""The fixed part of a member's header, with the tag and length of the padding field."""
_ENTRY_SIZE = 46
_END_RECORDS_SIZE = 98


class _Member(NamedTuple):
    name: bytes
    content: bytes | Tensor
    size: int
    offset: int
    data_offset: int

    @classmethod
    def at(cls, offset: int, name: bytes, content: bytes | Tensor) -> "_Member":
        size = len(content) if isinstance(content, bytes) else content.nbytes
        header_end = offset + _HEADER_SIZE + len(name) + len(_sizes_field(size))
        return cls(name, content, size, offset, header_end + -header_end % _ALIGNMENT)

    @property
    def entry_size(self) -> int:
        """The length of `directory_entry`, which need not be built to lay the file out."""
        if self.size < _MOST and self.offset < _MOST:
            return _ENTRY_SIZE + len(self.name)
        return len(self.directory_entry(0))

    def local_header(self, crc: int) -> bytes:
        extra = _sizes_field(self.size)
        padding = self.data_offset - (self.offset + _HEADER_SIZE + len(self.name) + len(extra))
        extra += _PADDING_FIELD + struct.pack("<H", padding) + b"Z" * padding
        return ZIP_HEADER_MAGIC + self._description(crc, extra) + self.name + extra

    def directory_entry(self, crc: int) -> bytes:
        extra = _zip64_field([number for number in (self.size, self.size, self.offset) if number >= _MOST])
        place = struct.pack("<10xI", min(self.offset, _MOST))
        return b"PK\1\2" + struct.pack("<H", _ZIP64_VERSION) + self._description(crc, extra) + place + self.name + extra

    def _description(self, crc: int, extra: bytes) -> bytes:
        size = min(self.size, _MOST)
        fields = _ZIP64_VERSION, _UTF8_NAMES, _JANUARY_1980, crc, size, size, len(self.name), len(extra)
        return struct.pack("<HH4xHIIIHH", *fields)


def _sizes_field(size: int) -> bytes:
    return _zip64_field([size, size]) if size >= _MOST else b""


def _zip64_field(numbers: list[int]) -> bytes:
    return struct.pack(f"<HH{len(numbers)}Q", 1, 8 * len(numbers), *numbers) if numbers else b""


class TorchZip(OutputFile):
    """A pickle and its storages, by the keys of its persistent ids. `labels` name them in messages.

    `inner_name` is the folder inside the zip, which `torch.save` names after the file.
    """

    def __init__(
        self,
        name: str,
        pickle: bytes,
        storages: dict[str, Tensor],
        labels: dict[str, str] | None = None,
        inner_name: str = "archive",
    ) -> None:
        self.name = name
        # No `.format_version`: it would promise the data descriptors of torch's own writer.
        contents: dict[str, bytes | Tensor] = {"data.pkl": pickle, "byteorder": b"little"}
        contents |= {f"data/{key}": tensor for key, tensor in storages.items()}
        contents["version"] = b"3\n"
        self._labels = [(labels or {}).get(key, f"data/{key}") for key in storages]
        self._members: list[_Member] = []
        end = 0
        for inner, content in contents.items():
            member = _Member.at(end, f"{inner_name}/{inner}".encode(), content)
            self._members.append(member)
            end = member.data_offset + member.size
        self._directory_offset = end
        self.size = end + sum(member.entry_size for member in self._members) + _END_RECORDS_SIZE
        self.needs_crcs = any(_known_crc(member) is None for member in self._members if member.size)
        self._streamed: dict[int, int] = {}
        """By a member's offset, the part of its CRC that the stream has reported."""

    def placements(self) -> Iterable[Placement]:
        stored = ((m.content, m.data_offset) for m in self._members if isinstance(m.content, Tensor))
        return (Placement(label, *each) for label, each in zip(self._labels, stored, strict=True) if each[0].numel)

    def add_crc(self, offset: int, length: int, crc: int) -> None:
        """A CRC is the XOR of those of its parts, each shifted past the bytes behind it, so any order will do."""
        member = self._members[bisect_right(self._members, offset, key=attrgetter("offset")) - 1]
        behind = member.data_offset + member.size - offset - length
        self._streamed[member.offset] = crc32_combine(crc, self._streamed.get(member.offset, 0), behind)

    def finish(self, path: Path) -> None:
        with path.open("r+b") as file:
            crcs = [self._crc(member, file) for member in self._members]
            for member, crc in zip(self._members, crcs, strict=True):
                file.seek(member.offset)
                file.write(member.local_header(crc))
                if isinstance(member.content, bytes):
                    file.write(member.content)
            file.write(self._directory(crcs))
        self._streamed.clear()

    def _crc(self, member: _Member, file: BinaryIO) -> int:
        """The member's CRC. The file is read only for one that was filled in without a call of `add_crc`."""
        if (known := _known_crc(member)) is not None:
            return known
        if member.offset in self._streamed:
            return self._streamed[member.offset]
        file.seek(member.data_offset)
        crc = 0
        for done in range(0, member.size, BLOCK):
            crc = crc32(file.read(min(BLOCK, member.size - done)), crc)
        return crc

    def _directory(self, crcs: list[int]) -> bytes:
        entries = b"".join(map(_Member.directory_entry, self._members, crcs))
        count, size, offset = len(self._members), len(entries), self._directory_offset
        end64 = struct.pack("<4sQHH8x4Q", b"PK\6\6", 44, _ZIP64_VERSION, _ZIP64_VERSION, count, count, size, offset)
        locator = struct.pack("<4s4xQI", b"PK\6\7", offset + size, 1)
        count = min(count, 0xFFFF)
        end = struct.pack("<4s4xHHII2x", b"PK\5\6", count, count, min(size, _MOST), min(offset, _MOST))
        return entries + end64 + locator + end


def _known_crc(member: _Member) -> int | None:
    """The member's CRC, if it takes no look at what the stream writes."""
    if isinstance(member.content, bytes):
        return crc32(member.content)
    if not member.size:
        return 0
    if isinstance(member.content.pieces, LazyPieces):
        return None
    # A storage that is copied as it is gets checked against its own CRC on the way.
    storage = verbatim(member.content)
    return storage.crc if storage and storage.crc else None
