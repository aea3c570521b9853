"""Reads the items of a distributed checkpoint as values. Each item is a torch zip inside a data file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal, warning
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.io.storages import ZIP_HEADER_MAGIC, Storage
from ckpt_doctor.core.tensors.coverage import CoverageFault, FaultKind, coverage_fault
from ckpt_doctor.core.tensors.operations import placed
from ckpt_doctor.core.tensors.recipes import LazyPieces, Piece, Tensor
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.torch.zip import load_zip
from ckpt_doctor.loaders.layouts.dcp.metadata import Entry, Item

_OTHER_SAVE = "it is from another save than .metadata: use files from one and the same save"


def read_pieces(values: Iterable[Value]) -> None:
    """Read and check the items of the tensors among the values now, so that using them later raises nothing."""
    for value in values:
        if isinstance(value, Tensor) and isinstance(value.pieces, LazyPieces):
            _ = value.pieces.built


class ItemReader:
    """`path` is the checkpoint's, and `data` its data files by name."""

    def __init__(self, path: str, metadata_path: str, data: dict[str, File], files: FileCache) -> None:
        self._path, self._metadata_path, self._data, self._files = path, metadata_path, data, files
        self.findings: list[Finding] = []
        """Damage that was met, in items that may or may not be weights."""
        self.values: list[Value] = []

    def state(self, entries: dict[str, Entry]) -> dict[Value, Value]:
        """The nested state that was saved. No tensor's item is read yet."""
        self._check_files(entries)
        self.values = [self._value(name, entry) for name, entry in entries.items()]
        places = (entry.place for entry in entries.values())
        return _nested(list(zip(places, self.values, strict=True)), self._metadata_path)

    def step_counters(self, entries: dict[str, Entry]) -> list[Tensor]:
        """Each stored copy of each of the optimizer's step counters."""
        counters = []
        for name, entry in entries.items():
            if entry.place[-1] == "step" and "state" in entry.place and entry.dtype and not entry.shape:
                for chunk, first in entry.items.items():
                    for item in (first, *entry.replicas):
                        counters.append(self._value(name, replace(entry, items={chunk: item})))
        return counters

    def _check_files(self, entries: dict[str, Entry]) -> None:
        items: dict[str, list[Item]] = {}
        for item in (item for entry in entries.values() for item in entry.items.values()):
            items.setdefault(item.file, []).append(item)
        for name, inside in items.items():
            if name not in self._data:
                self.findings.append(self._missing(name))
                continue
            file = self._data[name]
            file.get_storages = partial(self._storages, inside)
            if file.source.size < (end := max(item.offset + item.length for item in inside)):
                message = f"the file has {file.source.size:,} bytes, but .metadata describes {end:,}"
                file.findings.append(error(Code.TRUNCATED, file.path, message, "copy the file again"))
        replicas = {item.file for entry in entries.values() for item in entry.replicas}
        for name, file in self._data.items():
            if name not in items and name not in replicas and file.source.size > 1 << 16:
                message = ".metadata does not mention this file, so it is left from another save"
                file.findings.append(warning(Code.UNFINISHED_SAVE, file.path, message, "move it away"))

    def _missing(self, name: str) -> Finding:
        if "/" in name:
            return corrupt(self._metadata_path, f"it names {name}, which is not a file in its own folder").finding
        return error(
            Code.MISSING_FILE,
            f"{self._path}/{name}",
            ".metadata lists it, but it is missing",
            FETCH_FROM_NODE,
        )

    def _open(self, item: Item) -> File:
        if item.file not in self._data:
            raise CheckpointError(self._missing(item.file))
        file = self._data[item.file]
        if item.offset + item.length > file.source.size:
            file.require_intact()
        with file.source.open() as reader:
            if reader.read(item.offset, min(4, item.length)) != ZIP_HEADER_MAGIC:
                if reader.read(8, 1) == b"{":
                    message = "its items are stored as safetensors"
                    raise refusal(
                        Code.UNSUPPORTED_LAYOUT, file.path, message, "load it with torch.distributed.checkpoint"
                    )
                raise refusal(Code.MIXED_SHARDS, file.path, f"no item starts at byte {item.offset:,}", _OTHER_SAVE)
            inner = load_zip(reader, self._files.pickles, item.offset, item.offset + item.length)
        file.pickles += [pickle for pickle in inner.pickles if pickle not in file.pickles]
        if inner.errors and inner.errors[0].code == Code.TRUNCATED:
            raise refusal(
                Code.MIXED_SHARDS, file.path, f"no item ends at byte {item.offset + item.length:,}", _OTHER_SAVE
            )
        inner.require_intact()
        return inner

    def _storages(self, items: list[Item]) -> Iterator[Storage]:
        return (storage for item in items for storage in self._open(item).get_storages())

    def _value(self, name: str, entry: Entry) -> Value:
        if entry.dtype is not None:
            if fault := coverage_fault(entry.shape, list(entry.items)):
                self._report_once(self._uncovered(name, fault).finding)
            # Each piece takes a read of its item's zip, and two thirds of the items are Adam moments.
            pieces = LazyPieces(entry.shape, partial(self._pieces, name, entry, fault))
            return Tensor(entry.dtype, entry.shape, pieces, entry.dtype)
        try:
            return self._open(next(iter(entry.items.values()))).root
        except CheckpointError as failure:
            self._report_once(failure.finding)
            return None

    def _report_once(self, finding: Finding) -> None:
        """Record the first finding of its kind for a file. One lost or foreign file spoils hundreds of items."""
        if all((known.code, known.path) != (finding.code, finding.path) for known in self.findings):
            self.findings.append(finding)

    def _uncovered(self, name: str, fault: CoverageFault) -> CheckpointError:
        if fault.kind is FaultKind.HOLES and not self._metadata_path.endswith(f"/{names.DCP_METADATA}"):
            message = f"the files of its last ranks are missing: {name} {fault.text}"
            return refusal(Code.MISSING_FILE, self._path, message, FETCH_FROM_NODE)
        return corrupt(self._metadata_path, f"{name} {fault.text}")

    def _pieces(self, name: str, entry: Entry, fault: CoverageFault | None) -> list[Piece]:
        if fault:
            raise self._uncovered(name, fault)
        pieces: list[Piece] = []
        for chunk, item in sorted(entry.items.items()):
            file = self._open(item)
            part = file.root
            if not isinstance(part, Tensor) or (part.shape, part.stored) != (chunk.shape, entry.dtype):
                message = f"the item at byte {item.offset:,} is not {name}'s {entry.dtype} chunk of {list(chunk.shape)}"
                raise refusal(Code.MIXED_SHARDS, file.path, message, _OTHER_SAVE)
            pieces += placed(part, chunk.origin)
        return pieces


def _nested(values: list[tuple[tuple[str | int, ...], Value]], path: str) -> dict[Value, Value]:
    """Undo the flattening: a string is a dict's key, and a number a place in a list."""
    root: dict[Value, Value] = {}
    allowance = Allowance(path)
    for place, value in values:
        parent: Value = root
        for key, following in zip(place, (*place[1:], None), strict=True):
            if not isinstance(parent, list if isinstance(key, int) else dict):
                raise corrupt(path, "its planner_data puts one value inside another")
            if isinstance(parent, list) and isinstance(key, int):
                allowance.spend(max(0, key - len(parent)))
                parent += [None] * (key + 1 - len(parent))
            if following is None:
                parent[key] = value
            elif (parent[key] if isinstance(key, int) else parent.get(key)) is None:
                parent[key] = [] if isinstance(following, int) else {}
            parent = parent[key]
    return root
