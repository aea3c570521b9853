"""A torch distributed checkpoint: `.metadata` and the `.distcp` files that hold its items."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal, warning
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.io.storages import ZIP_HEADER_MAGIC, Storage
from ckpt_doctor.core.tensors.chunks import coverage_fault, placed
from ckpt_doctor.core.tensors.recipes import Box, Piece, Tensor
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.torch.zip import load_zip
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.dcp.metadata import Entry, Item, read_entries
from ckpt_doctor.loaders.layouts.state_dicts import take_weights

_RANK_IN_NAME = re.compile(r"__([0-9]{1,9})[_.]")
_OTHER_SAVE = "it is from another save than .metadata: use files from one and the same save"


@dataclass(eq=False, repr=False)
class DistributedCheckpoint(Checkpoint):
    optimizer_steps: list[Tensor] = field(default_factory=list)
    """Adam's counters. They date the files that they lie in."""


class _LazyPieces(Sequence[Piece]):
    """Each piece takes a read of its item's zip, and two thirds of the items are Adam moments."""

    def __init__(self, read: Callable[[], list[Box]]) -> None:
        self._read = read

    @cached_property
    def _pieces(self) -> list[Box]:
        return self._read()

    def __len__(self) -> int:
        return len(self._pieces)

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._pieces)

    def __getitem__(self, index: Any) -> Any:
        return self._pieces[index]


def load_dcp(candidate: Candidate, files: FileCache, choice: WeightChoice) -> DistributedCheckpoint:
    checkpoint = DistributedCheckpoint(candidate.path, "dcp", "torch distributed checkpoint")
    # Trainer and accelerate keep the config one folder up.
    checkpoint.model_folders = [
        folder.parent if folder.parent and folder.name.startswith("pytorch_model_fsdp") else folder
        for folder in candidate.folders
    ]
    metadata = files.load_all(source for name, source in candidate.sources.items() if name.endswith(".metadata"))
    for file in metadata:
        file.format = "dcp-metadata" if file.format == "pickle" else file.format
    data = {name: File(source, "dcp-data") for name, source in candidate.sources.items() if name.endswith(".distcp")}
    checkpoint.files = [*metadata, *data.values()]
    checkpoint.title += f", {counted(len(data), 'data file')}"
    try:
        if not metadata:
            message = "it is missing: it is written last, so the save did not finish, or it lies on rank 0's node"
            help = "fetch it from that node, or use an earlier checkpoint"
            raise refusal(Code.MISSING_FILE, f"{candidate.path}/{names.DCP_METADATA}", message, help)
        joint = [file for file in metadata if file.source.name == names.DCP_METADATA]
        if not joint:
            _require_metadata_of_each_rank(candidate)
        _Reader(checkpoint, data, files, metadata[0].path).read(read_entries(joint or metadata), choice)
    except CheckpointError as failure:
        checkpoint.record_failure(failure.finding)
    return checkpoint


def _require_metadata_of_each_rank(candidate: Candidate) -> None:
    """Saved with `use_collectives=False`, each rank describes only its own files."""
    ranks = {int(match[1]) for name in candidate.sources if (match := _RANK_IN_NAME.match(name))}
    for rank in sorted(ranks | set(range(len(ranks)))):
        if f"__{rank}.metadata" not in candidate.sources:
            message = f"it is missing, so nothing describes what rank {rank} saved"
            raise refusal(Code.MISSING_FILE, f"{candidate.path}/__{rank}.metadata", message, FETCH_FROM_NODE)


class _Reader:
    def __init__(self, checkpoint: DistributedCheckpoint, data: dict[str, File], files: FileCache, path: str) -> None:
        self._checkpoint, self._data, self._files, self._metadata_path = checkpoint, data, files, path

    def read(self, entries: dict[str, Entry], choice: WeightChoice) -> None:
        checkpoint = self._checkpoint
        self._check_files(entries)
        values = [(entry.place, self._value(name, entry)) for name, entry in entries.items()]
        checkpoint.state = _nested(values, self._metadata_path)
        checkpoint.optimizer_steps = list(self._step_counters(entries))
        take_weights(checkpoint, choice.key)
        is_ambiguous = checkpoint.undecided is not None and checkpoint.undecided.code == Code.AMBIGUOUS
        try:
            for value in (value for _, value in values) if is_ambiguous else checkpoint.weights.values():
                if isinstance(value, Tensor):
                    len(value.pieces)  # Reads and checks the items.
        except CheckpointError:
            checkpoint.weights, checkpoint.undecided = {}, None  # Even counting them would raise again.
            raise

    def _step_counters(self, entries: dict[str, Entry]) -> Iterator[Tensor]:
        for name, entry in entries.items():
            if entry.place[-1] == "step" and "state" in entry.place and entry.dtype and not entry.shape:
                for chunk, first in entry.items.items():
                    for item in (first, *entry.replicas):
                        yield self._value(name, replace(entry, items={chunk: item}))

    def _check_files(self, entries: dict[str, Entry]) -> None:
        items: dict[str, list[Item]] = {}
        for item in (item for entry in entries.values() for item in entry.items.values()):
            items.setdefault(item.file, []).append(item)
        for name, inside in items.items():
            if name not in self._data:
                self._checkpoint.findings.append(self._missing(name))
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
            f"{self._checkpoint.path}/{name}",
            ".metadata lists it, but it is missing",
            FETCH_FROM_NODE,
        )

    def _open(self, item: Item) -> File:
        if item.file not in self._data:
            raise CheckpointError(self._missing(item.file))
        file = self._data[item.file]
        if item.offset + item.length > file.source.size:
            raise CheckpointError(file.errors[0])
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
            return Tensor(entry.dtype, entry.shape, _LazyPieces(partial(self._pieces, name, entry, fault)), entry.dtype)
        try:
            return self._open(next(iter(entry.items.values()))).root
        except CheckpointError as failure:
            self._report_once(failure.finding)
            return None

    def _report_once(self, finding: Finding) -> None:
        """One lost or foreign file spoils hundreds of items."""
        if all((known.code, known.path) != (finding.code, finding.path) for known in self._checkpoint.findings):
            self._checkpoint.findings.append(finding)

    def _uncovered(self, name: str, fault: str) -> CheckpointError:
        if fault.startswith("has holes") and not self._metadata_path.endswith(f"/{names.DCP_METADATA}"):
            message = f"the files of its last ranks are missing: {name} {fault}"
            return refusal(Code.MISSING_FILE, self._checkpoint.path, message, FETCH_FROM_NODE)
        return corrupt(self._metadata_path, f"{name} {fault}")

    def _pieces(self, name: str, entry: Entry, fault: str | None) -> list[Box]:
        if fault:
            raise self._uncovered(name, fault)
        pieces: list[Box] = []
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
