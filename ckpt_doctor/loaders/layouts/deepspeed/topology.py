"""How the run that saved a tag was laid out, and whether that is a layout that we merge."""

from collections import Counter

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, refusal
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.loaders.layouts.deepspeed.ranks import read_each, read_optimizers
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag
from ckpt_doctor.loaders.layouts.deepspeed.ties import TIED_LAYERS

_UNIVERSAL = "DeepSpeed's ds_to_universal.py joins the slices"


class Topology:
    def __init__(self, tag: Tag) -> None:
        for first, second in tag.rivals[:1]:
            message = f"it and {first.source.name} stand for the same rank, so two runs saved into this folder"
            raise refusal(Code.MIXED_SHARDS, second.path, message, "move the files of the other run away")
        self.tag = tag
        if not tag.models:
            name = tag.model_name(0, 0 if self._optimizer_stage() == 3 else None)
            raise CheckpointError(tag.missing([name], "the names and shapes of all weights"))
        self.models = [ModelStates.of(ranks[min(ranks)]) for _, ranks in sorted(tag.models.items())]
        """The first model file of each model-parallel rank."""
        self.model = self.models[0]
        self.is_pipeline = self.model.entries["module"] is None
        self.stage = self._stage()
        self.world_size = self.model.world_size("dp_world_size")
        self._mp_ranks = max(self.model.world_size("mp_world_size") or 1, 1 + max([*tag.models, *tag.optimizers]))
        self.is_tensor_parallel = self._has_slices()

    def _stage(self) -> int:
        if self.tag.has_model_file_per_rank:
            return 3
        stage = as_count(self.model.setting("zero_optimization", "stage"))
        if stage is not None and stage < 3:
            return stage
        return min(self._optimizer_stage() or int(bool(self.model.groups)), 2)

    def _optimizer_stage(self) -> int | None:
        intact = [file for ranks in self.tag.optimizers.values() for file in ranks.values() if not file.errors]
        records = read_each(dict(enumerate(intact[:1])), OptimizerStates.of, [])
        return records[0].stage if records else None

    def _has_slices(self) -> bool:
        degree = as_count(self.model.setting("tp_degree", under="checkpoint_parallel_dimensions")) or 1
        # Pipeline stages share no parameter but the tied ones; slices share all their names.
        untied = Counter(n for m in self.models for g in m.groups or () for n in g if not n.startswith(TIED_LAYERS))
        are_stages = self.is_pipeline and max(untied.values(), default=1) == 1
        return degree > 1 or self.tag.has_layer_slices or (self._mp_ranks > 1 and not are_stages)

    @property
    def kind(self) -> str:
        return "deepspeed-tensor-parallel" if self.is_tensor_parallel else f"deepspeed-zero{self.stage}"

    @property
    def title(self) -> str:
        if self.is_tensor_parallel:
            return "DeepSpeed, tensor-parallel"
        traits = [f"DeepSpeed ZeRO-{self.stage}", counted(self.world_size or 1, "rank")]
        traits += [counted(len(self.models), "pipeline stage")] * self.is_pipeline + ["MoE"] * bool(self.tag.experts)
        return ", ".join(traits)

    def check_slices(self) -> list[Finding]:
        """The files that a tensor-parallel tag lacks, which a scan reports though the slices are not joined."""
        tag, findings = self.tag, []
        if not self.is_tensor_parallel:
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
        if self.is_tensor_parallel:
            message = "it is tensor-parallel: each mp_rank holds slices of the weights under their full names"
            raise refusal(Code.UNSUPPORTED_LAYOUT, tag.path, message, _UNIVERSAL)
        if self.model.entries.get("ds_autoep_layers") is not None:
            raise refusal(Code.UNSUPPORTED_LAYOUT, tag.path, "its experts are fused and placed by AutoEP", _UNIVERSAL)
        if is_on_nvme:
            message = "its master weights were offloaded to NVMe, and lie in offloaded_tensors without names"
            help = "load it with DeepSpeed, then call engine.save_16bit_model"
            raise refusal(Code.UNSUPPORTED_LAYOUT, tag.path, message, help)
        if absent := self._absent_model_files():
            raise CheckpointError(tag.missing(absent, "the names and shapes of a pipeline stage"))
        self._require_one_step()

    def _require_one_step(self) -> None:
        step = self.model.count("global_steps")
        for other in self.models:
            if other.count("global_steps") != step:
                message = f"it is from step {other.count('global_steps')}, and stage 0 from {step}"
                raise refusal(Code.MIXED_SHARDS, other.file.path, message, "replace it with the file of the same save")
