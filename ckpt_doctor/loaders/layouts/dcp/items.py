"""The values of a distributed checkpoint, from its entries and its data files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from operator import add

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal, warning
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.coverage import Chunk, CoverageFault, FaultKind, coverage_fault
from ckpt_doctor.core.tensors.recipes import Box, LazyPieces, Piece, Shape, Tensor
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.layouts.dcp.data_files import DataFiles, Wanted
from ckpt_doctor.loaders.layouts.dcp.metadata import Entry, Item

_COUNTERS_OF_A_REMOTE_FILE = 2


class ItemReader:
    """`path` is the checkpoint's."""

    def __init__(self, path: str, metadata_path: str, entries: dict[str, Entry], data: DataFiles) -> None:
        self._path, self._metadata_path, self._entries, self._data = path, metadata_path, entries, data
        self.findings: list[Finding] = []
        """Damage that was met, in items that may or may not be weights."""
        self.values: list[Value] = []
        self._names: dict[int, str] = {}
        """The name of each tensor among the values, by the id of its pieces."""
        self._faults: dict[tuple[Shape, tuple[Chunk, ...]], CoverageFault | None] = {}

    def state(self) -> dict[Value, Value]:
        """The nested state that was saved. No tensor's item is read yet."""
        self._check_files()
        others = self._data.values(_only_item(entry) for entry in self._entries.values() if entry.dtype is None)
        for name, entry in self._entries.items():
            value = others[_only_item(entry)] if entry.dtype is None else self._tensor(name, entry)
            if isinstance(value, CheckpointError):
                self._report_once(value.finding)
                value = None
            elif entry.dtype is not None:
                self._names[id(value.pieces)] = name
            self.values.append(value)
        places = (entry.place for entry in self._entries.values())
        return _nested(list(zip(places, self.values, strict=True)), self._metadata_path)

    def check_chunks(self, values: Iterable[Value]) -> None:
        """Read and check the items of the tensors among the values now, so that using them later raises nothing."""
        tensors = [value for value in values if isinstance(value, Tensor) and isinstance(value.pieces, LazyPieces)]
        self._data.read_ahead(self._chunks_of(tensors))
        for tensor in tensors:
            len(tensor.pieces)

    def check_one_chunk_a_file(self, values: Iterable[Value]) -> None:
        """As `check_chunks`, but only for each file's last one. In a file of another save, that is likely to differ."""
        chunks = self._chunks_of(value for value in values if isinstance(value, Tensor))
        self._data.read_ahead({chunk.item.file: chunk for chunk in sorted(chunks)}.values())

    def step_counters(self) -> list[Tensor]:
        """Each stored copy of each of the optimizer's step counters. Of a remote file, only the first few."""
        by_file: dict[str, list[Tensor]] = {}
        for name, entry in self._entries.items():
            if not (entry.place[-1] == "step" and "state" in entry.place and entry.dtype and not entry.shape):
                continue
            for chunk, first in entry.items.items():
                for item in (first, *entry.replicas):
                    copy = Entry(entry.place, entry.dtype, items={chunk: item})
                    by_file.setdefault(item.file, []).append(self._tensor(name, copy))
        most = _COUNTERS_OF_A_REMOTE_FILE if self._data.is_remote else None
        return [counter for counters in by_file.values() for counter in counters[:most]]

    def _check_files(self) -> None:
        items: dict[str, list[Item]] = {}
        for entry in self._entries.values():
            for item in entry.items.values():
                items.setdefault(item.file, []).append(item)
        for name, inside in items.items():
            if name not in self._data.files:
                self.findings.append(self._data.missing(name))
                continue
            file = self._data.files[name]
            file.get_storages = partial(self._storages_in, name)
            if file.source.size < (end := max(item.offset + item.length for item in inside)):
                message = f"the file has {file.source.size:,} bytes, but .metadata describes {end:,}"
                file.findings.append(error(Code.TRUNCATED, file.path, message, "copy the file again"))
        replicas = {item.file for entry in self._entries.values() for item in entry.replicas}
        for name, file in self._data.files.items():
            if name not in items and name not in replicas and file.source.size > 1 << 16:
                message = ".metadata does not mention this file, so it is left from another save"
                file.findings.append(warning(Code.UNFINISHED_SAVE, file.path, message, "move it away"))

    def _storages_in(self, file: str) -> Iterator[Storage]:
        return self._data.storages(*self._contents[file])

    @cached_property
    def _contents(self) -> dict[str, tuple[list[Wanted], list[Item]]]:
        """Each file's chunks and other items. The chunks of all files are read now, so that requests overlap."""
        contents: dict[str, tuple[list[Wanted], list[Item]]] = {}
        for name, entry in self._entries.items():
            for chunk, item in entry.items.items():
                chunks, others = contents.setdefault(item.file, ([], []))
                if entry.dtype is None:
                    others.append(item)
                else:
                    chunks.append(Wanted(item, name, entry.dtype, chunk.shape))
        with suppress(CheckpointError):  # It is raised again for the file that it is about.
            self._data.read_ahead(chunk for chunks, _ in contents.values() for chunk in chunks)
        return contents

    def _tensor(self, name: str, entry: Entry) -> Tensor:
        assert entry.dtype is not None
        if fault := self._coverage_fault(entry):
            self._report_once(self._uncovered(name, fault).finding)
        # Each piece takes a read of its item's zip, and two thirds of the items are Adam moments.
        return Tensor(
            entry.dtype, entry.shape, LazyPieces(entry.shape, partial(self._pieces, name, entry)), entry.dtype
        )

    def _coverage_fault(self, entry: Entry) -> CoverageFault | None:
        """Layers and moments are cut alike, so each way of cutting is checked once."""
        cut = entry.shape, tuple(entry.items)
        if cut not in self._faults:
            self._faults[cut] = coverage_fault(*cut)
        return self._faults[cut]

    def _report_once(self, finding: Finding) -> None:
        """Record the first finding of its kind for a file. One lost or foreign file spoils hundreds of items."""
        if all((known.code, known.path) != (finding.code, finding.path) for known in self.findings):
            self.findings.append(finding)

    def _uncovered(self, name: str, fault: CoverageFault) -> CheckpointError:
        if fault.kind is FaultKind.HOLES and not self._metadata_path.endswith(f"/{names.DCP_METADATA}"):
            message = f"the files of its last ranks are missing: {name} {fault.text}"
            return refusal(Code.MISSING_FILE, self._path, message, FETCH_FROM_NODE)
        return corrupt(self._metadata_path, f"{name} {fault.text}")

    def _chunks_of(self, tensors: Iterable[Tensor]) -> Iterator[Wanted]:
        for name in filter(None, (self._names.get(id(tensor.pieces)) for tensor in tensors)):
            yield from self._wanted(name, self._entries[name])

    def _wanted(self, name: str, entry: Entry) -> list[Wanted]:
        """A tensor's chunks in order. Raises `CheckpointError` unless they cover it."""
        assert entry.dtype is not None
        if fault := self._coverage_fault(entry):
            raise self._uncovered(name, fault)
        return [Wanted(item, name, entry.dtype, chunk.shape) for chunk, item in sorted(entry.items.items())]

    def _pieces(self, name: str, entry: Entry) -> list[Piece]:
        parts = self._data.boxes(self._wanted(name, entry))
        placed = zip(sorted(entry.items), parts, strict=True)
        return [_moved(box, chunk.origin) for chunk, boxes in placed for box in boxes]


def _only_item(entry: Entry) -> Item:
    return next(iter(entry.items.values()))


def _moved(box: Box, origin: Shape) -> Box:
    moved = tuple(map(add, origin, box.origin)) if any(box.origin) else origin
    return Box(box.storage, box.offset, box.shape, box.strides, moved, box.conj, box.neg)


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
