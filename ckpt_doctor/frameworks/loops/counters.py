"""How often an optimizer and a scheduler have stepped, which dates their files."""

from typing import NamedTuple

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.loaders.layouts.optimizer_state import optimizers_in

_COUNTERS_READ = 8
_TAIL = 4096


class Count(NamedTuple):
    path: str
    steps: int


def optimizer_count(loaded: Loaded) -> Count | None:
    """The steps that the save's optimizer has taken. None if it has several, or one that does not count."""
    counts = [
        Count(path, steps) for path, root in loaded.trees() for steps in map(steps_of, optimizers_in(root)) if steps
    ]
    return counts[0] if len(counts) == 1 else None


def steps_of(optimizer: Value) -> int | None:
    """The highest counter of a few parameters in an optimizer's state_dict. One without a gradient lags behind."""
    state = optimizer.get("state") if isinstance(optimizer, dict) else None
    if not isinstance(state, dict):
        return None
    counters = [each["step"] for each in state.values() if isinstance(each, dict) and "step" in each]
    sampled = counters[:: max(1, len(counters) // _COUNTERS_READ)] + counters[-1:]
    try:
        return max(filter(None, map(as_count, sampled)), default=None)
    except CheckpointError:
        return None  # The check of its file reports that.


def scheduler_steps(scheduler: Value) -> int | None:
    """The steps that a scheduler has taken, if it is a LambdaLR. Others may count epochs or evaluations."""
    if isinstance(scheduler, dict) and "lr_lambdas" in scheduler:
        return as_count(scheduler.get("last_epoch"))
    return None


def is_same_file(first: Source | None, second: Source | None) -> bool:
    """Whether two torch files hold the same bytes, going by the CRCs in their last bytes."""
    if first is None or second is None or first.size != second.size:
        return False
    start = max(0, first.size - _TAIL)
    try:
        return first.read(start, first.size - start) == second.read(start, second.size - start)
    except CheckpointError:
        return False
