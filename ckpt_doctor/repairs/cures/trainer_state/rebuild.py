"""Rebuilds the fields of a trainer state from what survives. Each value keeps the name of its source."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder, checkpoints_in
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.steps import named_step
from ckpt_doctor.loaders.trainer.fields import FIELDS, TOKENS, Version, is_number
from ckpt_doctor.loaders.trainer.history import History, last_step
from ckpt_doctor.loaders.trainer.log import TrainingLog
from ckpt_doctor.repairs.cures.trainer_state.best_checkpoint import better_than
from ckpt_doctor.repairs.cures.trainer_state.log_steps import KnownRun, assign_steps
from ckpt_doctor.repairs.cures.trainer_state.saved_step import find_step
from ckpt_doctor.repairs.reading import StrictTrainerFolder

_OWN_FILE = "the file itself"
_INTERVALS = ("logging_steps", "eval_steps", "save_steps")
_UNCHANGING = ("train_batch_size", "trial_name", "trial_params", "is_hyper_param_search", *_INTERVALS)
_LENGTH = ("max_steps", "num_train_epochs")
_SIGNS_OF_ANOTHER_RUN = ("learning_rate", "per_device_train_batch_size", *_INTERVALS)
_BEST = ("best_metric", "best_model_checkpoint", "best_global_step")


class Rebuild:
    """A state in the making. Sources are tried from the most exact to the least, and a field keeps its first value."""

    def __init__(
        self, trainer: StrictTrainerFolder, own: dict[str, Any], log: TrainingLog | None, version: Version
    ) -> None:
        self._trainer, self._args, self._log, self._version = trainer, trainer.args, log, version
        self.state = dict(own)
        self.sources = dict.fromkeys(own, _OWN_FILE)
        self.notes: list[str] = []

    def offer(self, name: str, value: Any, source: str) -> None:
        """Take a value for a field that has none yet, if it is of the right kind."""
        if name not in self.state and value is not None and FIELDS[name].kind.accepts(value):
            self.state[name], self.sources[name] = value, source

    def fill_in(self) -> None:
        """Give each missing field the best value that survives."""
        if "global_step" not in self.state and (found := find_step(self._trainer)):
            self.offer("global_step", found.step, found.source)
            self.notes += found.doubts
        # A resumed run takes its length from its arguments, which may have changed, and the rest from its state.
        inherited = list(_UNCHANGING)
        if self._earlier and self._has_same(self._earlier, _LENGTH):
            inherited += _LENGTH
        for name in inherited:
            self.offer(name, self._previous.get(name), self._previous_name)
        self._warn_of_another_run()
        self._from_arguments()
        self._history()
        self._counters()
        if not self.state.keys() >= set(_BEST[:2]):
            self._best(self._previous, self._previous_name, since=self._previous.get("global_step", 0))
        for name in ("stateful_callbacks", "total_flos", TOKENS):
            self.offer(name, self._previous.get(name), f"{self._previous_name}, as of that step")

    def _warn_of_another_run(self) -> None:
        if self._earlier is None:
            return
        changed = [name for name in _SIGNS_OF_ANOTHER_RUN if not self._has_same(self._earlier, (name,))]
        if changed:
            doubt = f"{self._previous_name} was saved with another {listed(changed)}"
            self.notes.append(f"{doubt}: if it is from an earlier run, move it away and rebuild this state")

    def close_gap(self) -> int:
        """Add the log's last entries to a state that was rebuilt without the log, and return how many."""
        history = self.state.get("log_history") or []
        logged = self._logged_after(history) if self._has_gap(history) else []
        if not logged:
            return 0
        unrecorded = [name for name in ("epoch", "num_train_epochs", TOKENS) if not self.state.get(name)]
        before = self.state
        self.state = {name: value for name, value in before.items() if name not in (*unrecorded, *_BEST)}
        self.state["log_history"] = history + logged
        self._counters()
        self._best(before, _OWN_FILE, since=last_step(history))
        return len(logged)

    def _has_gap(self, history: History) -> bool:
        return has_gap(self._trainer, self.state, last_step(history))

    def _has_same(self, other: TrainerFolder, arguments: tuple[str, ...]) -> bool:
        """Whether another checkpoint agrees on these numeric arguments. True also if either has lost its arguments."""
        if not self._args or not other.args:
            return True
        return all(_number(self._args.get(name)) == _number(other.args.get(name)) for name in arguments)

    @cached_property
    def _neighbours(self) -> list[StrictTrainerFolder]:
        """The run's other checkpoints, oldest first. Those with another seed are left from an earlier run."""
        folder = self._trainer.folder
        run = folder.parent if self._trainer.is_checkpoint else folder
        if run is None:
            return []
        others = (other for other in checkpoints_in(run) if other.identity != folder.identity)
        found = (StrictTrainerFolder(other, self._trainer.files) for other in others)
        return [other for other in found if self._has_same(other, ("seed", "data_seed"))]

    @cached_property
    def _earlier(self) -> StrictTrainerFolder | None:
        """The newest checkpoint up to this step whose state is whole."""
        step = self.state.get("global_step", math.inf)
        before = (other for other in reversed(self._neighbours) if (named_step(other.folder.name) or 0) <= step)
        return next((other for other in before if other.state.is_whole and (other.step or 0) <= step), None)

    @cached_property
    def _previous(self) -> dict[str, Any]:
        """The usable fields of the earlier checkpoint's state."""
        fields = self._earlier.read_fields() if self._earlier else {}
        return {name: value for name, value in fields.items() if name in FIELDS and FIELDS[name].kind.accepts(value)}

    @property
    def _previous_name(self) -> str:
        return self._earlier.folder.name if self._earlier else ""

    def _from_arguments(self) -> None:
        """Offer the batch size, the run's length and the intervals from `training_args.bin`."""
        args, source = self._args, names.TRAINING_ARGS
        per_device = as_count(args.get("per_gpu_train_batch_size") or args.get("per_device_train_batch_size"))
        if per_device is not None:
            self.offer("train_batch_size", per_device * (as_count(args.get("_n_gpu")) or 1), source)
        self.offer("max_steps", as_count(args.get("max_steps")) or None, source)
        epochs = args.get("num_train_epochs")
        if not as_count(args.get("max_steps")) and is_number(epochs) and math.isfinite(args["num_train_epochs"]):
            self.offer("num_train_epochs", math.ceil(args["num_train_epochs"]), source)
        for name in _INTERVALS:
            interval, max_steps = args.get(name, 0), as_count(self.state.get("max_steps"))
            if is_number(interval) and 0 < interval < 1:  # A share of the whole run.
                interval = math.ceil(max_steps * interval) if max_steps else None
            self.offer(name, as_count(interval) or None, source)

    def _history(self) -> None:
        """Join the history from the file itself, the checkpoints before and after it, and the log."""
        step = self.state.get("global_step", math.inf)
        if "log_history" in self.state and self._trainer.state.cut_field != "log_history":
            return
        own = self.state.pop("log_history", [])
        history: History = []
        used = []
        saved = [
            (_OWN_FILE, own),
            (self._previous_name, self._previous.get("log_history") or []),
            *self._later_history(),
        ]
        for source, entries in saved:
            entries = [entry for entry in entries if (as_count(entry.get("step")) or 0) <= step]
            if len(entries) > len(history):
                used.append(f"{counted(len(entries) - len(history), 'entry', 'entries')} from {source}")
                history = history + entries[len(history) :]
        if logged := self._logged_after(history):
            used.append(f"{counted(len(logged), 'entry', 'entries')} from the log, as rounded there")
        history += logged
        self.sources.pop("log_history", None)
        self.offer("log_history", history or None, ", ".join(used))
        last = last_step(history)
        if not self._trainer.is_checkpoint:
            self.offer("global_step", last or None, "the last step in the history")
        if self._has_gap(history):
            gap = f"lacks the entries after step {last:,}" if history else "is empty"
            help = "" if self._log else "; --log FILE fills it from the console output, now or later"
            self.notes.append(f"log_history {gap}, which does not hinder a resume{help}")

    def _later_history(self) -> Iterator[tuple[str, History]]:
        """The name and history of the first later checkpoint of the same run, if there is one."""
        step = self.state.get("global_step", math.inf)
        known = self._previous.get("log_history") or []
        for other in self._neighbours:
            if (named_step(other.folder.name) or 0) <= step or not self._has_same(other, (*_LENGTH, "learning_rate")):
                continue
            history = other.read_fields().get("log_history")
            if history and FIELDS["log_history"].kind.accepts(history) and history[: len(known)] == known:
                yield other.folder.name, history
                return

    def _logged_after(self, known: History) -> History:
        """The entries that the log adds to `known`, up to the checkpoint's step."""
        if self._log is None:
            return []
        self.offer("logging_steps", _spacing(known), "the spacing of the history")
        placed = assign_steps(self._log, self._known_run(known))
        self.offer("logging_steps", _spacing(placed.history), "the spacing of the history")
        self.offer("max_steps", placed.max_steps, "the log")
        self._from_arguments()
        is_checkpoint = self._trainer.is_checkpoint
        if placed.unplaced and not (placed.history or known or is_checkpoint):
            self.notes.append("the log has no progress bar and there is no training_args.bin, so no step is known")
            return [entry.values for entry in placed.unplaced]
        if placed.unplaced:
            lines = counted(len(placed.unplaced), "line")
            self.notes.append(f"{lines} of the log fit no step of this run, or several, and are left out")
        last = last_step(known)
        at_last = [entry for entry in known if entry.get("step") == last]
        return [
            entry
            for entry in placed.history
            if last <= entry["step"] <= self.state.get("global_step", math.inf)
            and not (entry["step"] == last and any(_is_same_event(entry, saved) for saved in at_last))
            and not (is_checkpoint and "train_loss" in entry)  # The summary comes after the last checkpoint.
        ]

    def _known_run(self, known: History) -> KnownRun:
        """What the saved files tell about the run, against which the lines of the log get their steps."""
        args = self._args

        def interval(name: str, strategy: Any) -> int | None:
            return as_count(self.state.get(name)) if strategy in ("steps", None) else None

        evaluates = args.get("eval_strategy") or args.get("evaluation_strategy") or "no"
        losses = {as_count(entry.get("step")) or 0: entry["loss"] for entry in known if is_number(entry.get("loss"))}
        return KnownRun(
            step=self.state.get("global_step"),
            logging_steps=interval("logging_steps", args.get("logging_strategy")),
            eval_steps=interval("eval_steps", evaluates),
            logs_first_step=args.get("logging_first_step") is True,
            accumulates=as_count(args.get("gradient_accumulation_steps")) != 1,
            epochs_per_step=self._epochs_per_step,
            resume_steps=self._resume_steps(),
            losses=losses,
        )

    def _resume_steps(self) -> list[int]:
        """The steps of the checkpoints from which the logged attempt can have been resumed."""
        newest = self._previous.get("global_step") or self.state.get("global_step", 0)
        steps = (named_step(other.folder.name) or 0 for other in self._neighbours)
        return [step for step in steps if step <= newest]

    @property
    def _epochs_per_step(self) -> float | None:
        known = (state for state in (self.state, self._previous) if state.get("epoch") and state.get("global_step"))
        rate = next((state["epoch"] / state["global_step"] for state in known), 0)
        return rate if 1e-12 < rate < 1e6 else None

    def _counters(self) -> None:
        """Offer the epoch, the token count and the number of epochs, from the history and the step."""
        step, history = self.state.get("global_step"), self.state.get("log_history") or []
        if step and self._epochs_per_step and as_count(self._args.get("gradient_accumulation_steps")) == 1:
            self.offer("epoch", step * self._epochs_per_step, f"the step, at the pace of {self._previous_name}")
        for entry in reversed(history):
            if entry.get("step") == step:
                self.offer("epoch", entry.get("epoch"), "the last entry of the history")
            if (as_count(entry.get("step")) or 1) > self._previous.get("global_step", 0):
                self.offer(TOKENS, entry.get(TOKENS), f"the history, as of step {entry.get('step', 'unknown')}")
        epoch, max_steps = self.state.get("epoch"), as_count(self.state.get("max_steps"))
        if step and max_steps and epoch and 0 < epoch < 1e12:
            bounds = {math.ceil((epoch + rounding) * max_steps / step) for rounding in (-0.005, 0.005)}
            self.offer("num_train_epochs", bounds.pop() if len(bounds) == 1 else None, "max_steps and the epoch")

    def _best(self, start: dict[str, Any], source: str, since: int) -> None:
        """Offer the best checkpoint, going on from the choice in `start`, which saw the evaluations up to `since`."""
        saved = {named_step(other.folder.name) for other in self._neighbours}
        if self._trainer.is_checkpoint:
            saved.add(self.state.get("global_step"))
        history = [entry for entry in self.state.get("log_history") or [] if last_step([entry]) > since]
        better = better_than(start.get("best_metric"), history, self._args, saved, self._version)
        for name in _BEST:
            self.offer(name, better.get(name), "the evaluations in the history")
            self.offer(name, start.get(name), source)


def has_gap(trainer: TrainerFolder, state: dict[str, Any], last_logged_step: int) -> bool:
    """Whether Trainer logged a line between the end of the history and the checkpoint's step."""
    is_logged = trainer.is_checkpoint and trainer.args.get("logging_strategy") != "no"
    due = last_logged_step + (_number(state.get("logging_steps")) or 1)
    return is_logged and bool(due <= (_number(state.get("global_step")) or 0))


def _number(value: Any) -> Any:
    return value if is_number(value) else None


def _is_same_event(logged: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Whether two entries of one step are the same line. A launcher's log can have more keys than Trainer saved."""
    shared = logged.keys() & saved.keys()
    return shared == logged.keys() or any(
        key == "loss" or key.endswith("_loss") or key.startswith("eval_") for key in shared
    )


def _spacing(history: History) -> int | None:
    """The number of steps between two training entries, if it is always the same."""
    steps = [as_count(entry.get("step")) or 0 for entry in history if "loss" in entry]
    gaps = {later - earlier for earlier, later in pairwise(steps)}
    return gaps.pop() if len(gaps) == 1 and min(gaps) > 0 else None
