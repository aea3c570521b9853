"""The model and optimizer files of the new ranks, as a run of that size would have saved them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from ckpt_doctor.converters.resharding.config import KEEP_THE_STAGE, ZERO, cannot_reshard
from ckpt_doctor.converters.resharding.flat import FlatBuffer, round_robin_order
from ckpt_doctor.converters.resharding.groups import MASTER, Group, padding, shapes_of, wrapped_state_dict
from ckpt_doctor.converters.resharding.module import Module, read_module
from ckpt_doctor.converters.resharding.saved_run import PARTITIONED_KEYS, ModelPart, SavedRun
from ckpt_doctor.converters.resharding.sub_groups import SubGroup, form_sub_groups, share_of
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.converters.writers.torch.objects import PickledTree
from ckpt_doctor.core.tensors.dtypes import FLOAT16, FLOAT32
from ckpt_doctor.core.tensors.operations import splice
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.values.numbers import as_number
from ckpt_doctor.core.values.tree import Instance, Ordered, Size, Value
from ckpt_doctor.loaders.layouts.deepspeed.masters import place_in_group
from ckpt_doctor.loaders.layouts.deepspeed.partitions import ceil_div

_STAGE = "deepspeed.runtime.zero.config.ZeroStageEnum"
_STATIC_SCALER = "deepspeed.runtime.fp16.loss_scaler.LossScaler"
_FRAGMENT = "deepspeed.utils.tensor_fragment.fragment_address"
_GAPS = "param_alignment_paddings"
_SCALER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow")
_LAYOUT_KEYS = (*PARTITIONED_KEYS, "zero_stage", "partition_count", "group_paddings", "param_slice_mappings", _GAPS)


@dataclass(frozen=True, repr=False)
class Target:
    """The run that is to resume."""

    stage: int
    replicas: int
    config: Value
    tag: str
    is_peft: bool
    """Whether it is a PEFT model under Trainer."""


def zero_files(run: SavedRun, target: Target) -> Iterator[OutputFile]:
    kind = _Stage3Files if target.stage == 3 else _FlatFiles
    for part in run.parts:
        yield from kind(run, part, target).files()


class _Files:
    """What the files of all stages have in common, for one model-parallel rank."""

    def __init__(self, run: SavedRun, part: ModelPart, target: Target) -> None:
        self.run, self.part, self.target = run, part, target
        self.saved = part.ranks[0]

    @cached_property
    def module(self) -> Module:
        return read_module(self.run, self.part, excludes_frozen=self.target.is_peft)

    def model_entries(self, shapes: list[Ordered]) -> dict[Value, Value]:
        entries = self.part.model.entries | {"dp_world_size": self.target.replicas}
        if self.part.model.groups:
            entries["param_shapes"] = shapes
        if "ds_config" in entries:
            entries["ds_config"] = self.target.config
        return entries

    def model_name(self, rank: int | None) -> str:
        return f"{self.target.tag}/{self.run.topology.tag.model_name(self.part.mp, rank)}"

    def optimizer_file(self, rank: int, entries: dict[Value, Value]) -> OutputFile:
        root = self.saved.file.root | {"optimizer_state_dict": entries}
        if "ds_config" in root:
            root["ds_config"] = self.target.config
        name = f"{self.target.tag}/{self.run.topology.tag.optimizer_name(self.part.mp, rank)}"
        return PickledTree.exactly(root, self.saved.file.path).file(name)

    def shared_entries(self, *, with_scaler: bool) -> dict[Value, Value]:
        """What all ranks' optimizer files have alike."""
        entries = {key: value for key, value in self.saved.entries.items() if key not in _LAYOUT_KEYS}
        if not with_scaler:
            return {key: value for key, value in entries.items() if key not in _SCALER_KEYS}
        if not isinstance(entries.get("loss_scaler"), Instance):
            if self.run.training_dtype == FLOAT16:
                help = "if it came back from a saved state, convert that again with --restore-objects"
                raise cannot_reshard(self.run.path, "it was trained in fp16, and its loss scaler is gone", help)
            scaler = Instance(_STATIC_SCALER, state={"cur_scale": 1.0, "dynamic": False}, skips_init=True)
            entries |= {"loss_scaler": scaler, "dynamic_loss_scale": False, "overflow": False}
        return entries | {"zero_stage": Instance(_STAGE, (self.target.stage,), skips_init=False)}


def _frozen_entries(whole: dict[str, Tensor] | None, fragments: dict[str, Tensor] | None) -> dict[str, Value]:
    """DeepSpeed looks up each frozen parameter in a dict that is there, so unknown ones must be None, not empty."""
    if whole is None or fragments is None:
        return {"frozen_param_shapes": None, "frozen_param_fragments": None}
    shapes = Ordered((name, Size(tensor.shape)) for name, tensor in whole.items())
    return {"frozen_param_shapes": shapes, "frozen_param_fragments": Ordered(fragments)}


def _trainable(masters: Tensor) -> Tensor:
    masters.requires_grad = True
    return masters


class _FlatFiles(_Files):
    """Stages 1 and 2."""

    def files(self) -> Iterator[OutputFile]:
        run, part = self.run, self.part
        if run.stage == 3:
            self.module.require_unsorted(part.groups)
        if not all(group.parameters for group in part.groups):
            raise cannot_reshard(run.path, "a group of its optimizer is empty, as only stage 3 allows", KEEP_THE_STAGE)
        buffers = [self._buffers(group) for group in part.groups]
        entries = self.model_entries([shapes_of(copies[0].parameters, part.model) for copies in buffers])
        if run.stage != self.target.stage:
            frozen = self.module.frozen if self.target.stage == 2 else None
            entries |= {"module": self.module.with_weights(), **_frozen_entries(frozen, frozen)}
        yield PickledTree.exactly(entries, part.model.file.path).file(self.model_name(None))
        for rank in range(self.target.replicas):
            yield self.optimizer_file(rank, self._optimizer_entries(buffers, rank))

    @cached_property
    def _has_bf16_optimizer(self) -> bool:
        run = self.run
        if run.stage == self.target.stage:
            return run.has_bf16_optimizer
        # The two optimizers of stage 1 read each other's files, as long as the parameters lie alike.
        is_laid_out_alike = run.stage < 3 and not run.has_bf16_optimizer and not run.round_robin and run.alignment == 1
        if not (run.config.is_known or is_laid_out_alike):
            raise run.unknown_config("round_robin_gradients and grad_accum_dtype")
        return run.config.picks_bf16_optimizer(self.target.stage)

    def _buffers(self, group: Group) -> list[FlatBuffer]:
        """The group's buffer on each expert-parallel rank."""
        partitions = self.target.replicas // len(group.copies)
        if self._has_bf16_optimizer:
            return [FlatBuffer(copy, partitions, round_robin=False, alignment=1) for copy in group.copies]
        order = round_robin_order(len(group.parameters), partitions)
        if self.run.round_robin is None and order != sorted(order):
            raise self.run.unknown_round_robin()
        return [FlatBuffer(copy, partitions, bool(self.run.round_robin), self.run.alignment) for copy in group.copies]

    def _optimizer_entries(self, buffers: list[list[FlatBuffer]], rank: int) -> dict[Value, Value]:
        states, masters, paddings, mappings = [], [], [], []
        for group, copies in zip(self.part.groups, buffers, strict=True):
            expert_rank, partition = place_in_group(self.part.model, rank, self.target.replicas, copies[0].partitions)
            buffer = copies[expert_rank]
            states.append(group.new_state(partial(buffer.cut, partition=partition, length=buffer.share)))
            # ZeRO saves its masters without the padding, and the moments with it. BF16_Optimizer trims neither.
            if self._has_bf16_optimizer:
                masters.append(_trainable(buffer.cut(MASTER, partition, buffer.share)))
                is_last = partition == buffer.partitions - 1
                paddings.append(buffer.share * buffer.partitions - buffer.length if is_last else 0)
            else:
                masters.append(_trainable(buffer.cut(MASTER, partition, buffer.filled(partition))))
                paddings.append(buffer.share - buffer.filled(partition))
            mappings.append(_slice_mapping(buffer, partition))
        entries = self._shared | {
            "base_optimizer_state": wrapped_state_dict(self.saved.wrapped, states, [(g, 1) for g in self.part.groups]),
            "single_partition_of_fp32_groups": masters,
            "group_paddings": paddings,
            "partition_count": [copies[0].partitions for copies in buffers],
            "param_slice_mappings": mappings,
        }
        had_no_place_for_gaps = self.run.stage == 3 or self.run.has_bf16_optimizer
        if not self._has_bf16_optimizer and (_GAPS in self.saved.entries or had_no_place_for_gaps):
            entries[_GAPS] = [copies[0].gaps for copies in buffers]
        return entries

    @cached_property
    def _shared(self) -> dict[Value, Value]:
        entries = self.shared_entries(with_scaler=not self._has_bf16_optimizer)
        if self.run.stage == 3:
            entries["ds_version"] = self.saved.file.root.get("ds_version")
            # A saved value overrides the config. Without one the default applies, which differs between releases.
            if (clipping := as_number(self.run.config.get("gradient_clipping"))) is not None:
                entries["clip_grad"] = clipping
        return entries


def _slice_mapping(buffer: FlatBuffer, partition: int) -> Ordered:
    return Ordered(
        (name, Instance(_FRAGMENT, state={"numel": count, "start": start}, skips_init=True))
        for name, (start, count) in buffer.fragments(partition).items()
    )


class _Stage3Files(_Files):
    def files(self) -> Iterator[OutputFile]:
        self._require_certain_sub_groups()
        by_group = self._sub_groups(self.target.replicas)
        yield from self._model_files([sub_group for each in by_group for sub_group in each])
        shared = self.shared_entries(with_scaler=True) | {"partition_count": self.target.replicas}
        if self.run.stage < 3:
            shared = {key: value for key, value in shared.items() if key not in ("clip_grad", "ds_version")}
        counts = [(group, len(own)) for group, own in zip(self.part.groups, by_group, strict=True)]
        for rank in range(self.target.replicas):
            states, masters = [], []
            for group, sub_groups in zip(self.part.groups, by_group, strict=True):
                states += [group.new_state(partial(sub_group.cut, rank=rank)) for sub_group in sub_groups]
                masters += [_trainable(sub_group.cut(MASTER, rank)) for sub_group in sub_groups]
            wrapped = wrapped_state_dict(self.saved.wrapped, states, counts)
            yield self.optimizer_file(rank, shared | {"optimizer_state_dict": wrapped, "fp32_flat_groups": masters})

    def _sub_groups(self, ranks: int) -> list[list[SubGroup]]:
        held_in, size = self.module.held_in(), self.run.config.sub_group_size
        return [form_sub_groups(group.parameters, held_in, ranks, size) for group in self.part.groups]

    def _require_certain_sub_groups(self) -> None:
        run = self.run
        if run.stage == 3:
            formed = [[each.name for each in sub.parameters] for own in self._sub_groups(run.replicas) for sub in own]
            if formed == [list(shapes) for shapes in self.part.model.groups or ()]:
                return
            if not run.config.is_known:
                raise run.unknown_config("sub_group_size, which is not the default")
            raise cannot_reshard(run.path, f"its sub-groups are not those that {ZERO}.sub_group_size gives")
        if not self.target.is_peft or run.training_dtype == FLOAT32:
            return
        for group in self.part.groups:
            if len({".lora_" in parameter.name for parameter in group.parameters}) > 1:
                reason = "a group has LoRA factors and other weights, which stage 3 may or may not hold in one dtype"
                raise cannot_reshard(run.path, reason, KEEP_THE_STAGE)

    def _model_files(self, sub_groups: list[SubGroup]) -> Iterator[OutputFile]:
        """All ranks but the first have one pickle, and differ only in their shares of the frozen parameters."""
        model, ranks, frozen = self.part.model, self.target.replicas, self.module.frozen
        entries = self.model_entries([shapes_of(sub_group.parameters, model) for sub_group in sub_groups])
        entries["module"] = self.module.with_placeholders()
        whole = frozen or {}
        stand_ins = {name: _stand_in(tensor, ranks) for name, tensor in whole.items()}
        if "frozen_param_shapes" in entries or whole:
            entries |= _frozen_entries(frozen, stand_ins)
        if model.shared:  # Stages 1 and 2 tie all empty parameters to each other.
            entries["shared_params"] = {alias: name for alias, name in model.shared.items() if alias not in whole}
        first = PickledTree.exactly(entries, model.file.path)
        later = PickledTree.exactly(entries | {"shared_params": {}}, model.file.path) if model.shared else first
        for rank in range(ranks):
            shares = {stand_ins[name]: share_of(tensor, rank, ranks) for name, tensor in whole.items()}
            yield (later if rank else first).file(self.model_name(rank), shares)


def _stand_in(frozen: Tensor, ranks: int) -> Tensor:
    """A tensor like any rank's share, in a storage of its own."""
    share = ceil_div(frozen.numel, ranks)
    return splice(frozen, (share,), lambda: [padding(frozen, share)])
