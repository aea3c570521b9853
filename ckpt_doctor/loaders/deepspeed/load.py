"""One tag folder as a checkpoint: decides the layout and which weights to take, then joins them."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ckpt_doctor.core.findings import CheckpointError, Finding, error, refusal, warning
from ckpt_doctor.core.peeking import as_count
from ckpt_doctor.core.tensors import AnyTensor, SpecialTensor, Tensor
from ckpt_doctor.core.text import command, counted, listed
from ckpt_doctor.loaders.checkpoint import Checkpoint, Request
from ckpt_doctor.loaders.deepspeed.copies import missing_experts, missing_layers, read_copies
from ckpt_doctor.loaders.deepspeed.masters import merge_masters
from ckpt_doctor.loaders.deepspeed.naming import TIED_LAYERS, stored_names, tied_layer_names
from ckpt_doctor.loaders.deepspeed.ranks import check_model_files, merge_frozen, read_each, read_optimizers
from ckpt_doctor.loaders.deepspeed.records import ModelStates, OptimizerStates
from ckpt_doctor.loaders.deepspeed.tag import Tag
from ckpt_doctor.loaders.discovery import Candidate
from ckpt_doctor.loaders.formats import Files

_UNIVERSAL = "DeepSpeed's ds_to_universal.py joins the slices"


@dataclass(eq=False, repr=False)
class ZeroCheckpoint(Checkpoint):
    """Also keeps the evidence by which the analyzer tells whether the ranks belong together."""

    stage: int = 0
    ranks: list[OptimizerStates] = field(default_factory=list)
    optimizer_steps: int | None = None
    masters_and_copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def offering_copy(self, finding: Finding) -> Finding:
        """Before stage 3, the model file has every weight in 16 bits."""
        if self.stage == 3:
            return finding
        cure = command("convert", self.path, "--to", "safetensors", "--weights", "module")
        return replace(finding, help=f"{finding.help.partition(': ')[0]}; or take the 16-bit copy: {cure}")


def load_deepspeed(candidate: Candidate, files: Files, request: Request) -> ZeroCheckpoint:
    checkpoint = ZeroCheckpoint(candidate.path, "deepspeed", "DeepSpeed", files.load_all(candidate.sources.values()))
    checkpoint.homes = [folder.parent for folder in candidate.folders if folder.parent]
    try:
        _Assembly(checkpoint, candidate, request).run()
    except CheckpointError as failure:
        checkpoint.give_up(failure.finding)
    return checkpoint


class _Assembly:
    def __init__(self, checkpoint: ZeroCheckpoint, candidate: Candidate, request: Request) -> None:
        self.checkpoint, self.request = checkpoint, request
        self.tag = Tag(candidate.path, checkpoint.files)
        self.is_on_nvme = any("offloaded_tensors" in folder.folders for folder in candidate.folders)

    def run(self) -> None:
        checkpoint = self.checkpoint
        self._require_one_run()
        self.models = self._read_models()
        self.model = self.models[0]
        self.is_pipeline = self.model.entries["module"] is None
        self._describe()
        self._require_supported_layout()
        absent = missing_layers(self.tag, self.models) if self.is_pipeline else missing_experts(self.tag, self.model)
        checkpoint.faults += [absent] if absent else []
        self.copies = read_copies(self.tag, self.models, checkpoint.left_out)
        dtypes = Counter(
            t.dtype for name, t in self.copies.items() if t.dtype.is_float and name not in self.model.buffers
        )
        checkpoint.training_dtype = next((dtype for dtype, _ in dtypes.most_common(1)), None)
        ranks = self._read_ranks()
        if checkpoint.faults or checkpoint.undecided:
            return
        if ranks is None:
            self._take_copies()
        else:
            self._take_masters(ranks)
        if checkpoint.stage >= 2 and self.model.excludes_frozen:
            message = "it was saved with exclude_frozen_parameters, so any frozen weights were left out"
            help = "load the base model first, then these weights on top"
            checkpoint.findings.append(warning("partial-weights", checkpoint.path, message, help))

    def _require_one_run(self) -> None:
        for first, second in self.tag.rivals[:1]:
            message = f"it and {first.source.name} stand for the same rank, so two runs saved into this folder"
            raise refusal("mixed-shards", second.path, message, "move the files of the other run away")

    def _read_models(self) -> list[ModelStates]:
        """The first model file of each model-parallel rank."""
        tag = self.tag
        if not tag.models:
            records = read_each(dict(list(tag.optimizers.get(0, {}).items())[:1]), OptimizerStates.of, [])
            name = tag.model_name(0, 0 if any(record.stage == 3 for record in records.values()) else None)
            raise CheckpointError(tag.missing([name], "the names and shapes of all weights"))
        return [ModelStates.of(ranks[min(ranks)]) for _, ranks in sorted(tag.models.items())]

    def _describe(self) -> None:
        checkpoint, model, tag = self.checkpoint, self.model, self.tag
        checkpoint.step = model.count("global_steps")
        if checkpoint.step is not None:
            checkpoint.optimizer_steps = checkpoint.step - (model.count("skipped_steps") or 0)
        stage = as_count(model.setting("zero_optimization", "stage"))
        if tag.has_model_file_per_rank:
            stage = 3
        elif stage not in (0, 1, 2):
            intact = [file for ranks in tag.optimizers.values() for file in ranks.values() if not file.errors]
            records = read_each(dict(enumerate(intact[:1])), OptimizerStates.of, [])
            stage = min(records[0].stage, 2) if records else int(bool(model.groups))
        checkpoint.stage = stage or 0
        self.world_size = model.world_size("dp_world_size")
        checkpoint.kind = f"deepspeed-zero{checkpoint.stage}"
        traits = [f"DeepSpeed ZeRO-{checkpoint.stage}", counted(self.world_size or 1, "rank")]
        traits += [counted(len(self.models), "pipeline stage")] * self.is_pipeline + ["MoE"] * bool(tag.experts)
        checkpoint.title = ", ".join(traits)

    def _require_supported_layout(self) -> None:
        model, tag = self.model, self.tag
        slices = max(model.world_size("mp_world_size") or 1, 1 + max([*tag.models, *tag.optimizers]))
        untied = Counter(n for m in self.models for g in m.groups or () for n in g if not n.startswith(TIED_LAYERS))
        degree = as_count(model.setting("tp_degree", under="checkpoint_parallel_dimensions")) or 1
        has_repeats = max(untied.values(), default=1) > 1
        if degree > 1 or tag.has_layer_slices or (slices > 1 and (has_repeats or not self.is_pipeline)):
            self.checkpoint.kind, self.checkpoint.title = "deepspeed-tensor-parallel", "DeepSpeed, tensor-parallel"
            self.checkpoint.findings += self._missing_slices(slices)
            message = "it is tensor-parallel: each mp_rank holds slices of the weights under their full names"
            raise refusal("unsupported-layout", tag.path, message, _UNIVERSAL)
        if model.entries.get("ds_autoep_layers") is not None:
            raise refusal("unsupported-layout", tag.path, "its experts are fused and placed by AutoEP", _UNIVERSAL)
        if self.is_on_nvme:
            message = "its master weights were offloaded to NVMe, and lie in offloaded_tensors without names"
            help = "load it with DeepSpeed, then call engine.save_16bit_model"
            raise refusal("unsupported-layout", tag.path, message, help)
        if absent := [tag.model_name(mp, None) for mp in range(slices) if mp not in tag.models]:
            raise CheckpointError(tag.missing(absent, "the names and shapes of a pipeline stage"))
        for other in self.models:
            if other.count("global_steps") != self.checkpoint.step:
                message = f"it is from step {other.count('global_steps')}, and stage 0 from {self.checkpoint.step}"
                raise refusal("mixed-shards", other.file.path, message, "replace it with the file of the same save")

    def _missing_slices(self, slices: int) -> list[Finding]:
        rank = 0 if self.tag.has_model_file_per_rank else None
        absent = [self.tag.model_name(mp, rank) for mp in range(slices) if mp not in self.tag.models]
        findings = [self.tag.missing(absent, "a slice of the weights")] if absent else []
        for mp in self.tag.models if self.tag.optimizers else ():
            read_optimizers(self.tag, mp, self.world_size, findings)
        return findings

    def _read_ranks(self) -> list[list[OptimizerStates]] | None:
        """The optimizer records of each pipeline stage, or None if the 16-bit copy is to be taken."""
        checkpoint, wanted = self.checkpoint, self.request.weights
        problems: list[Finding] = []
        ranks = []
        if self.tag.optimizers or checkpoint.stage:
            ranks = [read_optimizers(self.tag, mp, self.world_size, problems) for mp in sorted(self.tag.models)]
        problems = [checkpoint.offering_copy(problem) for problem in problems]
        if wanted == "master" or (wanted == "auto" and self.tag.optimizers):
            checkpoint.faults += problems
            if not ranks:
                message = "without ZeRO, the master weights are saved with no names"
                checkpoint.undecided = checkpoint.offering_copy(
                    error("no-weights", checkpoint.path, message, "resume it")
                )
            return ranks
        checkpoint.findings += problems
        if checkpoint.stage == 3:
            message = "ZeRO-3 keeps no 16-bit copy in its shards"
            help = "leave out --weights module and add --dtype bf16 or fp16, which gives the same values"
            checkpoint.undecided = error("no-weights", checkpoint.path, message, help)
            if wanted == "auto":
                checkpoint.undecided = problems[0]
        elif wanted == "auto" and checkpoint.stage:
            checkpoint.remarks.append("no optimizer file is there, so this is the 16-bit copy, not the fp32 masters")
        return None

    def _take_copies(self) -> None:
        self.checkpoint.weights = self.copies
        if self.model.groups and not (self.is_pipeline or self.tag.experts):
            trained = [name for group in self.model.groups for name in group]
            self.checkpoint.trainable = set(stored_names(self.model, self.copies, trained, self.checkpoint.stage))

    def _take_masters(self, ranks: list[list[OptimizerStates]]) -> None:
        checkpoint, copies = self.checkpoint, self.copies
        checkpoint.ranks = [rank for stage in ranks for rank in stage]
        if any((rank.stage == 3) != (checkpoint.stage == 3) for rank in checkpoint.ranks):
            message = "the model files and the optimizer files are of different ZeRO stages"
            raise refusal("mixed-shards", self.model.file.path, message, "move the files of the other run away")
        by_stage = [merge_masters(model, stage, copies) for model, stage in zip(self.models, ranks, strict=True)]
        masters = {name: tensor for stage in reversed(by_stage) for name, tensor in stage.items()}
        stored = masters | self._frozen()
        names = stored_names(self.model, copies, list(stored), checkpoint.stage)
        if self.is_pipeline:
            names |= tied_layer_names(copies, masters, {name for model in self.models for name in model.buffers})
        weights: dict[str, AnyTensor] = {
            name: stored[names[name]] if name in names else copies[name] for name in copies
        }
        unnamed = stored.keys() - names.values()
        weights |= {name: tensor for name, tensor in stored.items() if name in unnamed}
        if tied := [name for name in weights if self.is_pipeline and name.startswith(TIED_LAYERS)]:
            checkpoint.remarks.append(f"no layer file holds {listed(tied)}, so that name is kept")
        checkpoint.weights = weights
        checkpoint.trainable = {name for name in weights if names.get(name, name) in masters}
        if checkpoint.stage == 3:
            self._account_for_placeholders(names)
        else:
            self._pair_with_copies(by_stage, names)

    def _frozen(self) -> dict[str, Tensor]:
        if self.checkpoint.stage < 3:
            fragments = self.model.fragments.items()
            return {n: t for n, t in fragments if isinstance(n, str) and isinstance(t, Tensor) and n not in self.copies}
        problems = check_model_files(self.tag, self.model, len(self.checkpoint.ranks))
        # Buffers can differ between ranks, and rank 0's are the ones that count.
        lacks_buffers = self.model.buffers and 0 not in self.tag.models[0]
        is_in_doubt = any(problem.code == "mixed-shards" for problem in problems)
        if problems and (self.model.frozen or lacks_buffers or is_in_doubt):
            self.checkpoint.findings += problems[1:]
            raise CheckpointError(problems[0])
        self.checkpoint.findings += problems
        return merge_frozen(self.tag, self.model)

    def _account_for_placeholders(self, names: dict[str, str]) -> None:
        checkpoint = self.checkpoint
        buffers = stored_names(self.model, self.copies, self.model.buffers, 3)
        hollow = [n for n, t in self.copies.items() if t.shape == (0,) and n not in names and n not in buffers]
        for name in hollow:
            if self.model.excludes_frozen:
                del checkpoint.weights[name]
                checkpoint.left_out.append(name)
            else:
                checkpoint.weights[name] = SpecialTensor(self.copies[name].dtype, (0,), "unsaved")
        if hollow and not self.model.excludes_frozen:
            message = f"{listed(hollow)} belonged to no optimizer group and was not frozen, so ZeRO-3 saved it nowhere"
            help = "take it from the base model; convert the rest with --exclude"
            checkpoint.findings.append(error("hollow-weights", self.model.file.path, message, help))

    def _pair_with_copies(self, by_stage: list[dict[str, Tensor]], names: dict[str, str]) -> None:
        spelled = {name: alias for alias, name in reversed(names.items())}
        for name, master in (item for stage in by_stage for item in stage.items() if item[0] in spelled):
            copy = self.copies[spelled[name]]
            if copy.shape != master.shape:
                message = f"{name} has shape {list(copy.shape)}, but param_shapes says {list(master.shape)}"
                raise refusal("mixed-shards", self.model.file.path, message, "use files from one and the same save")
            if isinstance(copy, Tensor):
                self.checkpoint.masters_and_copies.append((master, copy))
