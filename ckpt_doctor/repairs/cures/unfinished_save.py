"""The marks of a save that did not finish: set by a lossy cure, and cleared once the save is whole."""

import os

from ckpt_doctor.converters.writers.base import SmallFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.trainer.checks import missing_for_resume
from ckpt_doctor.frameworks.trainer.folder import INCOMPLETE_MARK, LOSSES_HEADING, TrainerFolder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.places import finished_name
from ckpt_doctor.repairs.reading import StrictTrainerFolder


def record_losses(job: RepairJob, folder: Folder, cures: list[Cure]) -> None:
    """Have the first lossy cure of a checkpoint begin by writing the list of all its losses.

    Trainer resumes from a checkpoint that lacks tensors with no more than a warning, so it must not look whole.
    """
    lossy = [cure for cure in cures if cure.leaves_holes]
    trainer = StrictTrainerFolder(folder, job.files)
    if not (lossy and job.allow_lossy and trainer.is_checkpoint):
        return
    text = trainer.recorded_losses or LOSSES_HEADING
    for cure in lossy:
        line = f"{os.path.basename(cure.path)}: {listed(cure.loses, 1000)}\n".encode(errors="backslashreplace")
        if line not in text:  # A killed repair may have listed it already.
            text += line
    lossy[0].writes.insert(0, SmallFile(INCOMPLETE_MARK, text))
    lossy[0].notes.append(f"{INCOMPLETE_MARK} lists what is lost, so scan and latest do not take the save for whole")


def finish_save(job: RepairJob, folder: Folder, planned: list[Cure]) -> list[Cure]:
    """Remove the marks of an unfinished save, once all that Trainer would have written is there and sound."""
    trainer = StrictTrainerFolder(folder, job.files)
    mark = folder.files.get(INCOMPLETE_MARK)
    name = finished_name(folder.name)
    is_named_by_user = job.output is not None and folder is job.folders[0]
    needs_renaming = name != folder.name and not is_named_by_user
    if not (needs_renaming or mark) or trainer.is_salvaged:
        return []
    if obstacle := _why_unfinished(job, trainer, planned):
        job.remarks.append(f"{folder.path} stays unfinished: {obstacle}.")
        return []
    cures = []
    if mark:
        cures.append(Cure(Code.UNFINISHED_SAVE, folder, mark.path, "remove it: the save is whole", removes=[mark.name]))
    if needs_renaming and _is_taken(folder, name):
        job.remarks.append(f"{folder.path} keeps its name, because {name} exists too: delete the one you do not want.")
    elif needs_renaming:
        cures.append(Cure(Code.UNFINISHED_SAVE, folder, folder.path, f"rename it to {name}", new_name=name))
    return cures


def _is_taken(folder: Folder, name: str) -> bool:
    """Whether anything but an empty folder has this name beside `folder`."""
    if folder.parent is None:
        return False
    other = folder.parent.folders.get(name)
    if other is None:
        return name in folder.parent.files
    return bool(other.files or other.folders)


def _why_unfinished(job: RepairJob, trainer: TrainerFolder, cures: list[Cure]) -> str:
    """What still stands in the way after the cures, or an empty string."""
    folder = trainer.folder
    missing = missing_for_resume(trainer)
    if names.TRAINER_STATE not in folder.files and folder.join(names.TRAINER_STATE) not in job.cured_by(cures):
        missing.append(names.TRAINER_STATE)
    if missing:
        return f"it lacks {listed(missing)}"
    if left := job.errors_left(folder, cures):
        return f"{os.path.relpath(left[0].path, folder.path)} has an error"
    return ""
