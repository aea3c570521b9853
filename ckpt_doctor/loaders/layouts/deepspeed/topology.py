"""How the run that saved a tag was laid out, and whether that is a layout that we merge."""

from collections import Counter
from copy import copy

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, refusal
from ckpt_doctor.core.help import SAME_SAVE, Help
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.deepspeed.ranks import read_optimizers
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag
from ckpt_doctor.loaders.layouts.deepspeed.ties import TIED_LAYERS

GATHER_IN_DEEPSPEED = Help(
    "load it with the DeepSpeed release and the autotp_size that saved it, call "
    "engine._consolidated_16bit_state_dict() on every rank, and torch.save rank 0's result"
)
"""Before stage 3, `engine.save_16bit_model` would write rank 0's slices."""


class Topology:
    """The stage, the ranks and the kinds of parallelism, from the files' names and the first model files."""

    def __init__(self, tag: Tag) -> None:
        _require_one_run(tag)
        if not tag.models:
            name = tag.model_name(0, 0 if _stage_of_optimizers(tag) == 3 else None)
            raise CheckpointError(tag.missing([name], "the names and shapes of all weights"))
        self.model = _first_model(tag.models[min(tag.models)])
        self.is_pipeline = self.model.entries["module"] is None
        if not self.is_pipeline and (size := _sequence_parallel_size(tag, self.model)) > 1:
            tag = Tag(tag.path, tag.files, size)
            _require_one_run(tag)
        self.tag = tag
        self.models = [_first_model(ranks) for _, ranks in sorted(tag.models.items())]
        """The first model file of each model-parallel rank."""
        self.model = self.models[0]
        self.stage = self._stage()
        self.is_zenflow = self.stage > 0 and self.model.setting("zero_optimization", "zenflow") is not None
        self.mics_shard_size = self.model.mics_shard_size if self.stage == 3 else None
        self.world_size = self.mics_shard_size or self.model.world_size("dp_world_size")
        """The number of ranks that share the weights. Under MiCS, further ranks are replicas and save nothing."""
        self._mp_ranks = max(self.tensor_ranks, 1 + max([*tag.models, *tag.optimizers]))
        self.is_tensor_parallel = self._has_slices()

    def _stage(self) -> int:
        if self.tag.has_model_file_per_rank:
            return 3
        stage = as_count(self.model.setting("zero_optimization", "stage"))
        if stage is not None and stage < 3:
            return stage
        if recorded := _stage_of_optimizers(self.tag):
            return min(recorded, 2)
        return 1 if self.model.groups else 0

    def _has_slices(self) -> bool:
        if self.model.tensor_parallel_size > 1 or self.tag.has_layer_slices:
            return True
        if not self.is_pipeline:
            return self._mp_ranks > 1
        # Pipeline stages share no parameter but the tied ones; slices share all their names.
        names = Counter(name for model in self.models for name in model.trained_names)
        is_shared = any(count > 1 for name, count in names.items() if not name.startswith(TIED_LAYERS))
        return self._mp_ranks > 1 and is_shared

    @property
    def kind(self) -> str:
        return "deepspeed-tensor-parallel" if self.is_tensor_parallel else f"deepspeed-zero{self.stage}"

    @property
    def title(self) -> str:
        if self.is_tensor_parallel:
            return self._title_of_slices()
        traits = [f"DeepSpeed ZeRO-{self.stage}", counted(self.world_size or 1, "rank")]
        if self.is_pipeline:
            traits.append(counted(len(self.models), "pipeline stage"))
        if self.tag.experts:
            traits.append("MoE")
        if self.tag.sequence_parallel_size > 1:
            traits.append("Ulysses")
        if self.mics_shard_size:
            traits.append("MiCS")
        if self.is_zenflow:
            traits.append("ZenFlow")
        return ", ".join(traits)

    def _title_of_slices(self) -> str:
        if not self.is_autotp:
            return "DeepSpeed, tensor-parallel"
        ranks = counted((self.world_size or 1) * self.tensor_ranks, "rank")
        return f"DeepSpeed ZeRO-{self.stage}, {ranks}, tensor-parallel over {self.tensor_ranks}"

    @property
    def is_autotp(self) -> bool:
        """Whether it is tensor-parallel, and records how its slices fit together."""
        has_other_cuts = self.is_pipeline or self.tag.experts or self.tag.layers
        return self.is_tensor_parallel and self.model.has_affine_map and not has_other_cuts

    @property
    def tensor_ranks(self) -> int:
        """The number of model-parallel ranks that the model file records. Without a pipeline, each is a slice."""
        return max(self.model.world_size("mp_world_size") or 1, self.model.tensor_parallel_size)

    @property
    def mp_rank(self) -> int:
        """The model-parallel rank of `model`."""
        return min(self.tag.models)

    def slices(self) -> list["Topology"]:
        """Each tensor rank's files, as if they were a run of their own."""
        slices = []
        for mp, model in zip(sorted(self.tag.models), self.models, strict=True):
            part = copy(self)
            part.tag, part.model, part.models = self.tag.of_mp_rank(mp), model, [model]
            slices.append(part)
        return slices

    def check_slices(self) -> list[Finding]:
        """The files that a tensor-parallel tag lacks, which a scan reports though the slices cannot be joined."""
        tag, findings = self.tag, []
        if not self.is_tensor_parallel or self.is_autotp:
            return []
        if absent := self._absent_model_files():
            findings.append(tag.missing(absent, "a slice of the weights"))
        if tag.optimizers:
            for mp in tag.models:
                read_optimizers(tag, mp, self.world_size, findings)
        return findings

    def _absent_model_files(self) -> list[str]:
        rank = 0 if self.tag.has_model_file_per_rank else None
        return [self.tag.model_name(mp, rank) for mp in range(self._mp_ranks) if mp not in self.tag.models]

    def require_mergeable(self, *, is_on_nvme: bool) -> None:
        """Raise unless the files that are here can be joined into one model."""
        tag = self.tag
        if self.is_tensor_parallel and not self.is_autotp:
            message = "it is tensor-parallel, and has no map of how the slices in each mp_rank fit together"
            raise refusal(Code.UNSUPPORTED_LAYOUT, tag.path, message, self._way_to_join())
        if self.model.has_autoep:
            help = "DeepSpeed's ds_to_universal.py joins the experts, under AutoEP's names"
            raise refusal(Code.UNSUPPORTED_LAYOUT, tag.path, "its experts are fused and placed by AutoEP", help)
        if is_on_nvme:
            message = "its master weights were offloaded to NVMe, and lie in offloaded_tensors without names"
            help = (
                "load it with DeepSpeed on as many GPUs, with stage3_gather_16bit_weights_on_model_save in the "
                "config, and call engine.save_16bit_model on every rank"
            )
            raise refusal(Code.UNSUPPORTED_LAYOUT, tag.path, message, help)
        self.require_model_files()

    def _way_to_join(self) -> Help:
        """ds_to_universal.py needs ZeRO's files, and a list of the cuts."""
        if self.model.lists_cuts and self.tag.optimizers:
            return Help("join the slices with DeepSpeed's ds_to_universal.py, and convert its output")
        if self.model.setting("tensor_parallel") is not None:
            return GATHER_IN_DEEPSPEED
        return Help("only the code that split the model knows: load it with that, gather the weights, and save them")

    def require_model_files(self) -> None:
        """Raise unless each model-parallel rank has a model file, all of one step, and no other rank has any file."""
        tag = self.tag
        if self.is_autotp:
            for mp, ranks in (*tag.models.items(), *tag.optimizers.items()):
                if mp >= self.tensor_ranks:
                    message = f"it is named as tensor rank {mp}, and this checkpoint has only {self.tensor_ranks}"
                    raise refusal(Code.MIXED_SHARDS, ranks[min(ranks)].path, message, "move it away")
        if absent := self._absent_model_files():
            holding = "a slice of the weights" if self.is_autotp else "the names and shapes of a pipeline stage"
            raise CheckpointError(tag.missing(absent, holding))
        self.require_one_step()

    def require_one_step(self) -> None:
        """Raise unless the model files of all model-parallel ranks are from one step."""
        step, first = self.model.count("global_steps"), self.model.file.source.name
        for other in self.models:
            if other.count("global_steps") != step:
                message = f"it is from step {other.count('global_steps')}, and {first} from {step}"
                raise refusal(Code.MIXED_SHARDS, other.file.path, message, SAME_SAVE)


def _require_one_run(tag: Tag) -> None:
    if tag.rivals:
        first, second = tag.rivals[0]
        message = f"it and {first.source.name} stand for the same rank, so two runs saved into this folder"
        raise refusal(Code.MIXED_SHARDS, second.path, message, "move the files of the other run away")


def _first_model(ranks: dict[int, File]) -> ModelStates:
    return ModelStates.of(ranks[min(ranks)])


def _stage_of_optimizers(tag: Tag) -> int | None:
    """The stage that the first intact optimizer file records, if there is one."""
    intact = [file for ranks in tag.optimizers.values() for file in ranks.values() if not file.errors]
    try:
        return OptimizerStates.of(intact[0]).stage if intact else None
    except CheckpointError:
        return None


def _sequence_parallel_size(tag: Tag, model: ModelStates) -> int:
    """The size of Ulysses' groups if the `mp_rank` in the names is the rank in such a group, else 1.

    DeepSpeed 0.17 and 0.18 name the files that way while they record no model parallelism. A rank's `mp_rank` is then
    the remainder of its own number, whereas every slice of a tensor-parallel model has a rank 0.
    """
    places = [(mp, rank) for mp, ranks in tag.optimizers.items() for rank in ranks]
    if tag.has_model_file_per_rank:
        places += [(mp, rank) for mp, ranks in tag.models.items() for rank in ranks]
    is_one_model = model.count("mp_world_size") == 1 and model.tensor_parallel_size == 1
    if not is_one_model or any(rank < mp for mp, rank in places):
        return 1
    least = 1 + max((mp for mp, _ in places), default=0)
    if least == 1:
        return 1
    world_size = model.world_size("dp_world_size") or least
    for size in range(least, world_size + 1):  # The files with the highest `mp_rank` may be lost.
        if world_size % size == 0 and all(rank % size == mp for mp, rank in places):
            return size
    return least
