"""Finds the cures for a case, folder by folder. Nothing is written here."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from ckpt_doctor.analyzer.checks.trainer import missing_for_resume
from ckpt_doctor.converters.outputs import SmallFile
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders import names
from ckpt_doctor.loaders.file import File
from ckpt_doctor.loaders.trainer_folder import INCOMPLETE_MARK, LOSSES_HEADING, TrainerFolder, named_step
from ckpt_doctor.repairs.cure import Case, Cure
from ckpt_doctor.repairs.deepspeed import cure_latest, damaged_weights, refill_weights
from ckpt_doctor.repairs.torch_files import cure_torch_file
from ckpt_doctor.repairs.trainer_state import cure_state
from ckpt_doctor.repairs.weight_files import cure_index, cure_safetensors, index_name


def plan(case: Case) -> list[Cure]:
    """In the order in which they must be applied: a folder's cures after those of the folders inside it."""
    survey = case.examination.surveys[0]
    files_by_folder: dict[str, list[File]] = {}
    for file in case.examination.files:
        files_by_folder.setdefault(os.path.dirname(file.path) or ".", []).append(file)
    if survey.file is not None and survey.folder is not None:
        files = [file for file in case.examination.files if file.path == survey.file.path]
        own = [c for c in _cures_in(case, survey.folder, files, []) if os.path.basename(c.path) == survey.file.name]
        return own if case.output else [*_mark_as_lossy(case, survey.folder, own), *own]
    cures: list[Cure] = []
    for folder in reversed(survey.folders):
        own = _cures_in(case, folder, files_by_folder.get(folder.path, []), cures)
        cures += [*_mark_as_lossy(case, folder, own), *own]
        cures += _finish_save(case, folder, cures)
    return cures


def _cures_in(case: Case, folder: Folder, files: list[File], planned: list[Cure]) -> list[Cure]:
    cures: list[Cure] = []

    def attempt(path: str, find: Callable[[], Cure | None]) -> None:
        try:
            if not any(path in cure.paths for cure in cures if case.permits(cure)) and (cure := find()):
                cures.append(cure)
        except CheckpointError as failure:
            case.remarks.append(f"{path} cannot be cured: {failure.finding.message}.")

    if case.folders:
        attempt(folder.join("latest"), partial(cure_latest, case, folder, planned))
        for name, members in damaged_weights(case, folder):
            attempt(folder.join(name), partial(refill_weights, case, folder, name, members, planned))
    for file in files:
        if file.format == "safetensors":
            attempt(file.path, partial(cure_safetensors, case, folder, file))
        elif file.pickles and not file.format.startswith("dcp"):
            attempt(file.path, partial(cure_torch_file, case, folder, file))
    for candidate in case.examination.surveys[0].candidates:
        if candidate.layout == "hub-shards" and candidate.folders == [folder] and (name := index_name(candidate)):
            attempt(folder.join(name), partial(cure_index, case, candidate, name))
    # The state goes last, as in Trainer's own save: with it, the folder looks finished.
    for name in _state_names(case, folder, files):
        attempt(folder.join(name), partial(cure_state, case, TrainerFolder(folder, case.files, name)))
    return cures


def _state_names(case: Case, folder: Folder, files: list[File]) -> list[str]:
    present = [file.source.name for file in files if file.format == "trainer-state"]
    if present or not case.folders:
        return present
    return [names.TRAINER_STATE] if TrainerFolder(folder, case.files).is_checkpoint or _ended_here(case, folder) else []


def _ended_here(case: Case, folder: Folder) -> bool:
    """Whether the closing `save_state` was meant for this folder: the log shows the run's end, or it has no other."""
    if case.log is None or folder is not case.folders[0]:
        return False
    has_checkpoints = any(named_step(name) is not None for name in folder.folders)
    return not has_checkpoints or any(entry.is_summary for entry in case.log.entries[-5:])


def _mark_as_lossy(case: Case, folder: Folder, cures: list[Cure]) -> Iterator[Cure]:
    """Trainer resumes from a checkpoint that lacks tensors with no more than a warning, so it must not look whole."""
    lost = [f"{os.path.basename(cure.path)}: {listed(cure.loses, 1000)}" for cure in cures if cure.leaves_holes]
    if lost and case.allow_lossy and TrainerFolder(folder, case.files).is_checkpoint:
        mark = SmallFile(INCOMPLETE_MARK, LOSSES_HEADING + "\n".join([*lost, ""]).encode(errors="backslashreplace"))
        action = "record what is lost, so that scan and latest do not take the checkpoint for whole"
        yield Cure("unfinished-save", folder, folder.join(INCOMPLETE_MARK), action, [mark])


def _finish_save(case: Case, folder: Folder, planned: list[Cure]) -> list[Cure]:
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
        cures.append(Cure("unfinished-save", folder, mark.path, "remove it: the save is whole", removes=[mark.name]))
    rival = folder.parent.folders.get(name) if folder.parent else None
    if renames and rival and (rival.files or rival.folders):
        case.remarks.append(f"{folder.path} keeps its name, because {name} exists too: delete the one you do not want.")
    elif renames:
        cures.append(Cure("unfinished-save", folder, folder.path, f"rename it to {name}", new_name=name))
    return cures


def _why_unfinished(case: Case, trainer: TrainerFolder, cures: list[Cure]) -> str:
    folder, missing = trainer.folder, missing_for_resume(trainer)
    if names.TRAINER_STATE not in folder.files and folder.join(names.TRAINER_STATE) not in case.cured_by(cures):
        missing.append(names.TRAINER_STATE)
    if missing:
        return f"it lacks {listed(missing)}"
    left = case.errors_left(folder, cures)
    return f"{os.path.relpath(left[0].path, folder.path)} has an error" if left else ""
