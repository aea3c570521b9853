"""One tag folder as a checkpoint: decides which weights to take, the masters or the 16-bit copy."""

from collections import Counter

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import WeightChoice
from ckpt_doctor.loaders.layouts.deepspeed.assembly import take_masters, take_module_weights
from ckpt_doctor.loaders.layouts.deepspeed.module_weights import (
    missing_experts,
    missing_layers,
    read_module_weights,
    skipped_layers,
)
from ckpt_doctor.loaders.layouts.deepspeed.ranks import read_optimizers
from ckpt_doctor.loaders.layouts.deepspeed.records import OptimizerStates, ZeroCheckpoint
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag
from ckpt_doctor.loaders.layouts.deepspeed.topology import Topology


def load_deepspeed(candidate: Candidate, files: FileCache, choice: WeightChoice) -> ZeroCheckpoint:
    checkpoint = ZeroCheckpoint(candidate.path, "deepspeed", "DeepSpeed", files.load_all(candidate.sources.values()))
    checkpoint.model_folders = [folder.parent for folder in candidate.folders if folder.parent]
    try:
        topology = Topology(Tag(candidate.path, checkpoint.files))
        _describe(checkpoint, topology)
        is_on_nvme = any("offloaded_tensors" in folder.folders for folder in candidate.folders)
        topology.require_mergeable(checkpoint.findings, is_on_nvme=is_on_nvme)
        _take_weights(checkpoint, topology, choice.weights)
        checkpoint.model_folders = _named_adapter_folders(checkpoint)[:1] + checkpoint.model_folders
    except CheckpointError as failure:
        checkpoint.record_failure(failure.finding)
    return checkpoint


def _describe(checkpoint: ZeroCheckpoint, topology: Topology) -> None:
    checkpoint.kind, checkpoint.title, checkpoint.stage = topology.kind, topology.title, topology.stage
    checkpoint.step, checkpoint.optimizer_steps = topology.model.count("global_steps"), topology.model.optimizer_steps


def _take_weights(checkpoint: ZeroCheckpoint, topology: Topology, wanted: str) -> None:
    tag, model = topology.tag, topology.model
    if absent := missing_layers(tag, topology.models) if topology.is_pipeline else missing_experts(tag, model):
        checkpoint.faults.append(absent)
    checkpoint.remarks += skipped_layers(tag)
    module_weights = read_module_weights(tag, topology.models, checkpoint.left_out)
    dtypes = Counter(t.dtype for name, t in module_weights.items() if t.dtype.is_float and name not in model.buffers)
    checkpoint.training_dtype = next((dtype for dtype, _ in dtypes.most_common(1)), None)
    ranks = _read_ranks(checkpoint, topology, wanted)
    if checkpoint.faults or checkpoint.undecided:
        return
    if ranks is None:
        take_module_weights(checkpoint, topology, module_weights)
    else:
        take_masters(checkpoint, topology, module_weights, ranks)
    if topology.stage >= 2 and model.excludes_frozen:
        message = "it was saved with exclude_frozen_parameters, so any frozen weights were left out"
        help = "load the base model first, then these weights on top"
        checkpoint.findings.append(warning(Code.PARTIAL_WEIGHTS, checkpoint.path, message, help))


def _read_ranks(checkpoint: ZeroCheckpoint, topology: Topology, wanted: str) -> list[list[OptimizerStates]] | None:
    """The optimizer records of each pipeline stage, or None if the 16-bit copy is to be taken."""
    tag = topology.tag
    problems: list[Finding] = []
    ranks = []
    if tag.optimizers or topology.stage:
        ranks = [read_optimizers(tag, mp, topology.world_size, problems) for mp in sorted(tag.models)]
    problems = [checkpoint.offering_copy(problem) for problem in problems]
    # A bf16 pipeline without ZeRO has rank files too, but in 0.20 nothing that names their masters.
    has_masters = tag.optimizers and (topology.stage or topology.model.groups)
    if wanted == "master" or (wanted == "auto" and has_masters):
        checkpoint.faults += problems
        if not ranks:
            unnamed = error(Code.NO_WEIGHTS, tag.path, "without ZeRO, the master weights have no names", "resume it")
            checkpoint.undecided = checkpoint.offering_copy(unnamed)
        return ranks
    checkpoint.findings += problems
    if topology.stage == 3:
        help = "leave out --weights module and add --dtype bf16 or fp16, which gives the same values"
        no_copy = error(Code.NO_WEIGHTS, tag.path, "ZeRO-3 keeps no 16-bit copy in its shards", help)
        checkpoint.undecided = problems[0] if wanted == "auto" else no_copy
    elif wanted == "auto" and topology.stage:
        checkpoint.remarks.append("no optimizer file is there, so this is the 16-bit copy, not the fp32 masters")
    return None


def _named_adapter_folders(checkpoint: ZeroCheckpoint) -> list[Folder]:
    """PEFT keeps the config of a trained adapter that is not called `default` in a subfolder of its name."""
    trained = checkpoint.trainable or checkpoint.weights
    words = {word for name in trained if name.startswith("base_model.") for word in name.split(".")}
    if not words or "default" in words:
        return []
    inside = [folder for home in checkpoint.model_folders for name, folder in home.folders.items() if name in words]
    return [folder for folder in inside if ADAPTER_CONFIG in folder.files]
