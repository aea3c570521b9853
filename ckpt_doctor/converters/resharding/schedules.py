"""The learning rate's schedule, where it depends on the number of GPUs or of optimizer groups."""

from fractions import Fraction

from ckpt_doctor.converters.resharding.config import cannot_reshard
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.tree import Value, key_text

_OF_EVERY_SCHEDULER = frozenset(
    {"base_lrs", "last_epoch", "verbose", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step"}
)
_LENGTH_BY_OWN_KEYS = {
    frozenset({"lr_lambdas"}): None,  # Its lengths stay in the script.
    frozenset({"T_max", "eta_min"}): "T_max",
    frozenset({"step_size", "gamma"}): "step_size",
    frozenset({"total_iters", "factor"}): "total_iters",
    frozenset({"total_iters", "power"}): "total_iters",
    frozenset({"total_iters", "start_factor", "end_factor"}): "total_iters",
}
_ONE_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")


def rescaled(state: dict[Value, Value], ratio: Fraction, path: str) -> dict[Value, Value]:
    """The state of a scheduler that advances once for each process, for `ratio` times as many processes."""
    help = "move the file away, and have the script build a scheduler for the remaining steps"
    own_keys = frozenset(state.keys() - _OF_EVERY_SCHEDULER)
    if own_keys not in _LENGTH_BY_OWN_KEYS:
        keys = listed(sorted(map(key_text, own_keys)))
        reason = f"the scheduler advances once for each process, and it is not known how {keys} depend on that"
        raise cannot_reshard(path, reason, help)
    scaled = dict(state)
    for key in filter(None, ("last_epoch", _LENGTH_BY_OWN_KEYS[own_keys])):
        if type(state[key]) is not int or (state[key] * ratio).denominator != 1:
            reason = f"the scheduler advances once for each process, and its {key} is no whole number at the new size"
            raise cannot_reshard(path, reason, help)
        scaled[key] = int(state[key] * ratio)
    if type(state.get("_step_count")) is int:
        scaled["_step_count"] += scaled["last_epoch"] - state["last_epoch"]
    return scaled


def for_two_groups(state: dict[Value, Value]) -> dict[Value, Value]:
    """The state of a scheduler of one group, for two groups with that schedule."""
    lists = {key: state[key] for key in _ONE_FOR_EACH_GROUP if isinstance(state.get(key), list)}
    return state | {key: [*values, *values] for key, values in lists.items() if len(values) == 1}
