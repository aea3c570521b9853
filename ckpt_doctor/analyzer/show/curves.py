"""How a Trainer run went, from its state."""

import sys
from dataclasses import dataclass
from typing import Any

from ckpt_doctor.loaders.trainer.fields import quoted_numbers
from ckpt_doctor.loaders.trainer.literals import unwrapped

Curve = list[tuple[float, float | None]]
"""Steps with their values, None for NaN and infinity."""


@dataclass(frozen=True)
class TrainerReport:
    path: str
    step: float | None
    max_steps: float | None
    epoch: float | None
    best_metric: float | None
    best_checkpoint: str | None
    curves: dict[str, Curve]


def trainer_report(state: dict[str, Any], path: str) -> TrainerReport:
    history, best = state.get("log_history"), state.get("best_model_checkpoint")
    entries = [e | quoted_numbers(e) for e in history if isinstance(e, dict)] if isinstance(history, list) else []
    curves = {name: _curve(entries, name) for name in ("loss", "eval_loss", "grad_norm")}
    return TrainerReport(
        path,
        step=_finite(state.get("global_step")),
        max_steps=_finite(state.get("max_steps")),
        epoch=_finite(state.get("epoch")),
        best_metric=_finite(state.get("best_metric")),
        best_checkpoint=best if isinstance(best, str) else None,
        curves={name: curve for name, curve in curves.items() if curve},
    )


def _curve(entries: list[dict[str, Any]], name: str) -> Curve:
    """A null stays in: it is how sanitized JSON spells NaN. A curve of nothing but nulls was never logged."""
    logged = [entry for entry in entries if name in entry]
    if all(entry[name] is None for entry in logged):
        return []
    return [(step, _finite(entry[name])) for entry in logged if (step := _finite(entry.get("step"))) is not None]


def _finite(value: Any) -> float | None:
    number = unwrapped(value) if isinstance(value, str) else value
    return number if type(number) in (int, float) and abs(number) <= sys.float_info.max else None
