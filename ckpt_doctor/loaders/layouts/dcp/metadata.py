"""The `.metadata` of a torch distributed checkpoint, with the types checked once."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import corrupt, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.coverage import Chunk
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import Shape, is_shape
from ckpt_doctor.core.values.tree import Instance, Value
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.torch.tensor_calls import named_dtype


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


def read_entries(files: list[File]) -> dict[str, Entry]:
    """Several files describe one checkpoint when each rank wrote its own."""
    entries: dict[str, Entry] = {}
    for file in files:
        file.require_intact()
        match _fields(file.root):
            case {"state_dict_metadata": dict(described), "storage_data": dict(stored), **rest}:
                places = rest.get("planner_data")
                items = dict(_item(file, index, info) for index, info in stored.items())
            case _:
                raise corrupt(file.path, "it is not the metadata of a torch distributed checkpoint")
        for name, description in described.items():
            place = places.get(name, (name,)) if isinstance(places, dict) else (name,)
            entry = _entry(file, name, place, _fields(description), items)
            known = entries.setdefault(name, entry)
            if (known.dtype, known.shape) != (entry.dtype, entry.shape):
                message = f"it gives {name} another dtype or shape than {files[0].source.name} does"
                raise refusal(Code.MIXED_SHARDS, file.path, message, SAME_SAVE)
            if known is not entry:
                known.replicas += [item for chunk, item in entry.items.items() if chunk in known.items]
            known.items = entry.items | known.items
    return entries


def _fields(value: Value) -> dict[Value, Value]:
    return value.fields if isinstance(value, Instance) else {}


def _item(file: File, index: Value, info: Value) -> tuple[tuple[str, Shape], Item]:
    origin = _fields(index).get("offset") or ()
    match _fields(index), _fields(info):
        case _, {"transform_descriptors": [str(transform), *_]}:
            message = f"its items are stored through {transform}"
            raise refusal(Code.UNSUPPORTED_LAYOUT, file.path, message, "load it with torch.distributed.checkpoint")
        case {"fqn": str(name)}, {"relative_path": str(path), "offset": int(offset), "length": int(length)}:
            if is_shape(origin) and 0 <= offset < 1 << 63 and 0 <= length < 1 << 63:
                return (name, tuple(origin)), Item(path, offset, length)
    raise corrupt(file.path, "an entry of its storage_data is malformed")


def _entry(file: File, name: Value, place: Value, fields: dict[Value, Value], items: dict[Value, Item]) -> Entry:
    is_place = isinstance(place, tuple) and place and all(type(key) is str or is_shape([key]) for key in place)
    if not isinstance(name, str) or not is_place:
        raise corrupt(file.path, "a name in it is malformed")
    entry, chunks = Entry(place), [Chunk((), ())]
    if "chunks" in fields:
        entry.dtype = _dtype(fields.get("properties"))
        described = [_fields(chunk) for chunk in fields["chunks"]] if isinstance(fields["chunks"], list) else [{}]
        shapes = [fields.get("size"), *(chunk.get(part) for chunk in described for part in ("offsets", "sizes"))]
        if entry.dtype is None or not all(map(is_shape, shapes)):
            raise corrupt(file.path, f"the description of {name} is malformed")
        entry.shape = tuple(fields["size"])
        chunks = [Chunk(tuple(chunk["offsets"]), tuple(chunk["sizes"])) for chunk in described]
    for chunk in chunks:
        if 0 in chunk.shape:
            continue
        if (name, chunk.origin) not in items:
            raise corrupt(file.path, f"it does not say where the chunk of {name} at {list(chunk.origin)} is stored")
        if chunk in entry.items:
            raise corrupt(file.path, f"{name} has two chunks at {list(chunk.origin)}, which overlap")
        entry.items[chunk] = items[name, chunk.origin]
    return entry


def _dtype(properties: Value) -> DType | None:
    match properties:
        case Instance(state=[dtype, *_] | {"dtype": dtype}):
            return named_dtype(dtype)
    return None
