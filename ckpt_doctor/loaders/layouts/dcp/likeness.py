"""Reads an item by its likeness to another, which is many times faster than parsing its zip.

The chunks of one shape are zips that differ only in their values, in the CRC of those, and in an id made from it.
"""

from dataclasses import dataclass, replace

from ckpt_doctor.core.io.sources import Reader
from ckpt_doctor.core.io.storages import ZIP_HEADER
from ckpt_doctor.core.tensors.recipes import Box, Tensor
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.torch.zip_directory import CRC_IN_ENTRY, NAME_IN_ENTRY, read_directory
from ckpt_doctor.loaders.layouts.dcp.metadata import Item

_MOST_BYTES = 4096
_NO_CRC = bytes(4)
_ID = ".data/serialization_id"
_BEHIND_THE_VALUES = ("version", ".data/version", _ID)


@dataclass(frozen=True)
class Likeness:
    """All that the items like one intact item have in common."""

    file: File
    box: Box
    start: int
    """Where that item lies in its file."""
    head: bytes
    """What comes before the values' member, which includes the pickle."""
    directory: bytes
    """With zeros for the CRCs that differ."""
    crc_places: list[int]
    """Where those are in the directory. The first is that of the values."""

    @classmethod
    def of(cls, reader: Reader, item: Item, file: File, part: Tensor) -> "Likeness | None":
        """None if the item is not laid out as torch does it."""
        (box,) = part.pieces
        storage = box.storage
        values_end = storage.data_offset(reader) + storage.size
        head_size, tail_size = storage.offset - item.offset, item.offset + item.length - values_end
        if file.findings or not isinstance(box, Box) or storage.deflated_size is not None:
            return None
        if not (storage.crc and 0 < head_size <= _MOST_BYTES and 0 < tail_size <= _MOST_BYTES):
            return None
        head, tail = reader.read(item.offset, head_size), reader.read(values_end, tail_size)
        directory = tail[max(0, tail.find(b"PK\1\2")) :]
        names = (f"{file.inner_name}/{name}".encode() for name in (storage.name, _ID))
        places = [directory.find(name) - NAME_IN_ENTRY + CRC_IN_ENTRY for name in names if name in directory]
        if not places or min(places) < 0 or _crc_at(directory, places[0]) != storage.crc:
            return None
        if not _has_all_that_matters(head, reader, item, storage.name):
            return None
        return cls(file, box, item.offset, head, _blanked(directory, places), places)

    def box_of(self, reader: Reader, item: Item) -> Box | None:
        """The values of an item of the same length. None if it differs in more than those."""
        if reader.read(item.offset, len(self.head)) != self.head:
            return None
        directory = reader.read(item.offset + item.length - len(self.directory), len(self.directory))
        crc = _crc_at(directory, self.crc_places[0])
        if not crc or _blanked(directory, self.crc_places) != self.directory:
            return None
        storage = self.box.storage
        moved = replace(storage, source=reader.source, offset=storage.offset - self.start + item.offset, crc=crc)
        return Box(moved, *self.box[1:])


def _has_all_that_matters(head: bytes, reader: Reader, item: Item, values: str) -> bool:
    """Whether the pickle and the byte order lie in the head. No other member's bytes are compared."""
    members = read_directory(reader, item.offset, item.offset + item.length) or {}
    for name, member in members.items():
        if name.partition("/")[2] in (values, *_BEHIND_THE_VALUES):
            continue
        data = member.header_offset - item.offset + ZIP_HEADER.size
        if data > len(head):
            return False
        _, name_length, extra_length = ZIP_HEADER.unpack_from(head, data - ZIP_HEADER.size)
        if data + name_length + extra_length + member.stored_size > len(head):
            return False
    return bool(members)


def _crc_at(directory: bytes, place: int) -> int:
    return int.from_bytes(directory[place : place + 4], "little")


def _blanked(directory: bytes, places: list[int]) -> bytes:
    for place in places:
        directory = directory[:place] + _NO_CRC + directory[place + 4 :]
    return directory
