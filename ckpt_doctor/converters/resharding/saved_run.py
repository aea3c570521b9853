"""The save that is to be resharded: found, checked, and with its groups in the optimizer's order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.converters.resharding.config import ZERO, Config, cannot_reshard
from ckpt_doctor.converters.resharding.flat import FlatBuffer, without_round_robin
from ckpt_doctor.converters.resharding.groups import Group, read_groups
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.dtypes import FLOAT32, DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.values.tree import key_text, walk
from ckpt_doctor.loaders.discovery.names import TRAINER_OPTIMIZER
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.deepspeed.checks import check_zero
from ckpt_doctor.loaders.layouts.deepspeed.masters import holders_of_group
from ckpt_doctor.loaders.layouts.deepspeed.module_weights import read_module_weights
from ckpt_doctor.loaders.layouts.deepspeed.ranks import check_model_files, read_optimizers
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates, OptimizerStates, ZeroCheckpoint
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag
from ckpt_doctor.loaders.layouts.deepspeed.topology import Topology
from ckpt_doctor.loaders.layouts.rank_checks import check_ranks

PARTITIONED_KEYS = (
    "base_optimizer_state",
    "optimizer_state_dict",
    "single_partition_of_fp32_groups",
    "fp32_flat_groups",
)
"""Where an optimizer file has what is cut by rank."""
_ALIGNMENT_BYTES = 16
_ONLY_A_PATH = "the save has only the path of its config"
_SAVE_AGAIN = Help("resume once at the saved size with the config passed as a dict, and reshard the next save")


@dataclass(frozen=True, eq=False, repr=False)
class ModelPart:
    """What one model-parallel rank saved: a pipeline stage, a tensor-parallel slice, or else the whole model."""

    mp: int
    model: ModelStates
    ranks: list[OptimizerStates]
    groups: list[Group]


@dataclass(frozen=True, eq=False, repr=False)
class SavedRun:
    checkpoint: ZeroCheckpoint
    topology: Topology
    config: Config
    parts: list[ModelPart]
    round_robin: bool | None = False
    """Whether the config has `round_robin_gradients`. None if nothing tells."""

    @property
    def path(self) -> str:
        return self.checkpoint.path

    @property
    def stage(self) -> int:
        return self.topology.stage

    @property
    def replicas(self) -> int:
        """The data-parallel size."""
        return len(self.parts[0].ranks)

    @property
    def world_size(self) -> int:
        return self.replicas * len(self.parts)

    @property
    def training_dtype(self) -> DType:
        return self.config.training_dtype or self.checkpoint.training_dtype or FLOAT32

    @property
    def has_bf16_optimizer(self) -> bool:
        return self.stage == 1 and "zero_stage" not in self.parts[0].ranks[0].entries

    @property
    def alignment(self) -> int:
        """The number of items to which stages 1 and 2 align each parameter under this config."""
        firsts = [part.ranks[0] for part in self.parts]
        if self.stage < 3 and not self.has_bf16_optimizer and "param_alignment_paddings" not in firsts[0].entries:
            return 1  # The release does not know the setting.
        has_gaps = any(any(rank.alignment_paddings(group)) for rank in firsts for group in range(len(rank.masters)))
        is_aligned = has_gaps or self.config.is_on(ZERO, "parameter_alignment")
        return _ALIGNMENT_BYTES // self.training_dtype.size if is_aligned else 1

    def unknown_round_robin(self) -> CheckpointError:
        reason = f"{_ONLY_A_PATH}, and its files do not show whether round_robin_gradients reorders the parameters"
        return cannot_reshard(self.path, reason, _SAVE_AGAIN)

    def unknown_config(self, setting: str) -> CheckpointError:
        return cannot_reshard(self.path, f"{_ONLY_A_PATH}, and the new layout depends on {setting}", _SAVE_AGAIN)


def read_run(paths: list[str], tag: str | None, files: FileCache) -> SavedRun:
    """Raises `CheckpointError` if the save is damaged, or if it is not certain how its state is laid out."""
    checkpoint = _choose_zero(paths, tag, files)
    _raise_first([*checkpoint.faults, *(error for file in checkpoint.files for error in file.errors)])
    topology = Topology(Tag(checkpoint.path, checkpoint.files))
    _require_known_layout(checkpoint, topology)
    _raise_first(checkpoint.findings)
    topology.require_one_step()
    parts = []
    config = Config(next(iter(topology.tag.optimizers[0].values())).root.get("ds_config"))
    for mp, model in enumerate(topology.models):
        problems: list[Finding] = []
        ranks = read_optimizers(topology.tag, mp, topology.world_size, problems)
        _raise_first(problems)
        _require_known_entries(ranks[0], checkpoint.path)
        module = read_module_weights(topology.tag, [model]).tensors
        parts.append(ModelPart(mp, model, ranks, read_groups(model, ranks, module, config, checkpoint.path)))
        if topology.is_tensor_parallel:
            _check_slice(checkpoint, topology, parts[-1], module)
    if topology.is_tensor_parallel:
        _raise_first(check_zero(replace(checkpoint, ranks_by_stage=[part.ranks for part in parts])))
    return _in_the_optimizers_order(SavedRun(checkpoint, topology, config, parts))


def _raise_first(findings: Sequence[Finding]) -> None:
    for finding in findings:
        # A parameter that ZeRO-3 saved nowhere is lost to any resume. It matters only where the stage changes.
        if finding.severity is Severity.ERROR and finding.code != Code.HOLLOW_WEIGHTS:
            raise CheckpointError(finding)


def _choose_zero(paths: list[str], tag: str | None, files: FileCache) -> ZeroCheckpoint:
    try:
        checkpoint = choose(paths, files, WeightChoice(tag=tag, weights="master"))
    except CheckpointError as failure:
        if failure.finding.code != Code.NO_WEIGHTS:
            raise
        checkpoint = choose(paths, files, WeightChoice())  # There are no shards. This says what there is.
    if not isinstance(checkpoint, ZeroCheckpoint):
        raise _no_zero(checkpoint)
    return checkpoint


def _no_zero(checkpoint: Checkpoint) -> CheckpointError:
    if any(TRAINER_OPTIMIZER in folder.files for folder in checkpoint.model_folders):
        reason = "it has no ZeRO shards, and optimizer.pt does not say which moment belongs to which parameter"
        return cannot_reshard(checkpoint.path, reason, "resume it without DeepSpeed, which works at any size")
    reason = f"it has no ZeRO shards that can be resharded: it is {checkpoint.title}"
    return cannot_reshard(checkpoint.path, reason, Help("see what it holds", command("scan", checkpoint.path)))


def _require_known_layout(checkpoint: ZeroCheckpoint, topology: Topology) -> None:
    tag, model = topology.tag, topology.model
    is_on_nvme = any("offloaded_tensors" in folder.folders for folder in checkpoint.tag_folders)
    is_quantizing = Config(model.entries.get("ds_config")).is_on(ZERO, "zero_quantized_nontrainable_weights")
    obstacles = {
        "it was saved without ZeRO, so nothing in it is split by rank": topology.stage == 0,
        "its optimizer was offloaded to NVMe, where the state has no names": is_on_nvme,
        "its experts are fused and placed by AutoEP": model.entries.get("ds_autoep_layers") is not None,
        "it was saved with MiCS, which splits by mics_shard_size and not by the world size": topology.mics_shard_size,
        "it was saved with ZenFlow, whose masters lag behind the model": topology.is_zenflow,
        "its files are named by the sequence-parallel rank of Ulysses": tag.sequence_parallel_size > 1,
        "it has experts as well as pipeline or tensor parallelism": tag.experts and len(topology.models) > 1,
        "it has experts under ZeRO-3": model.experts_per_layer and topology.stage == 3,
        "its frozen weights are quantized": bool(model.frozen) and is_quantizing,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise cannot_reshard(checkpoint.path, reason)
    if 0 not in tag.optimizers:
        raise CheckpointError(tag.missing([tag.optimizer_name(0, 0)], "the optimizer's state"))


def _require_known_entries(rank: OptimizerStates, path: str) -> None:
    """Refuse an optimizer file with more than we know how to cut. Other plain entries go to every new rank."""
    if "ds_zero_partition_groups" in rank.entries:
        raise cannot_reshard(path, "its parameters are partitioned over different groups of ranks, as by AutoEP")
    for key, value in [*rank.entries.items(), *rank.file.root.items()]:
        if key not in PARTITIONED_KEYS and any(
            isinstance(each, AnyTensor) and each.numel > 1 for _, each in walk(value)
        ):
            raise cannot_reshard(
                path, f"its optimizer files hold {key_text(key)[:200]}, and it is not known how that is split"
            )


def _check_slice(
    checkpoint: ZeroCheckpoint, topology: Topology, part: ModelPart, module: Mapping[str, AnyTensor]
) -> None:
    """Hold the files of a tensor-parallel slice against each other, as loading does for a model that it merges."""
    masters = {parameter.name: parameter.master for group in part.groups for parameter in group.parameters}
    copies = []
    for name, master in masters.items():
        copy = module.get(name)
        if isinstance(copy, Tensor) and copy.shape == master.shape:
            copies.append((master, copy))
    sliced = replace(checkpoint, weights=masters, ranks_by_stage=[part.ranks], masters_and_copies=copies)
    _raise_first(check_ranks(sliced).faults or check_zero(sliced))
    if topology.stage == 3:
        _raise_first(check_model_files(topology.tag, part.model, part.ranks, part.mp))


def _in_the_optimizers_order(run: SavedRun) -> SavedRun:
    """Find out whether the config asks for round robin, and undo it where it took effect."""
    round_robin = run.config.is_on(ZERO, "round_robin_gradients") if run.config.is_known else None
    if run.stage == 3 or run.has_bf16_optimizer:
        return replace(run, round_robin=round_robin)
    if round_robin is None:
        round_robin = _round_robin_in_files(run)
    parts = []
    for part in run.parts:
        groups = part.groups
        if round_robin:
            groups = [_reordered(group, run.replicas) for group in groups]
        parts.append(replace(part, groups=groups))
    for part, number, buffer in _old_buffers(run, bool(round_robin)):
        saved_gaps = part.ranks[0].alignment_paddings(number)
        if saved_gaps and saved_gaps != buffer.gaps:
            raise cannot_reshard(run.path, "the gaps between its parameters follow no known rule of alignment")
    return replace(run, parts=parts, round_robin=round_robin)


def _reordered(group: Group, replicas: int) -> Group:
    partitions = replicas // len(group.copies)
    return replace(group, copies=[without_round_robin(copy, partitions) for copy in group.copies])


def _old_buffers(run: SavedRun, round_robin: bool) -> Iterator[tuple[ModelPart, int, FlatBuffer]]:
    """Each group's buffer as the saved run had it, supposing that round robin was on or off."""
    alignment = run.alignment
    for part in run.parts:
        for number, group in enumerate(part.groups):
            parameters = (_reordered(group, run.replicas) if round_robin else group).parameters
            yield part, number, FlatBuffer(parameters, run.replicas // len(group.copies), round_robin, alignment)


def _round_robin_in_files(run: SavedRun) -> bool | None:
    """Tell round robin by `param_slice_mappings`, which lists names in the optimizer's order.

    Gives None where it would have changed nothing, as on one rank.
    """

    def explains_mappings(round_robin: bool) -> bool:
        for part, number, buffer in _old_buffers(run, round_robin):
            holders = holders_of_group(part.model, part.ranks, buffer.partitions)[0]
            empty = {parameter.name for parameter in buffer.parameters if not parameter.master.numel}
            for partition, rank in enumerate(holders):
                saved = [name for name in rank.fragment_starts(number) if name not in empty]
                if saved != list(buffer.fragments(partition)):
                    return False
        return True

    groups = [group for part in run.parts for group in part.groups]
    if all(_reordered(group, run.replicas).parameters == group.parameters for group in groups):
        return None
    possible = [round_robin for round_robin in (False, True) if explains_mappings(round_robin)]
    if len(possible) != 1:
        raise run.unknown_round_robin()
    return possible[0]
