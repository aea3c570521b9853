"""The marks of a save that did not finish: set after a lossy cure, and cleared once the save is whole."""

import os
from collections.abc import Iterator

from ckpt_doctor.analyzer.checks.trainer import missing_for_resume
from ckpt_doctor.converters.writers.base import SmallFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.trainer.folder import INCOMPLETE_MARK, LOSSES_HEADING, TrainerFolder, named_step
from ckpt_doctor.repairs.cure import Cure, RepairJob


def mark_as_lossy(case: RepairJob, folder: Folder, cures: list[Cure]) -> Iterator[Cure]:
    """Trainer resumes from a checkpoint that lacks tensors with no more than a warning, so it must not look whole."""
    lost = [f"{os.path.basename(cure.path)}: {listed(cure.loses, 1000)}" for cure in cures if cure.leaves_holes]
    if lost and case.allow_lossy and TrainerFolder(folder, case.files).is_checkpoint:
        mark = SmallFile(INCOMPLETE_MARK, LOSSES_HEADING + "\n".join([*lost, ""]).encode(errors="backslashreplace"))
        action = "record what is lost, so that scan and latest do not take the checkpoint for whole"
        yield Cure(Code.UNFINISHED_SAVE, folder, folder.join(INCOMPLETE_MARK), action, [mark])


def finish_save(case: RepairJob, folder: Folder, planned: list[Cure]) -> list[Cure]:
    """A save counts as finished once all that Trainer would have written is there and sound."""
    trainer, mark = TrainerFolder(folder, case.files), folder.files.get(INCOMPLETE_MARK)
    name = folder.name.removeprefix("tmp-")
    is_copied = case.output is not None and folder is case.folders[0]
    renames = name != folder.name and named_step(name) is not None and not is_copied
    if not (renames or mark) or trainer.is_salvaged:
        return []
    if obstacle := _why_unfinished(case, trainer, planned):
        case.remarks.append(f"{folder.path} stays unfinished: {obstacle}.")
        return []
    cures = []
    if mark:
        cures.append(Cure(Code.UNFINISHED_SAVE, folder, mark.path, "remove it: the save is whole", removes=[mark.name]))
    rival = folder.parent.folders.get(name) if folder.parent else None
    if renames and rival and (rival.files or rival.folders):
        case.remarks.append(f"{folder.path} keeps its name, because {name} exists too: delete the one you do not want.")
    elif renames:
        cures.append(Cure(Code.UNFINISHED_SAVE, folder, folder.path, f"rename it to {name}", new_name=name))
    return cures


def _why_unfinished(case: RepairJob, trainer: TrainerFolder, cures: list[Cure]) -> str:
    folder, missing = trainer.folder, missing_for_resume(trainer)
    if names.TRAINER_STATE not in folder.files and folder.join(names.TRAINER_STATE) not in case.cured_by(cures):
        missing.append(names.TRAINER_STATE)
    if missing:
        return f"it lacks {listed(missing)}"
    left = case.errors_left(folder, cures)
    return f"{os.path.relpath(left[0].path, folder.path)} has an error" if left else ""
