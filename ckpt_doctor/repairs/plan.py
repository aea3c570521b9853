"""Finds the cures for a case, folder by folder. Nothing is written here."""

import os
from collections.abc import Callable
from functools import partial

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.trainer.folder import TrainerFolder, named_step
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.cures.deepspeed import cure_latest, damaged_weights, refill_weights
from ckpt_doctor.repairs.cures.torch_files import cure_torch_file
from ckpt_doctor.repairs.cures.trainer_state.cure import cure_state
from ckpt_doctor.repairs.cures.unfinished_save import finish_save, mark_as_lossy
from ckpt_doctor.repairs.cures.weight_files import cure_index, cure_safetensors, index_name


def plan(case: RepairJob) -> list[Cure]:
    """In the order in which they must be applied: a folder's cures after those of the folders inside it."""
    survey = case.examination.surveys[0]
    files_by_folder: dict[str, list[File]] = {}
    for file in case.examination.files:
        files_by_folder.setdefault(os.path.dirname(file.path) or ".", []).append(file)
    if survey.file is not None and survey.folder is not None:
        files = [file for file in case.examination.files if file.path == survey.file.path]
        own = [c for c in _cures_in(case, survey.folder, files, []) if os.path.basename(c.path) == survey.file.name]
        return own if case.output else [*mark_as_lossy(case, survey.folder, own), *own]
    cures: list[Cure] = []
    for folder in reversed(survey.folders):
        own = _cures_in(case, folder, files_by_folder.get(folder.path, []), cures)
        cures += [*mark_as_lossy(case, folder, own), *own]
        cures += finish_save(case, folder, cures)
    return cures


def _cures_in(case: RepairJob, folder: Folder, files: list[File], planned: list[Cure]) -> list[Cure]:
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


def _state_names(case: RepairJob, folder: Folder, files: list[File]) -> list[str]:
    present = [file.source.name for file in files if file.format == "trainer-state"]
    if present or not case.folders:
        return present
    return [names.TRAINER_STATE] if TrainerFolder(folder, case.files).is_checkpoint or _ended_here(case, folder) else []


def _ended_here(case: RepairJob, folder: Folder) -> bool:
    """Whether the closing `save_state` was meant for this folder: the log shows the run's end, or it has no other."""
    if case.log is None or folder is not case.folders[0]:
        return False
    has_checkpoints = any(named_step(name) is not None for name in folder.folders)
    return not has_checkpoints or any(entry.is_summary for entry in case.log.entries[-5:])
