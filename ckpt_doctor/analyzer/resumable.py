"""The newest checkpoint of a run that training can go on from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckpt_doctor.analyzer.checks.trainer import missing_for_resume
from ckpt_doctor.analyzer.examination import Examination, examine
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.registry import set_of
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.optimizer_state import has_optimizer_state
from ckpt_doctor.loaders.trainer.folder import TrainerFolder, checkpoints_in

_NO_OPTIMIZER = "it holds no optimizer state"


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class _Judged:
    path: str
    step: int | None
    obstacle: str


def newest_resumable(run: Folder, files: FileCache) -> tuple[str | None, int | None, list[Skipped]]:
    """Its path and step, and the newer checkpoints that were passed over."""
    skipped: list[Skipped] = []
    for judged in _newest_first(run, files):
        if not judged.obstacle:
            return judged.path, judged.step, skipped
        skipped.append(Skipped(judged.path, judged.obstacle))
    return None, None, skipped


def _newest_first(run: Folder, files: FileCache) -> Iterator[_Judged]:
    """Trainer's are examined only until one is whole. Others have to be opened to tell their order."""
    folders = checkpoints_in(run) or ([run] if TrainerFolder(run, files).is_checkpoint else [])
    if folders:
        return (_judge_trainers(TrainerFolder(folder, files)) for folder in reversed(folders))
    paths = [folder.path for name, folder in run.folders.items() if not names.is_ignored_folder(name)]
    paths += [
        file.path
        for name, file in run.files.items()
        if names.CHECKPOINT_FILE.fullmatch(name) and not (names.is_ignored_file(name) or set_of(name))
    ]
    judged = [each for path in paths if (each := _judge_other(path, files))]
    return iter(sorted(judged, key=lambda each: (each.step or 0, each.path), reverse=True))


def _damage(examination: Examination) -> str:
    """The first finding that spoils the save, in words. Empty if there is none."""
    for finding in examination.findings:
        if finding.spoils_save:
            return f"{finding.path.rpartition('/')[2]}: {finding.message}"
    return ""


def _judge_trainers(trainer: TrainerFolder) -> _Judged:
    try:
        obstacle = _trainers_obstacle(trainer)
    except CheckpointError as failure:  # It may have been rotated away since the run was listed.
        return _Judged(trainer.folder.path, None, failure.finding.message)
    return _Judged(trainer.folder.path, trainer.step, obstacle)


def _trainers_obstacle(trainer: TrainerFolder) -> str:
    if damage := _damage(examine([trainer.folder.path], trainer.files)):
        return damage
    if trainer.args.get("save_only_model") is True:
        return f"{_NO_OPTIMIZER}: it was saved with save_only_model"
    needed = [names.TRAINER_STATE, *(["latest"] if trainer.tags else [])]
    missing = missing_for_resume(trainer) + [name for name in needed if name not in trainer.folder.files]
    return f"it lacks {', '.join(missing)}" if missing else ""


def _judge_other(path: str, files: FileCache) -> _Judged | None:
    """None for what is no checkpoint, or tells no step."""
    try:
        examination = examine([path], files)
    except CheckpointError:
        return None
    steps = [checkpoint.step for checkpoint in examination.checkpoints if checkpoint.step is not None]
    steps = steps or [int(number) for number in re.findall("[0-9]{1,18}", path.rpartition("/")[2])[-1:]]
    if not examination.files or not steps or names.STATE_FILE.fullmatch(path.rpartition("/")[2]):
        return None
    if damage := _damage(examination):
        return _Judged(path, max(steps), damage)
    return _Judged(
        path, max(steps), "" if has_optimizer_state(examination.files, examination.checkpoints) else _NO_OPTIMIZER
    )
