"""One tag folder as a checkpoint: decides which weights to take, the masters or the 16-bit copy."""

from collections import Counter

from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.folders import Folder
from ckpt_doctor.loaders.checkpoint import Request
from ckpt_doctor.loaders.deepspeed.assembly import take_copies, take_masters
from ckpt_doctor.loaders.deepspeed.checkpoint import ZeroCheckpoint
from ckpt_doctor.loaders.deepspeed.copies import missing_experts, missing_layers, read_copies, skipped_layers
from ckpt_doctor.loaders.deepspeed.layout import Layout
from ckpt_doctor.loaders.deepspeed.ranks import read_optimizers
from ckpt_doctor.loaders.deepspeed.records import OptimizerStates
from ckpt_doctor.loaders.deepspeed.tag import Tag
from ckpt_doctor.loaders.discovery import Candidate
from ckpt_doctor.loaders.formats import Files

ADAPTER_CONFIG = "adapter_config.json"


def load_deepspeed(candidate: Candidate, files: Files, request: Request) -> ZeroCheckpoint:
    checkpoint = ZeroCheckpoint(candidate.path, "deepspeed", "DeepSpeed", files.load_all(candidate.sources.values()))
    checkpoint.homes = [folder.parent for folder in candidate.folders if folder.parent]
    try:
        layout = Layout(Tag(candidate.path, checkpoint.files))
        _describe(checkpoint, layout)
        is_on_nvme = any("offloaded_tensors" in folder.folders for folder in candidate.folders)
        layout.require_mergeable(checkpoint.findings, is_on_nvme=is_on_nvme)
        _take_weights(checkpoint, layout, request.weights)
        checkpoint.homes = _named_adapter_folders(checkpoint)[:1] + checkpoint.homes
    except CheckpointError as failure:
        checkpoint.give_up(failure.finding)
    return checkpoint


def _describe(checkpoint: ZeroCheckpoint, layout: Layout) -> None:
    checkpoint.kind, checkpoint.title, checkpoint.stage = layout.kind, layout.title, layout.stage
    checkpoint.step, checkpoint.optimizer_steps = layout.model.count("global_steps"), layout.model.optimizer_steps


def _take_weights(checkpoint: ZeroCheckpoint, layout: Layout, wanted: str) -> None:
    tag, model = layout.tag, layout.model
    if absent := missing_layers(tag, layout.models) if layout.is_pipeline else missing_experts(tag, model):
        checkpoint.faults.append(absent)
    checkpoint.remarks += skipped_layers(tag)
    copies = read_copies(tag, layout.models, checkpoint.left_out)
    dtypes = Counter(t.dtype for name, t in copies.items() if t.dtype.is_float and name not in model.buffers)
    checkpoint.training_dtype = next((dtype for dtype, _ in dtypes.most_common(1)), None)
    ranks = _read_ranks(checkpoint, layout, wanted)
    if checkpoint.faults or checkpoint.undecided:
        return
    if ranks is None:
        take_copies(checkpoint, layout, copies)
    else:
        take_masters(checkpoint, layout, copies, ranks)
    if layout.stage >= 2 and model.excludes_frozen:
        message = "it was saved with exclude_frozen_parameters, so any frozen weights were left out"
        help = "load the base model first, then these weights on top"
        checkpoint.findings.append(warning("partial-weights", checkpoint.path, message, help))


def _read_ranks(checkpoint: ZeroCheckpoint, layout: Layout, wanted: str) -> list[list[OptimizerStates]] | None:
    """The optimizer records of each pipeline stage, or None if the 16-bit copy is to be taken."""
    tag = layout.tag
    problems: list[Finding] = []
    ranks = []
    if tag.optimizers or layout.stage:
        ranks = [read_optimizers(tag, mp, layout.world_size, problems) for mp in sorted(tag.models)]
    problems = [checkpoint.offering_copy(problem) for problem in problems]
    # A bf16 pipeline without ZeRO has rank files too, but in 0.20 nothing that names their masters.
    has_masters = tag.optimizers and (layout.stage or layout.model.groups)
    if wanted == "master" or (wanted == "auto" and has_masters):
        checkpoint.faults += problems
        if not ranks:
            unnamed = error("no-weights", tag.path, "without ZeRO, the master weights have no names", "resume it")
            checkpoint.undecided = checkpoint.offering_copy(unnamed)
        return ranks
    checkpoint.findings += problems
    if layout.stage == 3:
        help = "leave out --weights module and add --dtype bf16 or fp16, which gives the same values"
        no_copy = error("no-weights", tag.path, "ZeRO-3 keeps no 16-bit copy in its shards", help)
        checkpoint.undecided = problems[0] if wanted == "auto" else no_copy
    elif wanted == "auto" and layout.stage:
        checkpoint.remarks.append("no optimizer file is there, so this is the 16-bit copy, not the fp32 masters")
    return None


def _named_adapter_folders(checkpoint: ZeroCheckpoint) -> list[Folder]:
    """PEFT keeps the config of a trained adapter that is not called `default` in a subfolder of its name."""
    trained = checkpoint.trainable or checkpoint.weights
    words = {word for name in trained if name.startswith("base_model.") for word in name.split(".")}
    if not words or "default" in words:
        return []
    inside = [folder for home in checkpoint.homes for name, folder in home.folders.items() if name in words]
    return [folder for folder in inside if ADAPTER_CONFIG in folder.files]
