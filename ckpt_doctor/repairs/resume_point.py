"""The checkpoint that a repair's report names to resume from."""

import os

from ckpt_doctor.analyzer.runs import find_resume_point
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder, LocalFolder
from ckpt_doctor.frameworks.loops.registry import loop_of
from ckpt_doctor.frameworks.loops.trainer import TRAINER
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder, checkpoints_in
from ckpt_doctor.loaders.discovery.steps import named_step
from ckpt_doctor.loaders.formats.detection import FileCache


def trainer_resume_path(path: str, files: FileCache) -> str | None:
    """The path itself if Trainer can resume from it, else the newest such checkpoint in it or beside it."""
    folder = LocalFolder(path if os.path.isdir(path) else os.path.dirname(path) or ".")
    runs: list[Folder] = []
    if TrainerFolder(folder, files).is_checkpoint or checkpoints_in(folder):
        runs.append(folder)
    if named_step(folder.name) is not None and folder.parent:
        runs.append(folder.parent)
    for run in runs:
        try:
            chosen = find_resume_point(run, files).chosen
        except CheckpointError:
            return None  # The closing scan reports what could not be read.
        if chosen is not None:
            return chosen.path if loop_of(LocalFolder(chosen.path)) is TRAINER else None
    return None
