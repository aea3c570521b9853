"""What DeepSpeed's model and optimizer files say, with the types checked once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ckpt_doctor.core.findings import Finding, corrupt
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import Shape, Tensor, is_shape
from ckpt_doctor.core.values.numbers import as_count, as_number
from ckpt_doctor.core.values.tree import Instance, Value, key_text
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.deepspeed.moments import Partition, named_moments

UNIVERSAL_INFO = "universal_checkpoint_info"
_MOST_RANKS = 1 << 20
_BATCH_SETTINGS = ("train_batch_size", "gradient_accumulation_steps")


@dataclass(frozen=True, repr=False)
class ModelStates:
    """One `*_model_states.pt`."""

    file: File
    entries: dict[Value, Value]
    groups: list[dict[str, Shape]] | None
    """`param_shapes`: each group's parameters, in the order of its flat buffer."""
    frozen: dict[str, Shape] | None
    fragments: dict[Value, Value]
    buffers: list[str]
    shared: dict[str, str]

    @classmethod
    def of(cls, file: File) -> "ModelStates":
        entries = _entries(file, "module")
        groups, frozen = entries.get("param_shapes"), entries.get("frozen_param_shapes")
        return cls(
            file,
            entries,
            None if groups is None else [_shapes(file, group) for group in _listed(groups)],
            None if frozen is None else _shapes(file, frozen),
            _dict(entries.get("frozen_param_fragments")),
            [name for name in _listed(entries.get("buffer_names")) if isinstance(name, str)],
            {key_text(alias): key_text(name) for alias, name in _dict(entries.get("shared_params")).items()},
        )

    def count(self, key: str) -> int | None:
        return as_count(self.entries.get(key))

    def setting(self, *keys: str, under: str = "ds_config") -> Value:
        """The value at a path of keys in the run's config, or None."""
        value = self.entries.get(under)
        for key in keys:
            value = _dict(value).get(key)
        return value

    def world_size(self, key: str) -> int | None:
        size = self.count(key)
        if size is not None and not 0 < size <= _MOST_RANKS:
            raise corrupt(self.file.path, f"{key} is {size:,}")
        return size

    @property
    def mics_shard_size(self) -> int | None:
        """The number of ranks that MiCS spreads the model over, or None without MiCS."""
        size = as_count(self.setting("zero_optimization", "mics_shard_size"))
        if size is None or size < 1:
            return None
        if size > _MOST_RANKS:
            raise corrupt(self.file.path, f"mics_shard_size is {size:,}")
        return size

    @property
    def tensor_parallel_size(self) -> int:
        """As recent releases record it, else 1."""
        size = as_count(self.setting("tp_degree", under="checkpoint_parallel_dimensions")) or 1
        if size > _MOST_RANKS:
            raise corrupt(self.file.path, f"tp_degree is {size:,}")
        return size

    @property
    def has_affine_map(self) -> bool:
        """Whether it records where AutoTP's slices lie in the whole tensors."""
        return isinstance(self.setting("affine_map", "params", under=UNIVERSAL_INFO), dict)

    @property
    def lists_cuts(self) -> bool:
        """Whether it has the older lists of patterns by which ds_to_universal.py joins slices."""
        return self.setting("parameter_with_row_parallelism_patterns", under=UNIVERSAL_INFO) is not None

    @property
    def has_autoep(self) -> bool:
        return self.entries.get("ds_autoep_layers") is not None

    @property
    def trained_names(self) -> list[str]:
        return [name for group in self.groups or () for name in group]

    @property
    def optimizer_steps(self) -> int | None:
        steps = self.count("global_steps")
        return None if steps is None else steps - (self.count("skipped_steps") or 0)

    @property
    def experts_per_layer(self) -> list[int]:
        counts = [as_count(count) or 0 for count in _listed(self.entries.get("num_experts"))]
        if sum(counts) > _MOST_RANKS:
            raise corrupt(self.file.path, f"num_experts adds up to {sum(counts):,}")
        return counts

    @property
    def excludes_frozen(self) -> bool:
        """Whether it was saved with `exclude_frozen_parameters`. Only stages 2 and 3 show that."""
        return "frozen_param_shapes" in self.entries and self.frozen is None


@dataclass(frozen=True, repr=False)
class OptimizerStates:
    """One rank's `*_optim_states.pt`."""

    file: File
    entries: dict[Value, Value]
    stage: int
    masters: list[Tensor]
    partition_counts: list[int]

    @classmethod
    def of(cls, file: File) -> "OptimizerStates":
        entries = _dict(_entries(file, "optimizer_state_dict")["optimizer_state_dict"])
        masters = entries.get("fp32_flat_groups", entries.get("single_partition_of_fp32_groups"))
        if not isinstance(masters, list) or not all(isinstance(t, Tensor) and len(t.shape) == 1 for t in masters):
            raise corrupt(file.path, "it holds no list of flat master weights, as a ZeRO optimizer file must")
        counts = entries.get("partition_count")
        counts = counts if isinstance(counts, list) else [counts] * len(masters)
        if len(counts) != len(masters) or not all(type(n) is int and 0 < n <= _MOST_RANKS for n in counts):
            raise corrupt(file.path, "its partition_count is malformed")
        return cls(file, entries, _stage(entries), masters, counts)

    @property
    def world_size(self) -> int:
        return max(self.partition_counts, default=1)

    def alignment_paddings(self, group: int) -> list[int]:
        """The padding after each parameter of a group, if the run aligned them."""
        groups = _listed(self.entries.get("param_alignment_paddings"))
        return [as_count(padding) or 0 for padding in _listed(groups[group])] if group < len(groups) else []

    def fragment_starts(self, group: int) -> dict[str, int]:
        """`param_slice_mappings`: where each parameter's part starts in this rank's partition."""
        groups = _listed(self.entries.get("param_slice_mappings"))
        addresses = _dict(groups[group]) if group < len(groups) else {}
        starts = {}
        for name, address in addresses.items():
            fields = _dict(address.state if isinstance(address, Instance) else address)
            starts[key_text(name)] = as_count(fields.get("start")) or 0
        return starts

    @property
    def step(self) -> int | None:
        """How often the inner optimizer has stepped."""
        states, groups = self._inner()
        steps = (as_count(_dict(each).get("step")) for each in (*states[:1], *groups[:1]))
        return next((step for step in steps if step is not None), None)

    @property
    def settings(self) -> dict[str, str]:
        """What is the same on all ranks of one save."""
        rates = [str(as_number(_dict(group).get("lr")))[:30] for group in self._inner()[1]]
        config = _dict(self.file.root.get("ds_config"))
        return {
            **{key: str(as_count(config.get(key))) for key in _BATCH_SETTINGS},
            "ZeRO stage": str(self.stage),
            "DeepSpeed release": key_text(self.file.root.get("ds_version")),
            "learning rate": ", ".join(rates),
        }

    def partitions(self) -> list[Partition]:
        """Each group's flat masters with the flat moments beside them. Empty if the optimizer's state is not so."""
        states, _ = self._inner()
        if len(states) != len(self.masters):
            return []
        return [(masters, _flat_tensors(state)) for masters, state in zip(self.masters, states, strict=True)]

    @property
    def wrapped(self) -> Value:
        """The state_dict of the optimizer that ZeRO wraps."""
        return self.entries.get("base_optimizer_state", self.entries.get("optimizer_state_dict"))

    def _inner(self) -> tuple[list[Value], list[Value]]:
        """The states and the parameter groups of the wrapped optimizer."""
        inner = self.wrapped
        if isinstance(inner, list):  # An elastic checkpoint.
            return inner, []
        return list(_dict(_dict(inner).get("state")).values()), _listed(_dict(inner).get("param_groups"))


def _flat_tensors(state: Value) -> dict[str, Tensor]:
    return {
        key_text(slot): t
        for slot, t in _dict(state).items()
        if isinstance(t, Tensor) and len(t.shape) == 1 and t.dtype.is_float
    }


def _stage(entries: dict[Value, Value]) -> int:
    if "fp32_flat_groups" in entries:
        return 3
    match entries.get("zero_stage"):
        case 2 | Instance(args=[2] | [_, "gradients"]):
            return 2
    return 1  # BF16_Optimizer records none.


def _entries(file: File, needed: str) -> dict[Value, Value]:
    file.require_intact()
    root = file.root
    if not isinstance(root, dict) or needed not in root:
        raise corrupt(file.path, f"it is named like one of DeepSpeed's files, but has no {needed}")
    return root


def _dict(value: Value) -> dict[Value, Value]:
    return value if isinstance(value, dict) else {}


def _listed(value: Value) -> list[Value]:
    if isinstance(value, (list, tuple)):
        return list(value)
    return [] if value is None else [value]


def _shapes(file: File, value: Value) -> dict[str, Shape]:
    if not isinstance(value, dict) or not all(isinstance(name, str) and is_shape(s) for name, s in value.items()):
        raise corrupt(file.path, "its parameter shapes are malformed")
    return {name: tuple(shape) for name, shape in value.items()}


@dataclass(frozen=True, eq=False, repr=False)
class ZeroCheckpoint(Checkpoint):
    """A checkpoint with the evidence by which `check` tells whether the ranks belong together."""

    tag_folders: Sequence[Folder] = ()
    """The folder of its files, one per node. Rank 0's comes first."""
    stage: int = 0
    ranks_by_stage: list[list[OptimizerStates]] = field(default_factory=list)
    """The optimizer records of each pipeline stage or tensor rank. Without either there is one list."""
    holds_masters: bool = False
    """Whether `weights` come from those records, and not from the 16-bit copy."""
    masters_and_copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def ranks(self) -> list[OptimizerStates]:
        return [rank for stage in self.ranks_by_stage for rank in stage]

    @property
    def copies_of_masters(self) -> list[Tensor]:
        return [copy for _, copy in self.masters_and_copies]

    def require_equal_replicas(self) -> None:
        """Refuse copies of one weight that differ. Only a checkpoint that is joined from slices has any."""

    def moments(self) -> dict[str, Tensor]:
        return named_moments(self.weights, (partition for rank in self.ranks for partition in rank.partitions()))

    def offering_copy(self, finding: Finding) -> Finding:
        """The finding with a second way out: before stage 3, the model file has every weight in 16 bits."""
        if self.stage == 3:
            return finding
        cure = command("convert", self.path, "--to", "safetensors", "--weights", "module")
        return replace(finding, help=Help(f"{finding.help.words}; or take the 16-bit copy", cure))
