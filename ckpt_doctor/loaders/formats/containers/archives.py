"""The members of a zip, a tar or a compressed stream, each a source of its own. Nothing is extracted."""

import io
import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal
from ckpt_doctor.core.help import COPY_AGAIN
from ckpt_doctor.core.io.compression import Codec
from ckpt_doctor.core.io.members import Inflated, Window
from ckpt_doctor.core.io.sources import Enclosure, Extent, InMemory, Joined, ReadAhead, Reader, Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import Budget, limit, over_limit, require_shallow
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, TAR, ZIP, Signature, is_tar, signature_of

if TYPE_CHECKING:
    import zipfile

_ZIP_NAME = regex(r".+\.(?:zip|npz|mar|pt2|keras)")
_COMPRESSION_SUFFIX = regex(r"(?<=.)\.(?:gz|gzip|bz2|xz|lzma|z|zlib)\Z")
_ZIP_CODECS = {8: Codec.DEFLATE, 12: Codec.BZIP2, 14: Codec.LZMA}
_ENCRYPTED = 1
_ZIP_BYTES_A_MEMBER, _TAR_BYTES_A_MEMBER = 256, 2048
_LONGEST_TAR_HEADER = 1 << 16
_MOST_GLOBAL_TAR_FIELDS = 100
_DEEPEST_NAME = 32


class Member(NamedTuple):
    name: str
    source: Source
    header_offset: int = 0
    crc: int = 0


@dataclass
class Archive:
    members: list[Member] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    """Why some or all of its members cannot be read."""
    is_one_stream: bool = False
    """It is one compressed file, such as model.pt.gz."""


def container_of(name: str, head: bytes) -> Signature | None:
    """The kind of container that a file is, if it is one that we open."""
    signature = signature_of(head)
    if signature is ZIP or (signature and signature.codec and head[257:262] != b"ustar"):
        return signature
    if is_tar(head):
        return TAR
    # A zip is found from its end, so anything may stand before it.
    return ZIP if signature is None and _ZIP_NAME.fullmatch(name) else None


def open_archive(source: Source, kind: Signature) -> Archive:
    """List a container. Raises `CheckpointError` only for a limit or a failure to read: damage is in `faults`."""
    budget, depth = source.enclosure or (Budget.of(source.path, source.size), 0)
    require_shallow(depth + 1, source.path)
    archive, around = Archive(), Enclosure(budget, depth + 1)
    try:
        if kind.codec:
            _list_stream(archive, source, kind.codec, around)
        else:
            (_list_zip if kind is ZIP else _list_tar)(archive, source, around)
    except CheckpointError as failure:
        if failure.finding.is_about_access:
            raise
        archive.faults.append(failure.finding)
    return archive


def _list_stream(archive: Archive, source: Source, codec: Codec, around: Enclosure) -> None:
    # A compressed tar is one container, so its members come right after its own name.
    whole = Inflated(source.path, source, codec, around)
    if is_tar(whole.peek(0, HEAD_SIZE)):
        _list_tar(archive, whole, around)
        whole.require_intact()
        return
    name = _COMPRESSION_SUFFIX.sub("", source.name)
    whole.path = f"{source.path}/{name}"
    archive.members.append(Member(name, whole))
    archive.is_one_stream = True


def _list_zip(archive: Archive, source: Source, around: Enclosure) -> None:
    import zipfile

    with source.open() as reader:
        with _refusing(source, "zip"):
            entries = zipfile.ZipFile(_Headers(reader, _ZIP_BYTES_A_MEMBER)).infolist()
        around.budget.count_members(len(entries))
        entries = [entry for entry in entries if entry.file_size]
        near = ReadAhead(reader, 1 << 16) if source.is_remote else reader
        for name, entry in zip(_distinct([entry.filename for entry in entries]), entries, strict=True):
            try:
                member = _zip_member(f"{source.path}/{name}", entry, near, around)
            except CheckpointError as failure:
                if failure.finding.is_about_access:
                    raise
                archive.faults.append(failure.finding)
            else:
                archive.members.append(Member(name, member, entry.header_offset, entry.CRC))


def _zip_member(path: str, entry: "zipfile.ZipInfo", reader: Reader, around: Enclosure) -> Source:
    if entry.flag_bits & _ENCRYPTED:
        raise refusal(Code.NOT_A_CHECKPOINT, path, "the member is encrypted", "unzip it with its password")
    header = Storage(reader.source, entry.header_offset, 0, entry.filename, behind_zip_header=True)
    start = header.data_offset(reader)
    reader.source.require(start, entry.compress_size)
    packed: Source = Window(path, reader.source, start, entry.compress_size, around)
    if entry.compress_type == 0:
        return packed
    codec = _ZIP_CODECS.get(entry.compress_type)
    if codec is None:
        message = f"the member has compression method {entry.compress_type}, which Python does not read either"
        raise refusal(Code.NOT_A_CHECKPOINT, path, message, "unzip it first")
    if codec is Codec.LZMA:
        # A zip has the five bytes of properties that an .lzma file starts with, but not the size after them.
        start_of_file = InMemory("", packed.read(4, 5) + b"\xff" * 8)
        packed = Joined(path, [Extent(start_of_file, 0, 13), Extent(packed, 9, packed.size - 9)])
    member = Inflated(path, packed, codec, around, entry.file_size, entry.CRC)
    # Of an array only the header is read, and masks shrink a thousandfold.
    if path.endswith(".npy"):
        member.charged = 0
    else:
        around.budget.inflate(entry.file_size)
    return member


def _list_tar(archive: Archive, source: Source, around: Enclosure) -> None:
    entries: list[tuple[str, int, int]] = []
    try:
        entries.extend(_tar_entries(archive, source, around))
    finally:
        for name, (_, offset, size) in zip(_distinct([name for name, _, _ in entries]), entries, strict=True):
            archive.members.append(Member(name, Window(f"{source.path}/{name}", source, offset, size, around)))


def _tar_entries(archive: Archive, source: Source, around: Enclosure) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each file. Like GNU tar, it goes on past an end mark or a bad header."""
    import tarfile

    with source.open() as reader, _refusing(source, "tar"):
        tar = tarfile.TarFile(fileobj=_TarHeaders(reader, _TAR_BYTES_A_MEMBER), ignore_zeros=True)
        while (entry := tar.next()) is not None:
            tar.members.clear()  # type: ignore[attr-defined]
            around.budget.count_members(1)
            if len(tar.pax_headers) > _MOST_GLOBAL_TAR_FIELDS or entry.size < 0:
                raise corrupt(source.path, "a header of the tar is malformed")
            if entry.issparse():
                message = f"its member {entry.name[:200]} is a sparse file"
                archive.faults.append(error(Code.NOT_A_CHECKPOINT, source.path, message, "unpack it first"))
            elif entry.size and (entry.isreg() or entry.type not in tarfile.SUPPORTED_TYPES):
                # tarfile extracts a member of unknown type as a file.
                yield entry.name, entry.offset_data, max(0, min(entry.size, source.size - entry.offset_data))
                source.require(entry.offset_data, entry.size)


def _distinct(raw_names: list[str]) -> list[str]:
    """Names that stay inside the archive. Of equal ones the last keeps the name, as it does when they are unpacked."""
    names = []
    for raw in raw_names:
        parts = [part.replace(".", "%2E") if part == ".." else part for part in raw.split("/") if part not in ("", ".")]
        names.append("/".join(parts[:_DEEPEST_NAME]) + "".join(f"%2F{part}" for part in parts[_DEEPEST_NAME:]) or "%2E")
    taken, numbers = set(), Counter[str]()
    for index in reversed(range(len(names))):
        name = names[index]
        while names[index] in taken:
            numbers[name] += 1
            names[index] = f"{name}.~{numbers[name]}~"
        taken.add(names[index])
    return names


@contextmanager
def _refusing(source: Source, kind: str) -> Iterator[None]:
    """Turn whatever the standard library raises on a malformed archive into a refusal."""
    import tarfile
    import zipfile

    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, OSError, ValueError, NotImplementedError) as failure:
        message = f"the {kind} is cut short or damaged: {str(failure)[:200]}"
        raise refusal(Code.CORRUPT, source.path, message, COPY_AGAIN) from failure
    except (struct.error, IndexError, OverflowError, RecursionError) as failure:
        raise corrupt(source.path, f"a header of the {kind} is malformed") from failure


class _Headers(io.BytesIO):
    """A source as the file that zipfile and tarfile want. They read only headers from it, and only so many."""

    def __init__(self, reader: Reader, bytes_a_member: int) -> None:
        self._reader, self._position = reader, 0
        self._left = limit("members") * bytes_a_member + (1 << 17)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._reader.source.size)[whence]
        if position < 0:
            raise OSError("an offset lies before its start")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        rest = max(0, self._reader.source.size - self._position)
        size = rest if size is None or size < 0 else min(size, rest)
        self._left -= size
        if self._left < 0:
            raise over_limit("members", self._reader.source.path, "the archive has too many headers")
        data = self._reader.read(self._position, size) if size else b""
        self._position += size
        return data


class _TarHeaders(_Headers):
    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _LONGEST_TAR_HEADER:
            raise OSError("an extended header is too long")
        data = super().read(size)
        # The tarfile of older Pythons takes quadratic time for a run of digits in an extended header.
        if re.search(rb"[0-9]{100}", data):
            raise OSError("a header has a number of 100 digits")
        return data
