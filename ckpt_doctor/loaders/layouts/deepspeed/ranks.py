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
    """The record of each rank's file. A file that cannot be read is left out, and the reason added to `faults`."""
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
    if world_size is None:
        claimed = Counter(record.world_size for record in records.values())
        world_size = max(claimed, key=claimed.__getitem__, default=len(files))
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


def check_model_files(tag: Tag, model: ModelStates, optimizers: list[OptimizerStates], mp: int = 0) -> list[Finding]:
    """Which of stage 3's model files, one per rank, are damaged, missing or from another save."""
    files, world_size = tag.models[mp], len(optimizers)
    findings = [finding for file in files.values() for finding in file.errors]
    if absent := [tag.model_name(mp, rank) for rank in range(world_size) if rank not in files]:
        findings.append(tag.missing(absent, "a share of the frozen weights" if model.frozen else "state for resuming"))
    by_pickle: dict[int, ModelStates] = {}
    records = {}
    for rank, file in files.items():
        if file.errors or not file.pickles:
            continue
        pickle = id(file.pickles[0])  # Files that repeat a pickle share it, so it is read once.
        if pickle not in by_pickle:
            try:
                by_pickle[pickle] = ModelStates.of(file)
            except CheckpointError as failure:
                findings.append(failure.finding)
                by_pickle[pickle] = model
        records[rank] = by_pickle[pickle]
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


def merge_frozen(tag: Tag, model: ModelStates, mp: int = 0) -> dict[str, Tensor]:
    """Join the frozen parameters of stage 3, which keeps a rank's share of each in that rank's model file."""
    if not model.frozen:
        return {}
    records = [ModelStates.of(file) for _, file in sorted(tag.models[mp].items())]
    merged: dict[str, Tensor] = {}
    for name, shape in model.frozen.items():
        merged |= merge_split_parameters({name: shape}, [_frozen_share(record, name) for record in records])
    return merged


def _frozen_share(record: ModelStates, name: str) -> Tensor:
    share = record.fragments.get(name)
    if not isinstance(share, Tensor):
        raise corrupt(record.file.path, f"it lacks its share of the frozen parameter {name}")
    return share
