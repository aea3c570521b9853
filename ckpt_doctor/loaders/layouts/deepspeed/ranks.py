"""Reads the files of all ranks, and says which are missing or from a run of another size."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.deepspeed.partitions import merge_split_parameters
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag

T = TypeVar("T")
_OTHER_SAVE = "it is from another save: move it away, and fetch this rank's file if this save has one"


def read_each(files: dict[int, File], read: Callable[[File], T], faults: list[Finding]) -> dict[int, T]:
    records = {}
    for rank, file in sorted(files.items()):
        try:
            records[rank] = read(file)
        except CheckpointError as failure:
            faults.append(failure.finding)
    return records


def read_optimizers(tag: Tag, mp: int, world_size: int | None, faults: list[Finding]) -> list[OptimizerStates]:
    """The records of ranks 0 to W-1, unless something is added to `faults`."""
    files = tag.optimizers.get(mp, {})
    records = read_each(files, OptimizerStates.of, faults)
    claimed = Counter(record.world_size for record in records.values())
    world_size = world_size or next((size for size, _ in claimed.most_common(1)), len(files))
    for rank, record in records.items():
        if record.world_size != world_size:
            message = f"it was saved by a run of {record.world_size} ranks, and this checkpoint has {world_size}"
            faults.append(error(Code.MIXED_SHARDS, record.file.path, message, _OTHER_SAVE))
        elif rank >= world_size:
            message = f"it is named as rank {rank}, and this checkpoint has only {world_size} ranks"
            faults.append(error(Code.MIXED_SHARDS, record.file.path, message, _OTHER_SAVE))
    if absent := [tag.optimizer_name(mp, rank) for rank in range(world_size) if rank not in files]:
        faults.append(tag.missing(absent, f"the master weights of {len(absent)} of {world_size} ranks"))
    return list(records.values())


def check_model_files(tag: Tag, model: ModelStates, optimizers: list[OptimizerStates]) -> list[Finding]:
    """Stage 3 has a model file per rank."""
    files, world_size = tag.models[0], len(optimizers)
    findings = [finding for file in files.values() for finding in file.errors]
    if absent := [tag.model_name(0, rank) for rank in range(world_size) if rank not in files]:
        findings.append(tag.missing(absent, "a share of the frozen weights" if model.frozen else "state for resuming"))
    by_pickle: dict[int, ModelStates] = {}
    records = {}
    for rank, file in files.items():
        if file.pickles and not file.errors:
            if id(file.pickles[0]) not in by_pickle:
                by_pickle[id(file.pickles[0])] = read_each({rank: file}, ModelStates.of, findings).get(rank, model)
            records[rank] = by_pickle[id(file.pickles[0])]
    # The odd file may be rank 0's, so the optimizer's counter and then the majority say which save this is.
    votes, step = Counter(map(_save_of, records.values())), optimizers[0].step
    right = max(records.values(), key=lambda r: (r.optimizer_steps == step, votes[_save_of(r)]), default=model)
    for rank, record in records.items():
        if _save_of(record) != _save_of(right) or rank >= world_size:
            message = f"it is rank {rank} of {_save_of(record)}, but {right.file.source.name} has {_save_of(right)}"
            findings.append(error(Code.MIXED_SHARDS, files[rank].path, message, _OTHER_SAVE))
    return findings


def _save_of(model: ModelStates) -> str:
    return f"{model.count('dp_world_size')} ranks at step {model.count('global_steps')}"


def merge_frozen(tag: Tag, model: ModelStates) -> dict[str, Tensor]:
    """Stage 3 keeps a rank's share of each frozen parameter in that rank's model file."""
    records = [ModelStates.of(file) for _, file in sorted(tag.models[0].items())] if model.frozen else []
    merged: dict[str, Tensor] = {}
    for name, shape in (model.frozen or {}).items():
        parts = [record.fragments.get(name) for record in records]
        for record, part in zip(records, parts, strict=True):
            if not isinstance(part, Tensor):
                raise corrupt(record.file.path, f"it lacks its share of the frozen parameter {name}")
        merged |= merge_split_parameters({name: shape}, [part for part in parts if isinstance(part, Tensor)])
    return merged
