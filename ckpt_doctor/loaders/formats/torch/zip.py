"""torch's zip format, which TorchScript archives and the items of a distributed checkpoint share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from zlib_ng.zlib_ng import crc32

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal, warning
from ckpt_doctor.core.help import MEMBER_AS_PATH, Help, command
from ckpt_doctor.core.io.sources import ReadAhead, Reader, Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.core.text import counted, human_bytes, listed
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.torch.legacy import storage_from_bytes
from ckpt_doctor.loaders.formats.torch.persistent_ids import TorchPickle
from ckpt_doctor.loaders.formats.torch.unzipped import Unzipped
from ckpt_doctor.loaders.formats.torch.zip_directory import DEFLATED, STORED, Member, read_directory, walk_headers
from ckpt_doctor.pickles.like_tensors import read_with_like_tensors
from ckpt_doctor.pickles.stream import PickleStream

PickleCache = dict[bytes | tuple[int, bytes], TorchPickle]
"""By a pickle's bytes, or by the length and digest of a long one."""
_LONG_PICKLE = 1 << 20
_READ_AHEAD = 1 << 12
_SAMPLE_BYTES = 64
_BOOKKEEPING = (
    *("version", "byteorder", ".format_version", ".storage_alignment"),
    *(".data/version", ".data/serialization_id"),
)
_SUPPORTED_VERSIONS = [str(version).encode() for version in range(1, 11)]


def load_zip(reader: Reader, cache: PickleCache, start: int = 0, stop: int | None = None) -> File:
    stop = reader.source.size if stop is None else stop
    archive = _Archive(reader, cache, start, stop)
    try:
        archive.read()
    except CheckpointError as failure:
        archive.file.findings.append(failure.finding)
    return archive.file


def load_unzipped(source: Unzipped, reader: Reader, cache: PickleCache) -> File:
    archive = _Archive(reader, cache, 0, source.size)
    try:
        archive.read_unzipped(source)
    except CheckpointError as failure:
        archive.file.findings.append(failure.finding)
    archive.file.torch_refuses = "it was unzipped into a folder"
    return archive.file


def _digest(data: bytes) -> bytes:
    from hashlib import sha256  # Only long pickles pay for the import.

    return sha256(data).digest()


class _Archive:
    def __init__(self, reader: Reader, cache: PickleCache, start: int, stop: int) -> None:
        self.file = File(reader.source, FileFormat.TORCH_ZIP)
        self._reader, self._cache, self._start, self._stop = reader, cache, start, stop
        self._near = ReadAhead(reader, _READ_AHEAD, stop)
        self._path = reader.source.path
        self._members: dict[str, Storage] = {}
        """By their names inside the checkpoint's folder, in lower case."""
        self._absent: dict[str, Storage] = {}
        self._methods: set[int] = set()
        self._used: list[int] = []
        """The header offsets of the members that were read, or that the pickle refers to."""
        self._loose: dict[str, Source] = {}
        """The file of each member, if the zip was unzipped."""
        self._big_endian = False
        self._walked_to: int | None = None

    def read(self) -> None:
        listing = read_directory(self._reader, self._start, self._stop)
        listing = self._walk() if listing is None else listing
        offsets = [member.header_offset for member in listing.values() if member.size]
        try:
            self._take_members(listing)
            del listing  # It is as large as the members.
            self._read_members()
        finally:
            self.file.other_members = set(offsets).difference(self._used)

    def read_unzipped(self, source: Unzipped) -> None:
        self._loose = {name.lower(): file for name, file in source.members.items()}
        self._take_members(
            {f"archive/{name}": Member(0, file.size, file.size, 0, STORED) for name, file in source.members.items()}
        )
        self._read_members()

    def _read_members(self) -> None:
        self._used += (self._members[name].offset for name in _BOOKKEEPING if name in self._members)
        if "constants.pkl" in self._members:
            self.file.format = FileFormat.TORCHSCRIPT
        main = self._pickle("data.pkl")
        self.file.devices = main.devices
        order = self._text("byteorder") if self._survives("byteorder") else b"little"
        if order not in (b"little", b"big"):
            raise corrupt(self._path, "the byteorder member says neither little nor big")
        self._big_endian = order == b"big"
        for storage in self._members.values():
            storage.big_endian = self._big_endian
        get_root = self._bind(main, "data")
        if self.file.format == FileFormat.TORCHSCRIPT:
            constants = self._bind(self._pickle("constants.pkl"), "constants")
            self.file.get_root = lambda: {"state_dict": get_root(), "constants": constants()}
        else:
            self.file.get_root = get_root
        self.file.get_storages = lambda: [storage for name, storage in self._members.items() if "/" in name]
        if self._walked_to is None:
            self._check_version()
        else:
            self.file.findings.append(self._cut_short(main))

    def _take_members(self, listing: dict[str, Member]) -> None:
        """Keep the members of the one folder that holds the checkpoint, by their names inside it."""
        names = [name for name in listing if not name.startswith("__MACOSX/")]
        pickles = [name for name in names if name[-9:].lower() in ("data.pkl", "/data.pkl")]
        if not pickles:
            raise self._no_pickle(names)
        # The folder of the first member is the one that torch would read.
        first = next(iter(listing)).partition("/")[0] + "/data.pkl"
        chosen = next((name for name in pickles if name.lower() == first.lower()), pickles[0])
        prefix = chosen[: -len("data.pkl")]
        self.file.inner_name = prefix.rstrip("/")
        folder, length = prefix.lower(), len(prefix)
        inside = [name for name in names if name[:length].lower() == folder and not name.endswith("/")]
        for name in inside:
            self._add_member(name[length:].lower(), listing[name])
        if len(self._members) != len(inside):
            raise corrupt(self._path, "two zip members differ only in case, and torch may read either")
        if any(not name.startswith(prefix) for name in pickles):
            message = f"the zip holds several checkpoints: {listed(pickles)}"
            raise refusal(Code.NOT_A_CHECKPOINT, self._path, message, "zip each of those folders by itself")
        if prefix.count("/") != 1 or any(not name.startswith(prefix) for name in listing):
            self.file.torch_refuses = "it was zipped again, and its members no longer lie in exactly one folder"

    def _add_member(self, name: str, member: Member) -> None:
        offset, size, stored_size, crc, method, lost = member
        deflated_size = stored_size if method == DEFLATED else None
        storage = self._members[name] = Storage(
            self.file.source, offset, size, name, crc, True, deflated_size, lost=lost
        )
        if loose := self._loose.get(name):
            storage.source, storage.behind_zip_header = loose, False
        self._methods.add(method)

    def _no_pickle(self, names: list[str]) -> CheckpointError:
        if self._walked_to is not None:
            message = f"the zip breaks off after {self._stop - self._start:,} bytes, before its pickle ends"
            return refusal(Code.TRUNCATED, self._path, message, "no tensor survives in it: copy it again")
        if any(name.partition("/")[2] == "archive_format" for name in names):
            self.file.format = FileFormat.TORCH_EXPORT
            return refusal(Code.NOT_A_CHECKPOINT, self._path, "an archive of torch.export", "give it a file of its own")
        if any(name.partition("/")[2] == ".data/extern_modules" for name in names):
            self.file.format = FileFormat.UNKNOWN
            message = "an archive of torch.package, whose Python source runs when it is loaded"
            help = "if you trust its source, open it with torch.package.PackageImporter"
            return refusal(Code.NOT_A_CHECKPOINT, self._path, message, help)
        if any(name.partition("/")[2] in ("version", ".data/version") for name in names):
            message = "the zip has no data.pkl: torch.save failed while pickling, and wrote no tensor"
            return refusal(Code.CORRUPT, self._path, message, "use an earlier checkpoint")
        self.file.format = FileFormat.UNKNOWN
        message = f"a zip archive that torch.save did not write, holding {listed(names) or 'nothing'}"
        return refusal(Code.NOT_A_CHECKPOINT, self._path, message, MEMBER_AS_PATH)

    def _walk(self) -> dict[str, Member]:
        """Find the members of a zip without a directory. Their lengths come from the pickle."""
        sizes: dict[str, int] = {}

        def length_of(name: str, data: int) -> int | None:
            if not name.endswith("/data.pkl"):
                return sizes.get(name)
            stream = PickleStream(self._reader, data, self._stop)
            pickle = stream.next()
            if pickle.fault:
                self.file.pickles.append(pickle)
                return None
            folder = name.removesuffix(".pkl")
            sizes.update((f"{folder}/{key}", size) for key, size in TorchPickle.of(pickle, self._path).sizes.items())
            return stream.position - data

        members: dict[str, Member] = {}
        self._walked_to = walk_headers(self._near, self._start, self._stop, members, length_of)
        return {name: member for name, member in members.items() if not (member.lost and name.endswith(".pkl"))}

    def _survives(self, name: str) -> bool:
        return name in self._members and not self._members[name].lost

    def _storage(self, name: str, size: int = 0) -> Storage:
        """A member. In a cut zip, one that is not there stands for `size` lost bytes."""
        storage = self._members.get(name.lower()) or self._absent.get(name)
        if storage is None:
            storage = self._absent[name] = Storage(
                self.file.source, 0, size, name, 0, True, None, self._big_endian, size
            )
        return storage

    def _text(self, name: str) -> bytes:
        storage = self._storage(name)
        return self._read(storage, min(storage.size, 64))

    def _read(self, storage: Storage, stop: int) -> bytes:
        return storage.source.read(0, stop) if self._loose else storage.read(self._near, 0, stop)

    def _pickle(self, name: str) -> TorchPickle:
        methods = self._methods - {STORED, DEFLATED}
        if methods:
            message = f"the zip uses compression method {min(methods)}, which torch does not read either"
            raise refusal(Code.CORRUPT, self._path, message, "unzip it, then zip the folder again with zip -r -0")
        storage = self._storage(name)
        if storage.size > limit("pickle-bytes"):
            raise over_limit("pickle-bytes", self._path, f"{name} has {storage.size:,} bytes")
        data = self._read(storage, storage.size)
        if storage.crc and storage.crc != crc32(data):
            self.file.findings.append(storage.mismatch(crc32(data)).finding)
        key = data if len(data) < _LONG_PICKLE else (len(data), _digest(data))
        if key not in self._cache:
            self._cache[key] = TorchPickle.of(read_with_like_tensors(data, self._path), self._path)
        self.file.pickles.append(self._cache[key].pickle)
        self._used.append(storage.offset)
        return self._cache[key]

    def _bind(self, described: TorchPickle, folder: str) -> Callable[[], Value]:
        """Hold the pickle's storages against the members of `folder`, and give its lazy root."""
        for key, size in described.sizes.items():
            member = self._members.get(f"{folder}/{key.lower()}")
            if member is None and self._walked_to is None:
                raise corrupt(self._path, f"the zip has no member {folder}/{key}, which its pickle needs")
            if member is not None and member.size != size:
                raise corrupt(self._path, f"{folder}/{key} has {member.size:,} bytes, but the pickle needs {size:,}")
            if member is not None:
                member.key = key
                self._used.append(member.offset)

        def storage_of(key: str) -> Storage:
            name = f"{folder}/{key}"
            return self._members.get(name) or self._storage(name, described.sizes[key])

        get_root = described.bind(self._path, storage_of, partial(storage_from_bytes, self._path))
        if described.fault:
            raise CheckpointError(replace(described.fault, path=self._path))
        if self._walked_to is None and self._is_unwritten(f"{folder}/{key}" for key in described.sizes):
            message = "its tensors have no CRC and start with zeros, as torch.serialization.skip_data leaves them"
            help = "unless they are meant to be zero, use the file that has the data"
            self.file.findings.append(warning(Code.PARTIAL_WEIGHTS, self._path, message, help))
            self.file.is_unwritten = True
        return get_root

    def _is_unwritten(self, names: Iterable[str]) -> bool:
        """Whether the storages are the holes that `skip_data` leaves: no CRC, beside a pickle that has one.

        They may have been filled since, so a few are sampled.
        """
        large = []
        for storage in map(self._storage, names):
            if storage.size > _SAMPLE_BYTES:
                if storage.crc:
                    return False
                large.append(storage)
        if not large or not self._members["data.pkl"].crc:
            return False
        sampled = dict.fromkeys((large[0], large[len(large) // 2], large[-1]))
        return not any(any(storage.read(self._near, 0, _SAMPLE_BYTES)) for storage in sampled)

    def _check_version(self) -> None:
        name = ".data/version" if ".data/version" in self._members else "version"
        if name not in self._members:
            self.file.torch_refuses = "the zip has no version member"
        elif self._text(name).strip() not in _SUPPORTED_VERSIONS:
            self.file.torch_refuses = "the zip's version member holds no number from 1 to 10"

    def _cut_short(self, main: TorchPickle) -> Finding:
        storages = [self._storage(f"data/{key}", size) for key, size in main.sizes.items()]
        lost = [storage.lost for storage in storages if storage.lost]
        size = self._stop - self._start
        if not lost:
            message = f"the zip's directory is gone from the end of its {size:,} bytes, but every tensor is there"
            return error(
                Code.TRUNCATED, self._path, message, Help("rebuild it, losing nothing", command("repair", self._path))
            )
        message = (
            f"the zip breaks off at byte {min(self._walked_to or 0, self._stop):,}: "
            f"{len(lost):,} of its {counted(len(storages), 'storage')} lack {human_bytes(sum(lost))}"
        )
        help = Help("copy it again, or see what survives", command("repair", self._path))
        return error(Code.TRUNCATED, self._path, message, help)
