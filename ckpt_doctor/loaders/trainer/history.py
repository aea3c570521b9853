"""What the log in `trainer_state.json` says of the loss."""

import math
from typing import Any

from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.loaders.trainer.fields import is_number

History = list[dict[str, Any]]
_SIGNS = {"grad_norm": "gradient norm", "loss": "loss"}


def last_step(history: History) -> int:
    return max((as_count(entry.get("step")) or 0 for entry in history), default=0)


def last_logged(history: History, key: str, at: int | None = None) -> float | None:
    """The latest value of a metric or, with `at`, its value at that step. A null stands for NaN."""
    for entry in reversed(history):
        if at is not None and entry.get("step") != at:
            return None
        if entry.get(key) == 0 and "grad_norm" in entry and not _is_finite(entry["grad_norm"]):
            return math.nan  # Trainer filters NaN out of the loss, and logs the empty sum.
        if key in entry:
            return math.nan if entry[key] is None else _number(entry[key])
    return None


def onset_of_divergence(history: History) -> str | None:
    """Since when the log has shown nothing but NaN, in words. An earlier NaN is a step that fp16 skipped."""
    onsets = []
    for key, words in _SIGNS.items():
        first = None
        for entry in reversed(history):
            if key not in entry:
                continue
            if _is_finite(entry[key]):
                break
            first = entry.get("step")
        if type(first) is int:
            onsets.append((first, words))
    if not onsets:
        return None
    step, words = min(onsets)
    return f"the {words} has not been finite since step {step}"


def _is_finite(value: Any) -> bool:
    return is_number(value) and math.isfinite(value)


def _number(value: Any) -> float | None:
    return float(value) if is_number(value) else None
