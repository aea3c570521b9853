"""Joins the tensors of Megatron's rank files into those that a run on one GPU would have saved."""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.operations import concatenate, narrow
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted
from ckpt_doctor.loaders.layouts.megatron.args import Args, size_of
from ckpt_doctor.loaders.layouts.megatron.grid import TO_TORCH_DIST, Grid, Place, missing_file
from ckpt_doctor.loaders.layouts.sliced.joining import require_alike, require_equal

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"


class Cut(Enum):
    """How tensor parallelism spreads a tensor over the ranks."""

    ROWS = auto()
    COLUMNS = auto()
    FIRST_OF_MLP = auto()
    """By rows. In a gated MLP each slice has its gate rows, then its up rows."""
    NONE = auto()


_CUTS = {
    Cut.ROWS: r"(?:word_embeddings|output_layer|linear_qkv|eh_proj)\.weight|linear_qkv\.bias",
    Cut.COLUMNS: r"(?:linear_proj|linear_fc2)\.weight[0-9]*",
    Cut.FIRST_OF_MLP: r"linear_fc1\.(?:weight|bias)[0-9]*",
    Cut.NONE: r"\w*norm\.(?:weight|bias)|layer_norm_(?:weight|bias)|router\.\w+|shared_experts\.gate_weight"
    r"|(?:linear_proj|linear_fc2)\.bias[0-9]*|position_embeddings\.weight",
}
_CUT_BY_END = {cut: regex(rf"(?:^|\.)(?:{ends})$") for cut, ends in _CUTS.items()}
_LAYER = regex(r"(?:^|\.)decoder\.layers\.([0-9]{1,9})\.")
_EXPERT = regex(r"\.experts\.(?:local_experts\.([0-9]{1,9})\.|linear_fc[12]\.(?:weight|bias)([0-9]{1,9})$)")


class Part(NamedTuple):
    """The state dict of one virtual stage in one file."""

    place: Place
    virtual_stage: int
    path: str
    tensors: Mapping[str, Tensor]


class _Held(NamedTuple):
    """A tensor as one file has it."""

    place: Place
    path: str
    tensor: Tensor


def join(parts: Sequence[Part], grid: Grid, args: Args, path: str) -> dict[str, Tensor]:
    """The whole tensors, with global numbers for layers and experts. The copy of a tied head is left out."""
    _require_all_ranks({part.place for part in parts}, grid, path)
    held: dict[str, list[_Held]] = {}
    for part, first_layer in _with_first_layers(parts, args, path):
        for name, tensor in part.tensors.items():
            whole_name = _global_name(name, first_layer, part.place.expert * _experts_per_rank(args, grid))
            held.setdefault(whole_name, []).append(_Held(part.place, part.path, tensor))
    if args.get("untie_embeddings_and_output_weights") is False and EMBEDDING in held:
        held[EMBEDDING] += held.pop(HEAD, [])
    return {name: _joined(name, held, grid, args, path) for name in held}


def _require_all_ranks(places: set[Place], grid: Grid, path: str) -> None:
    """Require every slice, and not every folder: not all pairs of a tensor rank and an expert rank write one."""
    tensor_ranks = {(place.stage, place.tensor) for place in places}
    expert_slices = {(place.stage, place.expert, place.tensor % grid.expert_tensor) for place in places}
    for stage in range(grid.stages):
        for tensor in range(grid.tensor):
            if (stage, tensor) not in tensor_ranks:
                raise missing_file(grid, Place(stage, tensor // grid.expert_tensor % grid.expert, tensor), path)
        for expert in range(grid.expert if grid.expert > 1 else 0):
            for number in range(grid.expert_tensor):
                if (stage, expert, number) not in expert_slices:
                    tensor = (expert * grid.expert_tensor + number) % grid.tensor
                    raise missing_file(grid, Place(stage, expert, tensor), path)


def _with_first_layers(parts: Sequence[Part], args: Args, path: str) -> Iterator[tuple[Part, int]]:
    """Each part with the global number of its first layer. Layers go through all stages, then the next virtual one."""
    by_stage: dict[tuple[int, int], list[Part]] = {}
    for part in parts:
        by_stage.setdefault((part.virtual_stage, part.place.stage), []).append(part)
    count = 0
    for _, (first, *others) in sorted(by_stage.items()):
        for other in others:
            if odd := sorted(first.tensors.keys() ^ other.tensors.keys()):
                message = f"only one of it and {first.path} has {odd[0]}, though they hold the same layers"
                raise refusal(Code.MIXED_SHARDS, other.path, message, SAME_SAVE)
        yield from ((part, count) for part in (first, *others))
        count += max((int(match[1]) + 1 for match in map(_LAYER.search, first.tensors) if match), default=0)
    expected = size_of(args, "num_layers")
    if expected is not None and count != expected:
        message = f"its files hold {counted(count, 'layer')}, but its args say {expected:,}"
        raise refusal(Code.MIXED_SHARDS, path, message, "use the files of one and the same save")


def _experts_per_rank(args: Args, grid: Grid) -> int:
    return (size_of(args, "num_experts") or 0) // grid.expert


def _global_name(name: str, first_layer: int, first_expert: int) -> str:
    for pattern, first in ((_LAYER, first_layer), (_EXPERT, first_expert)):
        if first and (match := pattern.search(name)):
            group = match.lastindex or 1
            name = f"{name[: match.start(group)]}{int(match[group]) + first}{name[match.end(group) :]}"
    return name


def _joined(name: str, held: Mapping[str, list[_Held]], grid: Grid, args: Args, path: str) -> Tensor:
    cut = next((cut for cut, pattern in _CUT_BY_END.items() if pattern.search(name)), None)
    is_expert = ".experts." in name
    count = 1 if cut is Cut.NONE else grid.expert_tensor if is_expert else grid.tensor
    if (cut is None and count > 1) or (is_expert and grid.expert > 1 and not _EXPERT.search(name)):
        raise _without_rule(name, path)
    copies: dict[int, list[tuple[str, Tensor]]] = {number: [] for number in range(count)}
    for each in held[name]:
        copies[each.place.tensor % count].append((each.path, each.tensor))
    for alike in copies.values():
        if not alike:
            raise refusal(Code.MIXED_SHARDS, path, f"only some of its ranks have {name}", SAME_SAVE)
        require_equal(name, alike)
    require_alike(name, [alike[0] for alike in copies.values()], in_shape=True)
    slices = [alike[0][1] for alike in copies.values()]
    if count == 1:
        return slices[0]
    if len(slices[0].shape) != (1 if "bias" in name.rpartition(".")[2] else 2):
        raise _without_rule(name, path)
    if cut is Cut.FIRST_OF_MLP and _is_gated(name, held, args, path):
        half = slices[0].shape[0] // 2
        slices = [narrow(each, 0, start, half) for start in (0, half) for each in slices]
    return concatenate(slices, 1 if cut is Cut.COLUMNS else 0)


def _is_gated(name: str, held: Mapping[str, list[_Held]], args: Args, path: str) -> bool:
    """Whether `linear_fc1` gives twice what `linear_fc2` takes. Forks have many names for the argument."""
    second = held.get(re.sub(r"linear_fc1\.(?:weight|bias)", "linear_fc2.weight", name))
    is_interleaved = "experts." in name and any(value for key, value in args.items() if "glu_interleave" in key)
    if not second or len(second[0].tensor.shape) != 2 or is_interleaved:
        raise _without_rule(name, path)
    return held[name][0].tensor.shape[0] == 2 * second[0].tensor.shape[1]


def _without_rule(name: str, path: str) -> CheckpointError:
    message = f"its files do not record how {name} is spread over the ranks, and there is no rule for it"
    return refusal(Code.UNSUPPORTED_LAYOUT, path, message, TO_TORCH_DIST)
