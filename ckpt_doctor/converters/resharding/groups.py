"""The optimizer's groups, each parameter with its master and moments joined from the old ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ckpt_doctor.converters.resharding.config import Config, cannot_reshard
from ckpt_doctor.converters.resharding.optimizers import State, settings_of_groups, states_of
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import corrupt, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.operations import Span, splice, zeros
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape, Tensor
from ckpt_doctor.core.values.tree import Ordered, Size, Value
from ckpt_doctor.loaders.layouts.deepspeed.masters import holders_of_group, require_same_groups, shapes_of_group
from ckpt_doctor.loaders.layouts.deepspeed.partitions import merge_flat_group, merge_split_parameters
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates

MASTER = "master"
_MOST_PADDING = 1 << 40


@dataclass(frozen=True, eq=False, repr=False)
class Parameter:
    name: str
    tensors: dict[str, Tensor]
    """The master, and each moment by its key in the optimizer's state. All are whole, and made of runs."""

    @property
    def master(self) -> Tensor:
        return self.tensors[MASTER]


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """One of the wrapped optimizer's `param_groups`."""

    settings: dict[Value, Value]
    copies: list[list[Parameter]]
    """The parameters of each expert-parallel rank. A group without experts has one such list."""
    state: State
    """That of its first partition."""

    @property
    def parameters(self) -> list[Parameter]:
        return self.copies[0]

    def new_state(self, moment: Callable[[str], Tensor]) -> dict[str, Value]:
        """The state of one new partition or parameter, given its moment for each key."""
        moments = self.state.moments
        return {key: moment(key) if key in moments else _unshared(value) for key, value in self.state.entries.items()}


def _unshared(step: Value) -> Value:
    """The step in a storage of its own. torch raises it in place, so a shared one would rise once for each sharer."""
    if not isinstance(step, Tensor):
        return step
    whole = Tensor(step.dtype, step.shape, step.runs() or [], step.stored)
    return splice(whole, step.shape, lambda: [Span(whole, 0, 1)])


def padding(like: Tensor, length: int) -> Span:
    """Zeros to go between spans of tensors like this one."""
    return Span(_zeros(like.stored), 0, length)


@cache
def _zeros(dtype: DType) -> Tensor:
    return zeros(dtype, (_MOST_PADDING,))  # One source for all padding, so that the stream makes one task of it.


def shapes_of(parameters: Sequence[Parameter], model: ModelStates) -> Ordered:
    """One entry of `param_shapes`. DeepSpeed's MoE files have plain tuples for shapes."""
    kind = tuple if model.experts_per_layer else Size
    return Ordered((parameter.name, kind(parameter.master.shape)) for parameter in parameters)


def wrapped_state_dict(saved: Value, states: Sequence[dict[str, Value]], groups: Sequence[tuple[Group, int]]) -> Value:
    """The wrapped optimizer's state_dict. Each group comes with how many of the states, in order, are its own."""
    settings, first = [], 0
    for group, count in groups:
        settings.append(group.settings | {"params": list(range(first, first + count))})
        first += count
    return saved | {"state": {number: state for number, state in enumerate(states) if state}, "param_groups": settings}


def read_groups(
    model: ModelStates,
    ranks: Sequence[OptimizerStates],
    module_weights: Mapping[str, AnyTensor],
    config: Config,
    path: str,
) -> list[Group]:
    """The groups of one model-parallel rank, with the parameters in the order in which they were saved."""
    require_same_groups(model, ranks)
    first, groups = ranks[0], []
    for settings in settings_of_groups(first, config, path):
        if first.stage < 3 and len(settings["params"]) != 1:
            raise corrupt(first.file.path, "a group of its optimizer has not exactly one partition")
        copies: dict[int, list[Parameter]] = {}
        states: list[State] = []
        for number in settings["params"]:
            holders = holders_of_group(model, ranks, first.partition_counts[number])
            shapes = shapes_of_group(model, holders[0], number, module_weights)
            if not shapes:
                raise corrupt(model.file.path, "a group in its param_shapes is empty")
            for expert_rank, sharing in enumerate(holders):
                own = states_of(sharing, number, path)
                _require_alike(own)
                states.append(own[0])
                copies.setdefault(expert_rank, []).extend(_parameters(shapes, sharing, number, own))
        if any(state.summary() != states[0].summary() for state in states):
            raise cannot_reshard(path, "the parts of one optimizer group differ in their step or their moments")
        if any(_dtypes(each) != _dtypes(copy[0]) for copy in copies.values() for each in copy):
            raise cannot_reshard(path, "the parts of one optimizer group keep their state in different dtypes")
        groups.append(Group(settings, list(copies.values()) or [[]], states[0] if states else State({}, path)))
    return groups


def _dtypes(parameter: Parameter) -> dict[str, DType]:
    return {key: tensor.stored for key, tensor in parameter.tensors.items()}


def _require_alike(states: Sequence[State]) -> None:
    usual = states[0].summary()
    for state in states:
        if state.summary() != usual:
            message = f"its optimizer has another step or other moments than in {states[0].path.rpartition('/')[2]}"
            raise refusal(Code.MIXED_SHARDS, state.path, message, SAME_SAVE)


def _parameters(
    shapes: dict[str, Shape], ranks: Sequence[OptimizerStates], number: int, states: Sequence[State]
) -> list[Parameter]:
    """The parameters in partition `number` of these ranks."""
    partitions = {MASTER: [rank.masters[number] for rank in ranks]}
    partitions |= {key: [state.entries[key] for state in states] for key in states[0].moments}
    merged = {}
    for key, parts in partitions.items():
        if ranks[0].stage == 3:
            merged[key] = merge_split_parameters(shapes, parts)
        else:
            merged[key] = merge_flat_group(shapes, parts, ranks[0].alignment_paddings(number))
    return [Parameter(name, {key: tensors[name] for key, tensors in merged.items()}) for name in shapes]
