"""A Trainer callback that keeps the state writable and examines each checkpoint."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ckpt_doctor.api.sanitize import sanitize
from ckpt_doctor.api.scan import scan
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.staging import staged
from ckpt_doctor.core.text import printable

logger = logging.getLogger("ckpt_doctor")


class DoctorCallback:
    """Give it to the Trainer of every rank: `Trainer(..., callbacks=[DoctorCallback()])`.

    What a scan of each new checkpoint finds goes to the `ckpt_doctor` logger and to `findings`, on the process that
    saves; training goes on. With `deep`, the scan also reads every byte, for CRCs, NaN and infinity.

    It also warns at the step at which the weights become NaN. With `stop_on_divergence`, the run then ends on all ranks
    without another save, so that rotation deletes no good checkpoint.
    """

    def __init__(self, *, deep: bool = False, stop_on_divergence: bool = False) -> None:
        self.deep, self.stop_on_divergence = deep, stop_on_divergence
        self.findings: list[Finding] = []
        self._has_diverged = False

    def __getattr__(self, name: str) -> Callable[..., None]:
        # Stands in for the base class TrainerCallback, whose import takes seconds, with the events of any release.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _guard(state)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _guard(state)  # Each call of train() makes or loads a new state.
        self._has_diverged = False

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        from ckpt_doctor.training.live_divergence import has_diverged  # It brings torch.

        if not self._has_diverged and model is not None and has_diverged(model, args.device):
            self._has_diverged = True
            if args.should_save:
                self._record(self._divergence(args, state))
        self._stop_if_diverged(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_if_diverged(control)  # Trainer ends the epoch on its way out, which may ask for a save.

    def _stop_if_diverged(self, control: Any) -> None:
        if self._has_diverged and self.stop_on_divergence:
            control.should_training_stop = True
            control.should_save = control.should_evaluate = False

    def _divergence(self, args: Any, state: Any) -> Finding:
        message = f"the weights became NaN or infinite at step {state.global_step}"
        if self.stop_on_divergence:
            message += ", so the run stops without saving"
            words = "find the checkpoint to resume from"
        else:
            words = "stop the run before its last good checkpoint is rotated away, and find that"
        return error(Code.DIVERGED, args.output_dir, message, Help(words, command("latest", args.output_dir)))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _guard(state)
        # Not left for the save: a tensor may change in place, and keeps its autograd graph alive meanwhile.
        if state.log_history:
            sanitize(state.log_history[-1], in_place=True)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        import torch.distributed as distributed

        if distributed.is_available() and distributed.is_initialized():
            distributed.barrier()  # Other ranks may still be writing their files.
        # A hyperparameter search saves under a folder that callbacks are not told.
        if not args.should_save or state.is_hyper_param_search:
            return
        for finding in self._examine(Path(args.output_dir, f"checkpoint-{state.global_step}")):
            if not (args.save_on_each_node and finding.code == Code.MISSING_FILE):  # The rest is on other nodes.
                self._record(finding)

    def _examine(self, checkpoint: Path) -> list[Finding]:
        try:
            # This very process wrote the pickles, so the classes that they name are the user's own.
            return scan(checkpoint, deep=self.deep, trust=["*"]).findings
        except CheckpointError as failure:
            return [failure.finding]

    def _record(self, finding: Finding) -> None:
        is_new = all(finding.code != earlier.code for earlier in self.findings)
        self.findings.append(finding)
        line = printable(f"{finding.severity}[{finding.code}]: {finding.path}: {finding.message}; {finding.help}")
        if finding.severity is Severity.ERROR:
            logger.error("%s", line)
        elif finding.severity is Severity.WARNING and is_new and finding.code != Code.NEEDS_ALLOWLIST:
            logger.warning("%s", line)  # Once, as most hold for a whole run. Every training_args.bin needs a list.


def _guard(state: Any) -> None:
    """Take over the writing of the state: no event comes just before a save, or before `Trainer.save_state()`."""
    state.save_to_json = partial(_save_state, state)


def _save_state(state: Any, json_path: str) -> None:
    text = json.dumps(sanitize(state), indent=2, sort_keys=True)
    path = Path(json_path)
    with staged(path) as stage:
        (stage.folder / path.name).write_text(f"{text}\n", encoding="utf-8")
        stage.commit_file()
