"""The whole state_dict: masters where there are any, then frozen parameters and buffers."""

from ckpt_doctor.core.findings import CheckpointError, error, refusal
from ckpt_doctor.core.tensors import AnyTensor, SpecialTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.deepspeed.checkpoint import ZeroCheckpoint
from ckpt_doctor.loaders.deepspeed.layout import Layout
from ckpt_doctor.loaders.deepspeed.masters import merge_masters
from ckpt_doctor.loaders.deepspeed.naming import TIED_LAYERS, stored_names, tied_layer_masters
from ckpt_doctor.loaders.deepspeed.ranks import check_model_files, merge_frozen
from ckpt_doctor.loaders.deepspeed.records import ModelStates, OptimizerStates

Copies = dict[str, AnyTensor]


def take_copies(checkpoint: ZeroCheckpoint, layout: Layout, copies: Copies) -> None:
    checkpoint.weights = copies
    if layout.model.groups and not (layout.is_pipeline or layout.tag.experts):
        trained = [name for group in layout.model.groups for name in group]
        checkpoint.trainable = set(stored_names(layout.model, copies, trained, layout.stage))


def take_masters(
    checkpoint: ZeroCheckpoint, layout: Layout, copies: Copies, ranks: list[list[OptimizerStates]]
) -> None:
    """`ranks` has the optimizer records of each pipeline stage."""
    checkpoint.ranks = [rank for stage in ranks for rank in stage]
    if any((rank.stage == 3) != (layout.stage == 3) for rank in checkpoint.ranks):
        message = "the model files and the optimizer files are of different ZeRO stages"
        raise refusal("mixed-shards", layout.model.file.path, message, "move the files of the other run away")
    by_stage = [merge_masters(model, stage, copies) for model, stage in zip(layout.models, ranks, strict=True)]
    masters = {name: tensor for stage in reversed(by_stage) for name, tensor in stage.items()}
    stored = masters | _frozen(checkpoint, layout, copies)
    names = stored_names(layout.model, copies, list(stored), layout.stage)
    found = {alias: stored[name] for alias, name in names.items()}
    if layout.is_pipeline:
        buffers = {name for model in layout.models for name in model.buffers}
        unclaimed = {name: copy for name, copy in copies.items() if name not in names and name not in buffers}
        for alias, (name, master) in tied_layer_masters(unclaimed, by_stage).items():
            names[alias], found[alias] = name, master
    claimed = set(names.values())
    unnamed = {name: tensor for name, tensor in stored.items() if name not in claimed}
    if tied := [name for name in unnamed if layout.is_pipeline and name.startswith(TIED_LAYERS)]:
        checkpoint.remarks.append(f"no layer file holds {listed(tied)}, so that name is kept")
    checkpoint.weights = {**copies, **found, **unnamed}
    checkpoint.trainable = {name for name in checkpoint.weights if names.get(name, name) in masters}
    if layout.stage == 3:
        _account_for_placeholders(checkpoint, layout.model, copies, names)
    else:
        trained = {alias: master for alias, master in found.items() if names[alias] in masters}
        checkpoint.masters_and_copies = _paired(trained, copies, layout.model)


def _frozen(checkpoint: ZeroCheckpoint, layout: Layout, copies: Copies) -> dict[str, Tensor]:
    model = layout.model
    if layout.stage < 3:
        fragments = model.fragments.items()
        return {n: t for n, t in fragments if isinstance(n, str) and isinstance(t, Tensor) and n not in copies}
    problems = check_model_files(layout.tag, model, checkpoint.ranks)
    # Buffers can differ between ranks, and rank 0's are the ones that count.
    lacks_buffers = model.buffers and 0 not in layout.tag.models[0]
    is_in_doubt = any(problem.code == "mixed-shards" for problem in problems)
    if problems and (model.frozen or lacks_buffers or is_in_doubt):
        checkpoint.findings += problems[1:]
        raise CheckpointError(problems[0])
    checkpoint.findings += problems
    return merge_frozen(layout.tag, model)


def _account_for_placeholders(
    checkpoint: ZeroCheckpoint, model: ModelStates, copies: Copies, names: dict[str, str]
) -> None:
    buffers = stored_names(model, copies, model.buffers, 3)
    hollow = [name for name, t in copies.items() if t.shape == (0,) and name not in names and name not in buffers]
    for name in hollow:
        if model.excludes_frozen:
            del checkpoint.weights[name]
            checkpoint.left_out.append(name)
        else:
            checkpoint.weights[name] = SpecialTensor(copies[name].dtype, (0,), "unsaved")
    if hollow and not model.excludes_frozen:
        message = f"{listed(hollow)} belonged to no optimizer group and was not frozen, so ZeRO-3 saved it nowhere"
        help = "take it from the base model; convert the rest with --exclude"
        checkpoint.findings.append(error("hollow-weights", model.file.path, message, help))


def _paired(masters: dict[str, Tensor], copies: Copies, model: ModelStates) -> list[tuple[Tensor, Tensor]]:
    """A tied master is paired once, so that it counts once as evidence."""
    pairs: dict[Tensor, Tensor] = {}
    for name, master in masters.items():
        copy = copies[name]
        if copy.shape != master.shape:
            message = f"{name} has shape {list(copy.shape)}, but param_shapes says {list(master.shape)}"
            raise refusal("mixed-shards", model.file.path, message, "use files from one and the same save")
        if isinstance(copy, Tensor):
            pairs.setdefault(master, copy)
    return list(pairs.items())
