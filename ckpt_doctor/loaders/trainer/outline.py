"""A Trainer state without its history, which is nearly all of its bytes and which every checkpoint repeats."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckpt_doctor.core.findings import CheckpointError, Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.discovery.names import TRAINER_STATE
from ckpt_doctor.loaders.discovery.steps import named_step
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.trainer.fields import FIELDS
from ckpt_doctor.loaders.trainer.history import last_logged, last_step, onset_of_divergence
from ckpt_doctor.loaders.trainer.state import StateText, read_state_text, state_findings


@dataclass
class StateOutline(StateText):
    """Its `log_history` is left empty, if that is sound."""

    findings: list[Finding] = field(default_factory=list)
    last_logged_step: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    """That of the state's own step, if the model was evaluated then."""
    onset_of_divergence: str | None = None

    def step(self, folder_name: str) -> int | None:
        """The recorded step or, failing that, the one in the name that Trainer gave the folder."""
        step = self.fields.get("global_step")
        return step if FIELDS["global_step"].kind.accepts(step) else named_step(folder_name)


def outline_of(source: Source, files: FileCache) -> StateOutline:
    """Parses the file only once. Raises `CheckpointError` if it cannot be read."""
    return files.derived(source, _read_outline)


def _read_outline(source: Source) -> StateOutline:
    text = read_state_text(source)
    history = text.fields.get("log_history")
    is_sound = bool(history) and FIELDS["log_history"].kind.accepts(history)
    entries = text.fields["log_history"] if is_sound else []
    return StateOutline(
        **vars(replace(text, fields=text.fields | {"log_history": []}) if is_sound else text),
        findings=list(state_findings(text, source.path)),
        last_logged_step=last_step(entries[-1:]),
        loss=last_logged(entries, "loss"),
        eval_loss=last_logged(entries, "eval_loss", at=text.fields.get("global_step")),
        onset_of_divergence=onset_of_divergence(entries),
    )


def outlined_file(source: Source, files: FileCache) -> File:
    """A state as a `File` that keeps nothing in memory. Asking for its root reads the file again."""
    try:
        outline = outline_of(source, files)
    except CheckpointError as failure:
        return File(source, FileFormat.TRAINER_STATE, [failure.finding])
    if not outline.is_whole:
        return File(source, FileFormat.TRAINER_STATE, outline.findings)
    return File(source, FileFormat.TRAINER_STATE, outline.findings, get_root=lambda: read_state_text(source).fields)


def recorded_step(folder: Folder, files: FileCache) -> int | None:
    """The step that the state in a folder records or, failing that, the one in the name that Trainer gave it."""
    with suppress(CheckpointError):
        if TRAINER_STATE in folder.files:
            return outline_of(folder.files[TRAINER_STATE], files).step(folder.name)
    return named_step(folder.name)
