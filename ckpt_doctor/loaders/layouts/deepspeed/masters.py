"""The fp32 masters of one model-parallel rank, by name. Experts get their global numbers."""

from collections.abc import Mapping, Sequence

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import corrupt, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape, Tensor
from ckpt_doctor.loaders.layouts.deepspeed.partitions import merge_flat_group, merge_split_parameters
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates

_EXPERT_NAME = regex(r"(?P<layer>.*deepspeed_moe\.experts\.deepspeed_experts\.)(?P<id>[0-9]{1,9})(?P<rest>\..*)")


def merge_masters(
    model: ModelStates, ranks: Sequence[OptimizerStates], module_weights: Mapping[str, AnyTensor]
) -> dict[str, Tensor]:
    """Join the ranks' partitions of every parameter group."""
    require_same_groups(model, ranks)
    first = ranks[0]
    masters: dict[str, Tensor] = {}
    for group, count in enumerate(first.partition_counts):
        holders = holders_of_group(model, ranks, count)
        shapes = shapes_of_group(model, holders[0], group, module_weights)
        if len(holders) > 1 and not all(map(_EXPERT_NAME.fullmatch, shapes)):
            raise corrupt(first.file.path, f"group {group} is not spread over all ranks, yet is no group of experts")
        for expert_rank, sharing in enumerate(holders):
            parts = [rank.masters[group] for rank in sharing]
            if first.stage == 3:
                masters |= merge_split_parameters(shapes, parts)
                continue
            merged = merge_flat_group(shapes, parts, first.alignment_paddings(group))
            if expert_rank:
                merged = _renumbered(merged, expert_rank, model, module_weights, len(holders))
            masters |= merged
    return masters


def require_same_groups(model: ModelStates, ranks: Sequence[OptimizerStates]) -> None:
    """Raise unless every rank has the parameter groups that the model file lists."""
    counts = ranks[0].partition_counts
    for rank in ranks:
        if rank.partition_counts != counts or (model.groups and len(model.groups) != len(rank.masters)):
            message = f"its {len(rank.masters)} parameter groups are not those of {model.file.source.name}"
            raise refusal(Code.MIXED_SHARDS, rank.file.path, message, SAME_SAVE)


def holders_of_group(model: ModelStates, ranks: Sequence[OptimizerStates], count: int) -> list[list[OptimizerStates]]:
    """For each expert-parallel rank, the ranks that share its experts. All ranks share any other group."""
    if len(ranks) % count:
        raise corrupt(ranks[0].file.path, f"a group has {count} partitions, which does not divide {len(ranks)} ranks")
    holders: list[list[OptimizerStates]] = [[] for _ in range(len(ranks) // count)]
    for number, rank in enumerate(ranks):
        expert_rank, _ = place_in_group(model, number, len(ranks), count)
        holders[expert_rank].append(rank)
    return holders


def place_in_group(model: ModelStates, rank: int, world_size: int, count: int) -> tuple[int, int]:
    """Which expert-parallel rank's copy of a group a rank holds, and which of its `count` partitions."""
    if model.setting("use_data_before_expert_parallelism") is True:
        return divmod(rank, count)
    partition, expert_rank = divmod(rank, world_size // count)
    return expert_rank, partition


def _renumbered(
    merged: dict[str, Tensor],
    expert_rank: int,
    model: ModelStates,
    module_weights: Mapping[str, AnyTensor],
    expert_ranks: int,
) -> dict[str, Tensor]:
    """The experts under their global numbers. `param_shapes` counts each expert-parallel rank's from 0."""
    layers = dict.fromkeys(match["layer"] for match in map(_EXPERT_NAME.fullmatch, module_weights) if match)
    counts = model.experts_per_layer
    if len(layers) != len(counts):
        message = f"it counts {len(counts)} MoE layers, but the expert files hold {len(layers)}"
        raise refusal(Code.MIXED_SHARDS, model.file.path, message, "fetch the expert files of the same save")
    local_experts = {layer: count // expert_ranks for layer, count in zip(layers, counts, strict=True)}
    renamed = {}
    for name, tensor in merged.items():
        match = _EXPERT_NAME.fullmatch(name)
        if match is None or match["layer"] not in local_experts:
            raise corrupt(model.file.path, f"no expert file holds the layer of {name}")
        number = expert_rank * local_experts[match["layer"]] + int(match["id"])
        renamed[f"{match['layer']}{number}{match['rest']}"] = tensor
    return renamed


def shapes_of_group(
    model: ModelStates, ranks: Sequence[OptimizerStates], group: int, module_weights: Mapping[str, AnyTensor]
) -> dict[str, Shape]:
    """A group's names and shapes, in the order of its flat buffer.

    Up to 0.16.9 an MoE model file has no `param_shapes`, but each rank lists the parameters that it has part of.
    """
    if model.groups:
        return model.groups[group]
    order = []
    for rank in ranks:
        starts = rank.fragment_starts(group)
        order += sorted(starts, key=starts.__getitem__)
    is_reordered = model.setting("zero_optimization", "round_robin_gradients") is True
    if is_reordered or not order or any(name not in module_weights for name in order):
        message = "it has no param_shapes, so the master weights have no names"
        raise refusal(Code.UNSUPPORTED_LAYOUT, model.file.path, message, "take the 16-bit copy with --weights module")
    return {name: module_weights[name].shape for name in order}
