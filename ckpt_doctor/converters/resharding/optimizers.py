"""Which optimizers can be cut anew: those that treat each item of a partition by itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_doctor.converters.resharding.config import Config, cannot_reshard
from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.numbers import as_number
from ckpt_doctor.core.values.tree import Value, key_text
from ckpt_doctor.loaders.layouts.deepspeed.records import OptimizerStates

STEP = "step"
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "sum"})
_MUON = "Muon, whose momentum covers whole matrices and not a partition"
_ADAFACTOR = "Adafactor, which takes a partition for one tensor, so that another split is another algorithm"
_LAMB = "LAMB, which scales its step by the norm of a partition, so that another split is another algorithm"
_BLOCK_WISE = "quantized, with scales for blocks of a partition"
_BY_STATE_KEY = {
    **dict.fromkeys(("RMS", "exp_avg_sq_row", "variance", "row_var"), _ADAFACTOR),
    **dict.fromkeys(("absmax1", "qmap1", "state1"), _BLOCK_WISE),
}


@dataclass(frozen=True, repr=False)
class State:
    """The wrapped optimizer's state for one rank's partition of one group or sub-group."""

    entries: dict[str, Value]
    """Empty before the optimizer's first step."""
    path: str

    @property
    def moments(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.entries.items() if key != STEP and value is not None}

    def summary(self) -> tuple[float | None, list[str]]:
        """What is equal on all ranks, and in all sub-groups of a group."""
        return as_number(self.entries.get(STEP)), sorted(self.moments)


def settings_of_groups(rank: OptimizerStates, config: Config, path: str) -> list[dict[Value, Value]]:
    """The wrapped optimizer's `param_groups`. Refuses an optimizer that they or the config give away."""
    if isinstance(rank.wrapped, list):
        raise cannot_reshard(path, "it was saved with elastic_checkpoint, which keeps no settings of the optimizer")
    groups = rank.wrapped.get("param_groups") if isinstance(rank.wrapped, dict) else None
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise cannot_reshard(path, "its optimizer saved no param_groups, so it is of no known kind")
    numbers = [group.get("params") for group in groups]
    is_numbered = all(isinstance(each, list) and all(type(number) is int for number in each) for each in numbers)
    if not is_numbered or [number for each in numbers for number in each] != list(range(len(rank.masters))):
        raise corrupt(rank.file.path, "its param_groups do not list its partitions")
    kind = key_text(config.get("optimizer", "type")).lower()
    if kind == "muon" or any(group.get("use_muon") is True for group in groups):
        raise cannot_reshard(path, f"its optimizer is {_MUON}")
    if "lamb" in kind or any("max_coeff" in group for group in groups):
        raise cannot_reshard(path, f"its optimizer is {_LAMB}")
    return groups


def states_of(ranks: Sequence[OptimizerStates], number: int, path: str) -> list[State]:
    """Each rank's state for its partition `number`. Refuses what is not known to be cut like the masters."""
    return [_state_of(rank, number, path) for rank in ranks]


def _state_of(rank: OptimizerStates, number: int, path: str) -> State:
    states = rank.wrapped.get("state") if isinstance(rank.wrapped, dict) else None
    entries = states.get(number, {}) if isinstance(states, dict) else None
    if not isinstance(entries, dict):
        raise corrupt(rank.file.path, "the state of its optimizer is malformed")
    if unknown := [key_text(key) for key in entries if key != STEP and key not in _MOMENTS]:
        kinds = [_BY_STATE_KEY[key] for key in unknown if key in _BY_STATE_KEY]
        if kinds:
            raise cannot_reshard(path, f"its optimizer is {kinds[0]}")
        raise cannot_reshard(path, f"its optimizer keeps {listed(unknown)}, and it is not known how that is split")
    state = State(entries, rank.file.path)
    for key, moment in state.moments.items():
        if not _is_flat_and_plain(moment):
            raise cannot_reshard(path, f"its optimizer's {key} is no flat tensor of floats, so it may be {_BLOCK_WISE}")
    if STEP in entries and as_number(entries[STEP]) is None:
        raise cannot_reshard(path, "its optimizer's step is not one number")
    return state


def _is_flat_and_plain(moment: Value) -> bool:
    if not isinstance(moment, Tensor) or moment.subclass:
        return False
    return len(moment.shape) == 1 and moment.dtype.is_float and moment.dtype.size > 1
