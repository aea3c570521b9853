"""One tag folder as a checkpoint: decides which weights to take, the masters or the 16-bit copy."""

from collections import Counter
from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.keys import is_under
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, Self, WeightChoice
from ckpt_doctor.loaders.layouts.deepspeed import zenflow
from ckpt_doctor.loaders.layouts.deepspeed.assembly import ModuleWeights, with_masters, with_module_weights
from ckpt_doctor.loaders.layouts.deepspeed.checks import check_zero
from ckpt_doctor.loaders.layouts.deepspeed.module_weights import (
    missing_experts,
    missing_layers,
    read_module_weights,
    skipped_layers,
)
from ckpt_doctor.loaders.layouts.deepspeed.ranks import read_optimizers
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates, ZeroCheckpoint
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag
from ckpt_doctor.loaders.layouts.deepspeed.topology import Topology
from ckpt_doctor.loaders.layouts.rank_checks import check_inner_names, check_ranks
from ckpt_doctor.loaders.layouts.weights import NoWeights, Reason, Weights


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    parents = [folder.parent for folder in candidate.folders if folder.parent]
    members = files.load_all(candidate.sources.values())
    checkpoint = ZeroCheckpoint(
        candidate.path, "deepspeed", "DeepSpeed", members, parents, tag_folders=candidate.folders
    )
    try:
        topology = Topology(Tag(candidate.path, members))
        checkpoint = _described(checkpoint, topology)
        topology.require_mergeable(is_on_nvme=any("offloaded_tensors" in each.folders for each in candidate.folders))
        checkpoint = _noting_absent_files(checkpoint, topology)
        if topology.is_autotp:
            checkpoint = _with_joined_weights(checkpoint, topology, choice.weights)
        else:
            checkpoint = _with_weights(checkpoint, topology, choice.weights, topology.tag)
        checkpoint = replace(checkpoint, model_folders=_named_adapter_folders(checkpoint)[:1] + parents)
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)
    return narrowed(checkpoint, choice)


def narrowed(checkpoint: Checkpoint, choice: WeightChoice) -> Checkpoint:
    """The checkpoint with only the weights under `--key`."""
    prefix = choice.prefix
    if not checkpoint.weights or prefix in ("", "module"):  # Its weights are those of the `module` entry already.
        return checkpoint
    every = Weights(checkpoint.weights, trainable=checkpoint.trainable, left_out=checkpoint.left_out)
    held = {
        name.removeprefix(f"{prefix}."): dtype
        for name, dtype in checkpoint.held_dtypes.items()
        if is_under(name, prefix)
    }
    return replace(checkpoint, held_dtypes=held).holding(every.under(prefix, checkpoint.path))


def check(checkpoint: ZeroCheckpoint, files: FileCache) -> Checkpoint:
    checked = _check_ranks(checkpoint)
    if not checked.faults:
        checkpoint.require_equal_replicas()
    return checked


def _check_ranks(checkpoint: ZeroCheckpoint) -> Checkpoint:
    checked = check_ranks(checkpoint)
    if not checkpoint.holds_masters:
        return checked.adding(findings=check_zero(checkpoint))
    faults = checked.faults or check_zero(checkpoint)
    optimizers = {rank.file.path for rank in checkpoint.ranks}
    first_of_file: dict[str, Finding] = {}
    for fault in faults:
        first_of_file.setdefault(fault.path, checkpoint.offering_copy(fault) if fault.path in optimizers else fault)
    return replace(checked, faults=list(first_of_file.values()))


def _described(checkpoint: ZeroCheckpoint, topology: Topology) -> ZeroCheckpoint:
    model = topology.model
    described = replace(
        checkpoint,
        kind=topology.kind,
        title=topology.title,
        stage=topology.stage,
        world_size=(model.count("dp_world_size") or 1) * (model.count("mp_world_size") or 1),
        # ZenFlow holds its matrices transposed while they would be gathered.
        is_gathered_beside=topology.stage == 3 and not (topology.is_tensor_parallel or topology.is_zenflow),
        step=model.count("global_steps"),
        optimizer_steps=None if topology.is_zenflow else model.optimizer_steps,  # ZenFlow counts micro-steps.
    )
    return described.adding(findings=topology.check_slices())


def _noting_absent_files(checkpoint: ZeroCheckpoint, topology: Topology) -> ZeroCheckpoint:
    """Add a fault for a lost expert or pipeline layer, and a remark where a loss cannot be ruled out."""
    tag = topology.tag
    absent = missing_layers(tag, topology.models) if topology.is_pipeline else missing_experts(tag, topology.model)
    return checkpoint.adding(faults=[absent] if absent else [], remarks=skipped_layers(tag))


def _with_joined_weights(checkpoint: ZeroCheckpoint, topology: Topology, wanted: str) -> ZeroCheckpoint:
    """Merge each tensor rank by itself, then place the slices."""
    from ckpt_doctor.loaders.layouts.sliced.autotp import join_slices  # Few saves need it.

    try:
        slices = [_with_weights(checkpoint, part, wanted, topology.tag) for part in topology.slices()]
        return join_slices(topology.models, slices)
    except CheckpointError as failure:
        # Slices can be uneven, so another rank's file makes the sizes of its intact neighbours look wrong.
        misnamed = next(check_inner_names(checkpoint), None)
        if misnamed and failure.finding.code == Code.MIXED_SHARDS:
            raise CheckpointError(misnamed) from None
        raise


def _with_weights(checkpoint: ZeroCheckpoint, topology: Topology, wanted: str, whole: Tag) -> ZeroCheckpoint:
    """The checkpoint with the weights of a run or of one tensor rank. `whole` has the files of all ranks."""
    model = topology.model
    module = read_module_weights(topology.tag, topology.models)
    checkpoint = replace(with_held_dtypes(checkpoint, model, module.tensors), left_out=list(module.left_out))

    ranks, problems = _read_ranks(topology)
    problems = [checkpoint.offering_copy(problem) for problem in problems]
    # A bf16 pipeline without ZeRO has rank files too, but in 0.20 nothing that names their masters.
    has_masters = whole.optimizers and (topology.stage or model.groups)
    if topology.is_zenflow and wanted != "master":
        checkpoint = _with_zenflow_model(checkpoint, topology, module.tensors, ranks, problems)
    elif wanted == "master" or (wanted == "auto" and has_masters):
        checkpoint = _with_masters(checkpoint.adding(faults=problems), topology, module.tensors, ranks)
    else:
        checkpoint = _with_copy(checkpoint.adding(findings=problems), topology, module.tensors, wanted, problems)
    return noting_left_out(checkpoint, topology)


def with_held_dtypes(checkpoint: Self, model: ModelStates, module_weights: ModuleWeights) -> Self:
    """The checkpoint with the dtypes in which the run held its weights."""
    held = {name: tensor.dtype for name, tensor in module_weights.items()}
    floats = Counter(dtype for name, dtype in held.items() if dtype.is_float and name not in model.buffers)
    return replace(checkpoint, held_dtypes=held, training_dtype=max(floats, key=floats.__getitem__, default=None))


def noting_left_out(checkpoint: Self, topology: Topology) -> Self:
    """Add a warning if the run left its frozen weights out."""
    model = topology.model
    if not (checkpoint.faults or checkpoint.no_weights) and topology.stage >= 2 and model.excludes_frozen:
        message = "it was saved with exclude_frozen_parameters, so any frozen weights were left out"
        help = "load the base model first, then these weights on top"
        return checkpoint.adding(findings=[warning(Code.PARTIAL_WEIGHTS, checkpoint.path, message, help)])
    return checkpoint


def _read_ranks(topology: Topology) -> tuple[list[list[OptimizerStates]], list[Finding]]:
    """The optimizer records of each pipeline stage, and what is wrong with their files."""
    tag = topology.tag
    problems: list[Finding] = []
    if not (tag.optimizers or topology.stage):
        return [], []
    return [read_optimizers(tag, mp, topology.world_size, problems) for mp in sorted(tag.models)], problems


def _with_masters(
    checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights, ranks: list[list[OptimizerStates]]
) -> ZeroCheckpoint:
    if not ranks:
        unnamed = error(Code.NO_WEIGHTS, checkpoint.path, "without ZeRO, the master weights have no names", "resume it")
        return replace(checkpoint, no_weights=NoWeights(Reason.NONE, checkpoint.offering_copy(unnamed)))
    if checkpoint.faults:
        return checkpoint
    if topology.is_zenflow:
        checkpoint = checkpoint.adding(findings=[zenflow.lagging_masters(checkpoint.path, topology.stage)])
    return with_masters(checkpoint, topology, module_weights, ranks)


def _with_zenflow_model(
    checkpoint: ZeroCheckpoint,
    topology: Topology,
    module_weights: ModuleWeights,
    ranks: list[list[OptimizerStates]],
    problems: list[Finding],
) -> ZeroCheckpoint:
    """Take the 16-bit copy, which alone is the model that ZenFlow trained. The ranks are kept to be checked."""
    checkpoint = replace(checkpoint, ranks_by_stage=ranks).adding(findings=problems)
    if topology.stage == 3:
        return checkpoint.stopped_by(zenflow.unsaved_model(checkpoint.path))
    if checkpoint.faults:
        return checkpoint
    return with_module_weights(checkpoint.adding(remarks=[zenflow.COPY_IS_TAKEN]), topology, module_weights)


def _with_copy(
    checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights, wanted: str, problems: list[Finding]
) -> ZeroCheckpoint:
    """Take the 16-bit copy, which was asked for or is all that is left."""
    if topology.stage == 3 and wanted == "auto":
        return replace(checkpoint, no_weights=NoWeights(Reason.LOST, problems[0]))
    if topology.stage == 3:
        help = "leave out --weights module and add --dtype bf16 or fp16, which gives the same values"
        return replace(
            checkpoint, no_weights=NoWeights.at(checkpoint.path, "ZeRO-3 keeps no 16-bit copy in its shards", help)
        )
    if wanted == "auto" and topology.stage:
        checkpoint = checkpoint.adding(
            remarks=["no optimizer file is there, so this is the 16-bit copy, not the fp32 masters"]
        )
    if checkpoint.faults:
        return checkpoint
    return with_module_weights(checkpoint, topology, module_weights)


def _named_adapter_folders(checkpoint: ZeroCheckpoint) -> list[Folder]:
    """The subfolders in which PEFT keeps the config of a trained adapter that is not called `default`."""
    trained = checkpoint.trainable or checkpoint.weights
    words = {word for name in trained if name.startswith("base_model.") for word in name.split(".")}
    if not words or "default" in words:
        return []
    inside = [folder for home in checkpoint.model_folders for name, folder in home.folders.items() if name in words]
    return [folder for folder in inside if ADAPTER_CONFIG in folder.files]
