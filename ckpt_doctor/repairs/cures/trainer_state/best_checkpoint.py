"""Replays how Trainer chooses its best checkpoint."""

import math
import os
from itertools import takewhile
from typing import Any

from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.trainer.fields import FIELDS, Version, is_number
from ckpt_doctor.loaders.trainer.history import History


def better_than(
    best: float | None, history: History, args: dict[Value, Value], saved: set[int | None], version: Version
) -> dict[str, Any]:
    """The `best_` fields that the evaluations in `history` change. `saved` are the steps that have a checkpoint."""
    metric = args.get("metric_for_best_model")
    run = args["output_dir"] if isinstance(args.get("output_dir"), str) else ""
    if not isinstance(metric, str):
        return {}
    key = metric if metric.startswith("eval_") else f"eval_{metric}"
    sign = 1 if args.get("greater_is_better") is True else -1
    # The releases that record the best step count an evaluation between two saves as well.
    counts_all = version >= FIELDS["best_global_step"].since
    fields: dict[str, Any] = {}
    # What is evaluated after the closing summary is the script's own doing.
    for entry in takewhile(lambda entry: "train_loss" not in entry, history):
        step, value = entry["step"], entry.get(key, math.nan)
        if not (is_number(value) and math.isfinite(value) and (counts_all or step in saved)):
            continue
        if best is None or sign * value > sign * best:
            best = value
            fields |= {"best_metric": value, "best_global_step": step}
            if step in saved:
                fields["best_model_checkpoint"] = os.path.join(run, f"checkpoint-{step}")
    return fields
