"""Gives the lines of a log their steps, which Trainer does not print."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ckpt_doctor.loaders.trainer.fields import is_number
from ckpt_doctor.loaders.trainer.history import History
from ckpt_doctor.loaders.trainer.log import LogEntry, TrainingLog


@dataclass
class KnownRun:
    """What the other files tell about the run."""

    step: int | None = None
    logging_steps: int | None = None
    """None unless lines come at a fixed interval. So too `eval_steps`."""
    eval_steps: int | None = None
    logs_first_step: bool = False
    accumulates: bool = False
    """With gradient accumulation, an epoch's last step is short, so step and epoch are only nearly proportional."""
    epochs_per_step: float | None = None
    resume_steps: list[int] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)


class Placed(NamedTuple):
    history: History
    max_steps: int | None
    unplaced: list[LogEntry]


def assign_steps(log: TrainingLog, run: KnownRun) -> Placed:
    """Turn a log into a history. Of several attempts, each replaces the ones before it from its first step on."""
    history: History = []
    unplaced: list[LogEntry] = []
    max_steps = None
    for attempt in _attempts(log.entries):
        training = [entry for entry in attempt if entry.is_training]
        total = _bar_total(training or attempt) or _summed_up_steps(attempt)
        steps = _from_bars(training, total, run)
        if steps is None and run.logging_steps:
            steps = _counted(training, total, run, run.logging_steps, log.save_crashed)
        elif steps is None:
            steps = _evenly_spaced(training, run, _pace(attempt, total, run))
        if steps is None:
            unplaced += attempt
            continue
        placed = _with_other_lines(attempt, steps, total, run)
        if placed and not _too_short(placed, history, run):
            history = [entry for entry in history if entry["step"] < placed[0]["step"]] + placed
            max_steps = total
    return Placed(history, max_steps, unplaced)


def _too_short(placed: History, earlier: History, run: KnownRun) -> bool:
    """Whether an attempt stopped before the checkpoint that an earlier one had reached, and so did not save it."""
    return bool(earlier and run.step and placed[-1]["step"] < run.step <= earlier[-1]["step"])


def _attempts(entries: list[LogEntry]) -> list[list[LogEntry]]:
    """Split the lines where training starts over."""
    attempts: list[list[LogEntry]] = [[]]
    last = None
    for entry in entries:
        if entry.is_training:
            if last and _starts_over(last, entry):
                attempts.append([])
            last = entry
        attempts[-1].append(entry)
    return attempts


def _starts_over(last: LogEntry, entry: LogEntry) -> bool:
    if last.bars and entry.bars and last.bars[0].total == entry.bars[0].total and entry.bars[0] < last.bars[0]:
        return True
    return (entry.epoch or 0) < (last.epoch or 0)


def _bar_total(entries: list[LogEntry]) -> int | None:
    """The run's length in steps: the total that most progress bars show."""
    totals = Counter(entry.bars[0].total for entry in entries if entry.bars)
    return totals.most_common(1)[0][0] if totals else None


def _bar_step(entry: LogEntry, total: int | None) -> int | None:
    return next((bar.done for bar in entry.bars if bar.total == total), None)


def _summed_up_steps(attempt: list[LogEntry]) -> int | None:
    """The run's length as the closing summary's time times its speed, if their rounding allows only one."""
    for entry in attempt:
        if not entry.is_summary:
            continue
        time, speed = (entry.values.get(key, "") for key in ("train_runtime", "train_steps_per_second"))
        if is_number(time) and is_number(speed) and 0 < time < 1e9 and 0 < speed < 1e9:
            doubt = 0.0005 / speed + 0.00005 / time + (0.001 if entry.is_quoted else 0)
            return round(time * speed) if time * speed * doubt < 0.5 else None
    return None


def _from_bars(training: list[LogEntry], total: int | None, run: KnownRun) -> list[int] | None:
    """The steps that the progress bars show, or None if they cannot be trusted."""
    drawn = [step for entry in training if (step := _bar_step(entry, total))]
    # When stdout is buffered and stderr is not, lines come in lumps, and the bars between them say nothing.
    on_time = len(drawn) == len(training) and all(a < b for a, b in pairwise(drawn))
    on_grid = all(step % (run.logging_steps or 1) == 0 or step in (1, total) for step in drawn)
    return drawn if on_time and on_grid and _agreement(training, drawn, run) >= 0 else None


def _pace(attempt: list[LogEntry], total: int | None, run: KnownRun) -> float | None:
    """Epochs per step: from a saved state, or from where the attempt ended."""
    end = total if any(entry.is_summary for entry in attempt) else run.step
    return run.epochs_per_step or (max(entry.epoch or 0 for entry in attempt) / end if end else None)


def _evenly_spaced(training: list[LogEntry], run: KnownRun, pace: float | None) -> list[int] | None:
    """The steps at the interval that the epochs give, for a run with none on record, as when it logs each epoch."""
    if pace is None or pace <= 1e-12:
        return None
    first, last = (training[0].epoch or 0) / pace, (training[-1].epoch or 0) / pace
    interval = round((last - first) / (len(training) - 1) if len(training) > 1 else last)
    if interval < 1 or round(first / interval) < 1:
        return None
    steps = [interval * (round(first / interval) + i) for i in range(len(training))]
    return steps if _fits_epochs(training, steps, run) and _agreement(training, steps, run) >= 0 else None


def _counted(
    training: list[LogEntry], total: int | None, run: KnownRun, interval: int, crashed: bool
) -> list[int] | None:
    """The steps at a fixed interval, or None unless one number of lines before the log's start fits best."""

    def steps_after(skipped: int) -> list[int]:
        first = [1] if run.logs_first_step and not skipped and interval > 1 else []
        return [*first, *(interval * (skipped + 1 + i) for i in range(len(training) - len(first)))]

    starts = {0, *(step // interval for step in run.resume_steps)}
    guesses = set(starts)
    if run.step is not None:
        guesses.add(run.step // interval - len(training))
    if run.epochs_per_step:
        near = round((training[0].epoch or 0) / run.epochs_per_step / interval) - 1
        guesses |= {near - 1, near, near + 1}
    ranked = []
    for skipped in guesses:
        if skipped < 0:
            continue
        steps = steps_after(skipped)
        agreement = _agreement(training, steps, run)
        if agreement >= 0 and steps[-1] <= (total or steps[-1]) and _fits_epochs(training, steps, run):
            ends_here = run.step is not None and steps[-1] <= run.step < steps[-1] + interval
            ranked.append(((agreement > 0, ends_here and crashed, ends_here and skipped in starts), steps))
    ranked.sort(reverse=True)
    is_tie = len(ranked) > 1 and ranked[0][0] == ranked[1][0]
    return ranked[0][1] if ranked and not is_tie else None


def _agreement(training: list[LogEntry], steps: list[int], run: KnownRun) -> int:
    """How many losses match those that a saved state has for the same steps; -1 if one differs."""
    pairs = ((entry.values["loss"], run.losses.get(step)) for entry, step in zip(training, steps, strict=True))
    known = [(a, b) for a, b in pairs if b is not None and is_number(a) and math.isfinite(a + b)]
    return len(known) if all(math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4) for a, b in known) else -1


def _fits_epochs(training: list[LogEntry], steps: list[int], run: KnownRun) -> bool:
    """Whether one number of epochs per step explains every printed epoch, within its rounding."""
    low, high = 0.0, math.inf
    slack = 0.99 if run.accumulates else 0
    if run.epochs_per_step:
        doubt = slack / max([1, *run.resume_steps]) + 1e-9
        low, high = run.epochs_per_step * (1 - doubt), run.epochs_per_step * (1 + doubt)
    for entry, step in zip(training, steps, strict=True):
        epoch, rounding = entry.epoch or 0, _rounding(entry)
        low, high = max(low, (epoch - rounding) / (step + slack)), min(high, (epoch + rounding) / (step - slack))
    return low <= high


def _rounding(entry: LogEntry) -> float:
    """How far a line's printed epoch can be from the true one."""
    epoch = entry.epoch or 0
    if entry.is_quoted and epoch:
        return float(0.501 * 10 ** (math.floor(math.log10(epoch)) - 3))
    return 0.00501 if round(epoch, 2) == epoch else 1e-4


def _with_other_lines(attempt: list[LogEntry], steps: list[int], total: int | None, run: KnownRun) -> History:
    """The history of an attempt. An evaluation or the summary gets a step between the training lines around it."""
    history: History = []
    training = [entry for entry in attempt if entry.is_training]
    rate = run.epochs_per_step or math.inf
    if not run.epochs_per_step and steps and training[-1].epoch:
        rate = training[-1].epoch / steps[-1]
    following = iter([*steps, math.inf])
    step, upcoming = 0, next(following)
    evaluated: dict[frozenset[str], int] = {}
    for entry in attempt:
        if entry.is_training:
            step, upcoming = int(upcoming), next(following)
        elif (drawn := _bar_step(entry, total)) is not None and step <= drawn < upcoming:
            step = drawn
        elif entry.is_summary and total:
            step = total
        elif run.eval_steps and step and not entry.is_summary:
            after = max(step - 1, evaluated.get(frozenset(entry.values), 0))
            step = int(min((after // run.eval_steps + 1) * run.eval_steps, upcoming - 1))
        elif not history or entry.epoch != history[-1].get("epoch"):
            step = int(min(max(step, round((entry.epoch or 0) / rate)), upcoming - 1))
        evaluated[frozenset(entry.values)] = step
        history.append({**entry.values, "step": step})
    return history
