"""The checkpoint that a repair's report names to resume from."""

import os

from ckpt_doctor.analyzer.resumable import newest_resumable
from ckpt_doctor.core.io.folders import Folder, LocalFolder
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.trainer.folder import TrainerFolder, checkpoints_in, named_step


def resume_point(path: str) -> str | None:
    """The path itself if Trainer can resume from it, else the newest such checkpoint in it or beside it."""
    folder = LocalFolder(path if os.path.isdir(path) else os.path.dirname(path) or ".")
    files = FileCache()
    runs: list[Folder] = []
    if TrainerFolder(folder, files).is_checkpoint or checkpoints_in(folder):
        runs.append(folder)
    if named_step(folder.name) is not None and folder.parent:
        runs.append(folder.parent)
    for run in runs:
        newest = newest_resumable(run, files)[0]
        if newest is not None:
            return newest
    return None
