"""Which rank wrote each of Megatron's rank files, and whether those files are one whole save."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import SAME_SAVE, Help
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.megatron.args import Args, size_of

TO_TORCH_DIST = Help(
    "have Megatron save it again with --ckpt-convert-format torch_dist and --ckpt-convert-save, and convert that"
)
_SAME_ON_ALL_RANKS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("expert_tensor_parallel_size", "num_layers", "hidden_size", "num_attention_heads", "num_experts"),
    *("seed", "lr", "global_batch_size", "consumed_train_samples"),
)
_OTHER_CUTS = ("moe_extended_tp", "encoder_pipeline_model_parallel_size", "use_torch_fsdp2", "use_megatron_fsdp")
_WEIGHT_SHARDS = ("gtp_weight_remat_size", "expert_gtp_weight_remat_size")


class Place(NamedTuple):
    """A file's ranks: its pipeline stage, its expert rank and its tensor rank."""

    stage: int
    expert: int
    tensor: int


class RankFile(NamedTuple):
    folder: str
    file: File
    args: Args
    iteration: Value


@dataclass(frozen=True)
class Grid:
    """The parallel sizes of a run."""

    tensor: int
    stages: int
    expert: int
    expert_tensor: int
    """Into how many slices each expert is cut."""

    @classmethod
    def of(cls, args: Args, path: str) -> "Grid":
        tensor = size_of(args, "tensor_model_parallel_size") or 1
        grid = cls(
            tensor,
            size_of(args, "pipeline_model_parallel_size") or 1,
            size_of(args, "expert_model_parallel_size") or 1,
            size_of(args, "expert_tensor_parallel_size") or tensor,
        )
        if grid.expert_tensor > tensor and args.get("num_experts"):
            message = (
                f"each expert had {grid.expert_tensor} slices, but Megatron names a file by its tensor rank, "
                f"of which there were {tensor}. So ranks overwrote each other's files, and the other slices are lost"
            )
            raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, "have the run save with --ckpt-format torch_dist")
        unknown = [name for name in _OTHER_CUTS if args.get(name)]
        unknown += [name for name in _WEIGHT_SHARDS if (size_of(args, name) or 1) > 1]
        if tensor % grid.expert_tensor and args.get("num_experts"):
            unknown.append("an expert_tensor_parallel_size that does not divide the tensor-parallel size")
        if unknown:
            message = f"it was saved with {unknown[0]}, and there is no rule for how its files then fit together"
            raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, TO_TORCH_DIST)
        return grid

    def folder(self, place: Place) -> str:
        """The name that Megatron gives a rank's folder. A number is there only if that size is above 1."""
        stage = f"_{place.stage:03d}" if self.stages > 1 else ""
        expert = f"_{place.expert:03d}" if self.expert > 1 else ""
        return f"mp_rank_{place.tensor:02d}{stage}{expert}"

    def place(self, folder: str) -> Place | None:
        """None if no rank of this run has such a folder."""
        tensor, *rest = map(int, folder.removeprefix("mp_rank_").split("_"))
        stage = rest[0] if rest and self.stages > 1 else 0
        expert = rest[-1] if rest and self.expert > 1 else 0
        place = Place(stage, expert, tensor)
        is_inside = stage < self.stages and expert < self.expert and tensor < self.tensor
        return place if is_inside and self.folder(place) == folder else None


def require_one_save(ranks: Sequence[RankFile]) -> None:
    """Raise if a file records another iteration or other settings than most do."""
    records = {"iteration": [rank.iteration for rank in ranks]}
    records |= {name: [rank.args.get(name) for rank in ranks] for name in _SAME_ON_ALL_RANKS}
    for name, values in records.items():
        texts = [str(value)[:40] if isinstance(value, (int, float, str)) else "not set" for value in values]
        [(usual, _)] = Counter(texts).most_common(1)
        for rank, text in zip(ranks, texts, strict=True):
            if text != usual:
                message = f"its {name} is {text}, but that of {ranks[texts.index(usual)].folder} is {usual}"
                raise refusal(Code.MIXED_SHARDS, rank.file.path, message, SAME_SAVE)


def placed(ranks: Sequence[RankFile], grid: Grid) -> dict[Place, RankFile]:
    """Each file by its place, in order. Raises if one has none, or was saved by another rank than its folder's."""
    by_place: dict[Place, RankFile] = {}
    for rank in ranks:
        place = grid.place(rank.folder)
        if place is None or place in by_place:
            message = f"a run with TP {grid.tensor}, PP {grid.stages} and EP {grid.expert} writes no such file"
            raise refusal(Code.MIXED_SHARDS, rank.file.path, message, "if it is left from another save, move it away")
        by_place[place] = rank
    # A converter writes all files from one process, so that they record one and the same rank.
    if len({str(rank.args.get("rank")) for rank in ranks}) > 1:
        for place, rank in by_place.items():
            saved_at = _saved_at(rank.args, grid, place)
            if saved_at != place:
                message = f"it was saved by rank {rank.args['rank']}, whose folder is {grid.folder(saved_at)}"
                raise refusal(Code.MIXED_SHARDS, rank.file.path, message, SAME_SAVE)
    return dict(sorted(by_place.items()))


def _saved_at(args: Args, grid: Grid, named: Place) -> Place:
    """The place of the global rank that a file records. What the args do not settle is taken from `named`."""
    rank, world = args.get("rank"), size_of(args, "world_size")
    if type(rank) is not int or world is None or not 0 <= rank < world or world % (grid.tensor * grid.stages):
        return named
    place = named._replace(tensor=rank % grid.tensor)
    if args.get("use_tp_pp_dp_mapping"):
        return place
    place = place._replace(stage=rank // (world // grid.stages))
    if "expert_tensor_parallel_size" in args:
        place = place._replace(expert=rank // grid.expert_tensor % grid.expert)
    return place


def missing_file(grid: Grid, place: Place, path: str) -> CheckpointError:
    message = f"it is missing: a run with TP {grid.tensor}, PP {grid.stages} and EP {grid.expert} writes it"
    help = "fetch it from the node that wrote it, or use an earlier iteration"
    return refusal(Code.MISSING_FILE, f"{path}/{grid.folder(place)}/model_optim_rng.pt", message, help)
