"""The `.metadata` of a torch distributed checkpoint, with the types checked once."""

from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.core.tensors.coverage import Chunk
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import Shape, is_shape
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.core.values.tree import Instance, Value, key_text
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.torch.legacy import file_of_pickle
from ckpt_doctor.loaders.formats.torch.tensor_calls import named_dtype
from ckpt_doctor.pickles.joblib import is_joblibs
from ckpt_doctor.pickles.nodes import Call, Global, Record
from ckpt_doctor.pickles.records import read_with_records

_SIZE = Global("torch", "Size")
_RECORDS = (
    Global("torch.distributed.checkpoint.metadata", "ChunkStorageMetadata"),
    Global("torch.distributed.checkpoint.metadata", "MetadataIndex"),
    Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
)
"""The classes of which each chunk has one object."""


class Item(NamedTuple):
    """A complete torch zip inside a `.distcp` file."""

    file: str
    offset: int
    length: int


@dataclass
class Entry:
    place: tuple[str | int, ...]
    """Its keys in the nested state. Only this tells a wrapper's key from a dotted parameter name."""
    dtype: DType | None = None
    """None for anything but a tensor."""
    shape: Shape = ()
    items: dict[Chunk, Item] = field(default_factory=dict)
    replicas: list[Item] = field(default_factory=list)
    """Further copies of those items, which ranks write when they do not agree beforehand on who writes what."""


class Metadata(NamedTuple):
    """One metadata file."""

    file: File
    entries: dict[str, Entry] | CheckpointError


def load_metadata(source: Source, files: FileCache) -> Metadata:
    """Reads each file once. Its `File` has no root but the writer's own notes, since the rest is in the entries."""
    return files.derived(source, _read_metadata)


def _read_metadata(source: Source) -> Metadata:
    file = _read_file(source)
    try:
        with collector_paused():
            entries: dict[str, Entry] | CheckpointError = _entries_of(file)
    except CheckpointError as failure:
        entries = failure
    notes = {"storage_meta": _fields(file.root).get("storage_meta")}
    kind = FileFormat.DCP_METADATA if file.format == FileFormat.PICKLE else file.format
    return Metadata(replace(file, format=kind, get_root=lambda: notes), entries)


def _read_file(source: Source) -> File:
    """Read the usual file with its chunks as records. Any other is left to the general reader."""
    records, most = count(1), len(_RECORDS) * limit("chunks")

    def count_record() -> None:
        if next(records) > most:
            raise over_limit("chunks", source.path, "it describes too many chunks")

    try:
        data = source.read(0, source.size) if source.size <= limit("pickle-bytes") else b""
    except CheckpointError as failure:
        return File(source, FileFormat.UNKNOWN, [failure.finding])
    pickle = read_with_records(data, source.path, _RECORDS, _SIZE, count_record)
    if pickle.calls and (pickle.fault or pickle.end == source.size) and not is_joblibs(pickle):
        return file_of_pickle(source, pickle)
    return FileCache().load(source)


def joined_entries(parts: list[Metadata]) -> dict[str, Entry]:
    """Several files describe one checkpoint when each rank wrote its own."""
    entries: dict[str, Entry] = {}
    for file, own in parts:
        if isinstance(own, CheckpointError):
            raise CheckpointError(own.finding)
        if len(parts) == 1:
            return own
        for name, entry in own.items():
            known = entries.setdefault(name, Entry(entry.place, entry.dtype, entry.shape))
            if (known.dtype, known.shape) != (entry.dtype, entry.shape):
                message = f"it gives {name} another dtype or shape than {parts[0].file.source.name} does"
                raise refusal(Code.MIXED_SHARDS, file.path, message, SAME_SAVE)
            for chunk, item in entry.items.items():
                if known.items.setdefault(chunk, item) is not item:
                    known.replicas.append(item)
    return entries


def _entries_of(file: File) -> dict[str, Entry]:
    file.require_intact()
    match _fields(file.root):
        case {"state_dict_metadata": dict(described), "storage_data": dict(stored), **rest}:
            places = planned if isinstance(planned := rest.get("planner_data"), dict) else {}
            reader = _EntryReader(file.path)
            for index, info in stored.items():
                reader.add_item(_fields(index), _fields(info))
            return {
                name: reader.entry(name, places.get(name, (name,)), _fields(each)) for name, each in described.items()
            }
    raise corrupt(file.path, "it is not the metadata of a torch distributed checkpoint")


def _fields(value: Value) -> dict[Value, Value]:
    if type(value) is Record:
        members = iter(value.entries or [])
        return {key: member for key, member in zip(members, members, strict=True) if type(key) is str}
    return value.fields if isinstance(value, Instance) else {}


class _EntryReader:
    """Makes the entries of one file. Every rank has the same few shapes, so each is checked and kept once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._items: dict[str, dict[Shape, Item]] = {}
        self._shapes: dict[Call, Shape | None] = {}
        self._chunks: dict[tuple[Shape, Shape], Chunk] = {}

    def add_item(self, index: dict[Value, Value], info: dict[Value, Value]) -> None:
        if transforms := info.get("transform_descriptors"):
            message = f"its items are stored through {key_text(transforms[0] if isinstance(transforms, list) else '?')}"
            raise refusal(Code.UNSUPPORTED_LAYOUT, self._path, message, "load it with torch.distributed.checkpoint")
        name, origin = index.get("fqn"), self._shape(index.get("offset") or ())
        item = Item(info.get("relative_path", 0), info.get("offset", -1), info.get("length", -1))
        if not (isinstance(name, str) and origin is not None and _is_sound(item)):
            raise corrupt(self._path, "an entry of its storage_data is malformed")
        self._items.setdefault(name, {})[origin] = item

    def entry(self, name: Value, place: Value, fields: dict[Value, Value]) -> Entry:
        is_place = isinstance(place, tuple) and place and all(type(key) is str or is_shape([key]) for key in place)
        if not isinstance(name, str) or not is_place:
            raise corrupt(self._path, "a name in it is malformed")
        entry, chunks = Entry(place), [Chunk((), ())]
        if "chunks" in fields:
            entry.dtype, shape = _dtype(fields.get("properties")), self._shape(fields.get("size"))
            if entry.dtype is None or shape is None or not isinstance(fields["chunks"], list):
                raise self._malformed(name)
            entry.shape, chunks = shape, [self._chunk(name, _fields(chunk)) for chunk in fields["chunks"]]
        items = self._items.pop(name, {})
        for chunk in chunks:
            if 0 in chunk.shape:
                continue
            if chunk.origin not in items:
                raise corrupt(
                    self._path, f"it does not say where the chunk of {name} at {list(chunk.origin)} is stored"
                )
            if chunk in entry.items:
                raise corrupt(self._path, f"{name} has two chunks at {list(chunk.origin)}, which overlap")
            entry.items[chunk] = items[chunk.origin]
        return entry

    def _chunk(self, name: str, fields: dict[Value, Value]) -> Chunk:
        origin, shape = self._shape(fields.get("offsets")), self._shape(fields.get("sizes"))
        if origin is None or shape is None:
            raise self._malformed(name)
        return self._chunks.get((origin, shape)) or self._chunks.setdefault((origin, shape), Chunk(origin, shape))

    def _shape(self, value: Value) -> Shape | None:
        """A record holds a `torch.Size` as the call that makes it."""
        if type(value) is not Call:
            return tuple(value) if is_shape(value) else None
        if value not in self._shapes:
            sizes = value.args[0] if type(value.args) is tuple and value.args else None
            self._shapes[value] = tuple(value.args[0]) if is_shape(sizes) else None
        return self._shapes[value]

    def _malformed(self, name: str) -> CheckpointError:
        return corrupt(self._path, f"the description of {name} is malformed")


def _is_sound(item: Item) -> bool:
    file, offset, length = item
    are_numbers = type(offset) is int and type(length) is int
    return isinstance(file, str) and are_numbers and 0 <= offset < 1 << 63 and 0 <= length < 1 << 63


def _dtype(properties: Value) -> DType | None:
    match properties:
        case Instance(state=[dtype, *_] | {"dtype": dtype}):
            return named_dtype(dtype)
    return None
