"""The whole state_dict: masters where there are any, then frozen parameters and buffers."""

from collections.abc import Mapping
from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.recipes import AnyTensor, SpecialTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.layouts.deepspeed import zenflow
from ckpt_doctor.loaders.layouts.deepspeed.masters import merge_masters
from ckpt_doctor.loaders.layouts.deepspeed.ranks import check_model_files, merge_frozen
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates, ZeroCheckpoint
from ckpt_doctor.loaders.layouts.deepspeed.ties import TIED_LAYERS, stored_names, tied_layer_masters
from ckpt_doctor.loaders.layouts.deepspeed.topology import Topology

ModuleWeights = Mapping[str, AnyTensor]


def with_module_weights(
    checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights
) -> ZeroCheckpoint:
    """The checkpoint with the weights as the run held them."""
    model, trainable = topology.model, None
    if model.groups and not (topology.is_pipeline or topology.tag.experts):
        trainable = set(stored_names(model, module_weights, model.trained_names, topology.stage))
    return replace(checkpoint, weights=module_weights, trainable=trainable)


def with_masters(
    checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights, ranks: list[list[OptimizerStates]]
) -> ZeroCheckpoint:
    """The checkpoint with a master for each weight that has one. `ranks` has the records of each pipeline stage."""
    model = topology.model
    checkpoint = replace(checkpoint, ranks_by_stage=ranks, holds_masters=True)
    if any((rank.stage == 3) != (topology.stage == 3) for rank in checkpoint.ranks):
        message = "the model files and the optimizer files are of different ZeRO stages"
        raise refusal(Code.MIXED_SHARDS, model.file.path, message, "move the files of the other run away")
    by_stage = [merge_masters(each, stage, module_weights) for each, stage in zip(topology.models, ranks, strict=True)]
    if topology.stage == 3:
        checkpoint = _checking_model_files(checkpoint, topology)
        if checkpoint.faults:
            return checkpoint
    checkpoint = with_named_masters(checkpoint, topology, module_weights, by_stage)
    if topology.stage == 3 or topology.is_zenflow:
        return checkpoint  # One has no copy, and the other's masters do not round to it.
    return replace(checkpoint, masters_and_copies=_paired(checkpoint, module_weights, model))


def with_named_masters(
    checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights, by_stage: list[dict[str, Tensor]]
) -> ZeroCheckpoint:
    """The checkpoint with each pipeline stage's masters under all their names, and with the weights that have none."""
    model = topology.model
    masters = {name: tensor for stage in reversed(by_stage) for name, tensor in stage.items()}
    frozen = _frozen(topology, module_weights)
    if topology.is_zenflow and topology.stage == 3:
        masters, frozen = zenflow.transposed_back(masters), zenflow.transposed_back(frozen)
    elif topology.is_zenflow:
        names = stored_names(model, module_weights, list(masters), topology.stage)
        masters = zenflow.ordered_like_copies(masters, {name: module_weights[alias] for alias, name in names.items()})
    stored = masters | frozen

    names = stored_names(model, module_weights, list(stored), topology.stage)
    found = {alias: stored[name] for alias, name in names.items()}
    if topology.is_pipeline:
        buffers = {name for each in topology.models for name in each.buffers}
        unclaimed = {name: copy for name, copy in module_weights.items() if name not in names and name not in buffers}
        for alias, (name, master) in tied_layer_masters(unclaimed, by_stage).items():
            names[alias], found[alias] = name, master
    claimed = set(names.values())
    unnamed = {name: tensor for name, tensor in stored.items() if name not in claimed}
    if tied := [name for name in unnamed if topology.is_pipeline and name.startswith(TIED_LAYERS)]:
        checkpoint = checkpoint.adding(remarks=[f"no layer file holds {listed(tied)}, so that name is kept"])

    weights = {**module_weights, **found, **unnamed}
    checkpoint = replace(
        checkpoint, weights=weights, trainable={name for name in weights if names.get(name, name) in masters}
    )
    if topology.stage == 3:
        checkpoint = _without_int8_codes(checkpoint, model, module_weights)
        return _without_placeholders(checkpoint, model, module_weights, names)
    return checkpoint


def _checking_model_files(checkpoint: ZeroCheckpoint, topology: Topology) -> ZeroCheckpoint:
    """Add what is wrong with ZeRO-3's model files, as a fault only where weights depend on them."""
    model = topology.model
    problems = check_model_files(topology.tag, model, checkpoint.ranks, topology.mp_rank)
    # Buffers can differ between ranks, and rank 0's are the ones that count.
    lacks_buffers = model.buffers and 0 not in topology.tag.models[topology.mp_rank]
    is_in_doubt = any(problem.code == Code.MIXED_SHARDS for problem in problems)
    if model.frozen or lacks_buffers or is_in_doubt:
        return checkpoint.adding(faults=problems[:1], findings=problems[1:])
    return checkpoint.adding(findings=problems)


def _frozen(topology: Topology, module_weights: ModuleWeights) -> dict[str, Tensor]:
    """The frozen parameters that the module does not hold itself."""
    if topology.stage == 3:
        return merge_frozen(topology.tag, topology.model, topology.mp_rank)
    return {
        name: tensor
        for name, tensor in topology.model.fragments.items()
        if isinstance(name, str) and isinstance(tensor, Tensor) and name not in module_weights
    }


def _without_int8_codes(
    checkpoint: ZeroCheckpoint, model: ModelStates, module_weights: ModuleWeights
) -> ZeroCheckpoint:
    """Mark as unsaved the frozen weights that ZeRO-3 quantized, and then saved without their scales.

    A parameter that the model itself holds in int8 has an int8 placeholder, and is whole.
    """
    is_quantizing = bool(model.setting("zero_optimization", "zero_quantized_nontrainable_weights"))
    unsaved = {}
    for name, tensor in checkpoint.weights.items():
        placeholder = module_weights.get(name)
        stands_for_floats = is_quantizing if placeholder is None else placeholder.dtype.is_float
        if tensor.dtype.name == "int8" and stands_for_floats:
            unsaved[name] = SpecialTensor((placeholder or tensor).dtype, tensor.shape, "unsaved")
    if not unsaved:
        return checkpoint
    message = f"ZeRO-3 saved the frozen {listed(unsaved)} as int8 codes without their scales, so the values are lost"
    help = "take them from the base model; convert the rest with --exclude or --trainable-only"
    finding = error(Code.HOLLOW_WEIGHTS, model.file.path, message, help)
    return replace(checkpoint, weights={**checkpoint.weights, **unsaved}).adding(findings=[finding])


def _without_placeholders(
    checkpoint: ZeroCheckpoint, model: ModelStates, module_weights: ModuleWeights, names: dict[str, str]
) -> ZeroCheckpoint:
    """Leave out ZeRO-3's placeholders that got no values, or mark them as unsaved if that was not asked for."""
    buffers = stored_names(model, module_weights, model.buffers, 3)
    hollow = {
        name: t for name, t in module_weights.items() if t.shape == (0,) and name not in names and name not in buffers
    }
    if not hollow:
        return checkpoint
    if model.excludes_frozen:
        weights = {name: tensor for name, tensor in checkpoint.weights.items() if name not in hollow}
        return replace(checkpoint, weights=weights, left_out=[*checkpoint.left_out, *hollow])
    unsaved = {name: SpecialTensor(placeholder.dtype, (0,), "unsaved") for name, placeholder in hollow.items()}
    message = f"{listed(hollow)} belonged to no optimizer group and was not frozen, so ZeRO-3 saved it nowhere"
    help = "take it from the base model; convert the rest with --exclude"
    finding = error(Code.HOLLOW_WEIGHTS, model.file.path, message, help)
    return replace(checkpoint, weights={**checkpoint.weights, **unsaved}).adding(findings=[finding])


def _paired(
    checkpoint: ZeroCheckpoint, module_weights: ModuleWeights, model: ModelStates
) -> list[tuple[Tensor, Tensor]]:
    """Each master with its 16-bit copy. A tied master is paired once, so that it counts once as evidence."""
    pairs: dict[Tensor, Tensor] = {}
    for name, copy in module_weights.items():
        master = checkpoint.weights[name]
        if name not in (checkpoint.trainable or ()) or not isinstance(master, Tensor):
            continue
        if copy.shape != master.shape:
            message = f"{name} has shape {list(copy.shape)}, but param_shapes says {list(master.shape)}"
            raise refusal(Code.MIXED_SHARDS, model.file.path, message, SAME_SAVE)
        if isinstance(copy, Tensor):
            pairs.setdefault(master, copy)
    return list(pairs.items())
