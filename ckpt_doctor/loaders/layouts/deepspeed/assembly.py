"""The whole state_dict: masters where there are any, then frozen parameters and buffers."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error, refusal
from ckpt_doctor.core.tensors.recipes import AnyTensor, SpecialTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.layouts.deepspeed.masters import merge_masters
from ckpt_doctor.loaders.layouts.deepspeed.ranks import check_model_files, merge_frozen
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates, ZeroCheckpoint
from ckpt_doctor.loaders.layouts.deepspeed.ties import TIED_LAYERS, stored_names, tied_layer_masters
from ckpt_doctor.loaders.layouts.deepspeed.topology import Topology

ModuleWeights = dict[str, AnyTensor]


def take_module_weights(checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights) -> None:
    checkpoint.weights = module_weights
    if topology.model.groups and not (topology.is_pipeline or topology.tag.experts):
        trained = [name for group in topology.model.groups for name in group]
        checkpoint.trainable = set(stored_names(topology.model, module_weights, trained, topology.stage))


def take_masters(
    checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights, ranks: list[list[OptimizerStates]]
) -> None:
    """`ranks` has the optimizer records of each pipeline stage."""
    checkpoint.ranks = [rank for stage in ranks for rank in stage]
    if any((rank.stage == 3) != (topology.stage == 3) for rank in checkpoint.ranks):
        message = "the model files and the optimizer files are of different ZeRO stages"
        raise refusal(Code.MIXED_SHARDS, topology.model.file.path, message, "move the files of the other run away")
    by_stage = [
        merge_masters(model, stage, module_weights) for model, stage in zip(topology.models, ranks, strict=True)
    ]
    masters = {name: tensor for stage in reversed(by_stage) for name, tensor in stage.items()}
    stored = masters | _frozen(checkpoint, topology, module_weights)
    names = stored_names(topology.model, module_weights, list(stored), topology.stage)
    found = {alias: stored[name] for alias, name in names.items()}
    if topology.is_pipeline:
        buffers = {name for model in topology.models for name in model.buffers}
        unclaimed = {name: copy for name, copy in module_weights.items() if name not in names and name not in buffers}
        for alias, (name, master) in tied_layer_masters(unclaimed, by_stage).items():
            names[alias], found[alias] = name, master
    claimed = set(names.values())
    unnamed = {name: tensor for name, tensor in stored.items() if name not in claimed}
    if tied := [name for name in unnamed if topology.is_pipeline and name.startswith(TIED_LAYERS)]:
        checkpoint.remarks.append(f"no layer file holds {listed(tied)}, so that name is kept")
    checkpoint.weights = {**module_weights, **found, **unnamed}
    checkpoint.trainable = {name for name in checkpoint.weights if names.get(name, name) in masters}
    if topology.stage == 3:
        _account_for_placeholders(checkpoint, topology.model, module_weights, names)
    else:
        trained = {alias: master for alias, master in found.items() if names[alias] in masters}
        checkpoint.masters_and_copies = _paired(trained, module_weights, topology.model)


def _frozen(checkpoint: ZeroCheckpoint, topology: Topology, module_weights: ModuleWeights) -> dict[str, Tensor]:
    model = topology.model
    if topology.stage < 3:
        fragments = model.fragments.items()
        return {n: t for n, t in fragments if isinstance(n, str) and isinstance(t, Tensor) and n not in module_weights}
    problems = check_model_files(topology.tag, model, checkpoint.ranks)
    # Buffers can differ between ranks, and rank 0's are the ones that count.
    lacks_buffers = model.buffers and 0 not in topology.tag.models[0]
    is_in_doubt = any(problem.code == Code.MIXED_SHARDS for problem in problems)
    if problems and (model.frozen or lacks_buffers or is_in_doubt):
        checkpoint.findings += problems[1:]
        raise CheckpointError(problems[0])
    checkpoint.findings += problems
    return merge_frozen(topology.tag, model)


def _account_for_placeholders(
    checkpoint: ZeroCheckpoint, model: ModelStates, module_weights: ModuleWeights, names: dict[str, str]
) -> None:
    buffers = stored_names(model, module_weights, model.buffers, 3)
    hollow = [
        name for name, t in module_weights.items() if t.shape == (0,) and name not in names and name not in buffers
    ]
    for name in hollow:
        if model.excludes_frozen:
            del checkpoint.weights[name]
            checkpoint.left_out.append(name)
        else:
            checkpoint.weights[name] = SpecialTensor(module_weights[name].dtype, (0,), "unsaved")
    if hollow and not model.excludes_frozen:
        message = f"{listed(hollow)} belonged to no optimizer group and was not frozen, so ZeRO-3 saved it nowhere"
        help = "take it from the base model; convert the rest with --exclude"
        checkpoint.findings.append(error(Code.HOLLOW_WEIGHTS, model.file.path, message, help))


def _paired(
    masters: dict[str, Tensor], module_weights: ModuleWeights, model: ModelStates
) -> list[tuple[Tensor, Tensor]]:
    """A tied master is paired once, so that it counts once as evidence."""
    pairs: dict[Tensor, Tensor] = {}
    for name, master in masters.items():
        copy = module_weights[name]
        if copy.shape != master.shape:
            message = f"{name} has shape {list(copy.shape)}, but param_shapes says {list(master.shape)}"
            raise refusal(Code.MIXED_SHARDS, model.file.path, message, "use files from one and the same save")
        if isinstance(copy, Tensor):
            pairs.setdefault(master, copy)
    return list(pairs.items())
