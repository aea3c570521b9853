"""DeepSpeed's AutoTP. Each tensor rank saved a whole ZeRO checkpoint of its slices, and a map places those."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, ZeroCheckpoint
from ckpt_doctor.loaders.layouts.sliced.affine_map import AffineMap, Cut, Slices
from ckpt_doctor.loaders.layouts.weights import find_aliases

RankWeights = Sequence[tuple[ModelStates, Mapping[str, AnyTensor]]]
"""Each tensor rank's model file and its slices by name."""


@dataclass(frozen=True, eq=False, repr=False)
class SlicedCheckpoint(ZeroCheckpoint):
    slices: Sequence[ZeroCheckpoint] = ()
    """What each tensor rank saved."""
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    """By the first name of each tensor."""

    def moments(self) -> dict[str, Tensor]:
        by_rank = [each.moments() for each in self.slices]
        joined = {}
        for key in dict.fromkeys(key for moments in by_rank for key in moments):
            cut = self.cuts.get(key.rpartition(".")[0])
            if cut is not None and all(key in moments for moments in by_rank):
                joined[key] = cut.join([(self.path, moments[key]) for moments in by_rank])
        return joined

    def require_equal_replicas(self) -> None:
        for name, cut in self.cuts.items():
            tensors = [each.weights[name] for each in self.slices]
            cut.require_equal_replicas([(_home(t, self.path), t) for t in tensors if isinstance(t, Tensor)])


def join_slices(models: Sequence[ModelStates], slices: Sequence[ZeroCheckpoint]) -> ZeroCheckpoint:
    """One checkpoint from those of the tensor ranks, each of which was merged over its data-parallel ranks."""
    first = slices[0]
    joined = SlicedCheckpoint(**vars(first), slices=slices)
    joined = replace(
        joined,
        ranks_by_stage=[ranks for each in slices for ranks in each.ranks_by_stage],
        masters_and_copies=[pair for each in slices for pair in each.masters_and_copies],
        faults=list(dict.fromkeys(fault for each in slices for fault in each.faults)),
        findings=list(dict.fromkeys(finding for each in slices for finding in each.findings)),
    )
    if joined.faults or first.no_weights:
        return replace(joined, weights={})
    by_rank = [(model, each.weights) for model, each in zip(models, slices, strict=True)]
    weights, cuts = dict(first.weights), {}
    for names, cut, parts in cut_tensors(by_rank):
        cuts[names[0]] = cut
        weights |= dict.fromkeys(names, cut.join(parts))
    return replace(joined, weights=weights, cuts=cuts)


def cut_tensors(by_rank: RankWeights) -> Iterator[tuple[list[str], Cut, Slices]]:
    """For each dense tensor: its tied names, how it is cut, and its slices."""
    model, weights = by_rank[0]
    affine_map = AffineMap(model, len(by_rank))
    for names in _tied_names(weights):
        first = weights[names[0]]
        if not isinstance(first, Tensor):
            continue
        cut = affine_map.cut_of(names)
        if cut is None and not set(names) & set(model.buffers):
            raise affine_map.without_entry(names[0])
        slices = [_slice(names[0], each, tensors) for each, tensors in by_rank]
        yield names, cut or Cut.replicated(names[0], first.shape, len(by_rank)), slices


def _tied_names(weights: Mapping[str, AnyTensor]) -> list[list[str]]:
    """The names in groups, one for each tensor."""
    aliases = find_aliases(weights)
    groups: dict[str, list[str]] = {}
    for name in weights:
        groups.setdefault(aliases.get(name, name), []).append(name)
    return list(groups.values())


def _slice(name: str, model: ModelStates, weights: Mapping[str, AnyTensor]) -> tuple[str, Tensor]:
    tensor = weights.get(name)
    if not isinstance(tensor, Tensor):
        message = f"it has no slice of {name}, which the first tensor rank has"
        raise refusal(Code.MIXED_SHARDS, model.file.path, message, SAME_SAVE)
    return _home(tensor, model.file.path), tensor


def _home(tensor: Tensor, otherwise: str) -> str:
    """The path of the file in which a tensor starts."""
    return tensor.pieces[0].storage.source.path if tensor.pieces else otherwise
