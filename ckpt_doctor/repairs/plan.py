"""Finds the cures for a job, folder by folder. Nothing is written here."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder, checkpoints_in
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.registry import HUB_SHARDS
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.cures.deepspeed import cure_latest, damaged_models, refill_weights
from ckpt_doctor.repairs.cures.torch_files import cure_torch_file
from ckpt_doctor.repairs.cures.trainer_state.cure import cure_state
from ckpt_doctor.repairs.cures.unfinished_save import finish_save, record_losses
from ckpt_doctor.repairs.cures.weight_files import cure_index, cure_safetensors, index_name
from ckpt_doctor.repairs.reading import StrictTrainerFolder, require_read

Attempt = tuple[str, Callable[[], Cure | None]]
"""A path, and the function that looks for its cure."""


def plan(job: RepairJob) -> list[Cure]:
    """All cures, in the order in which they must be applied: a folder's come after those of the folders inside it."""
    if job.survey.file is not None and job.survey.folder is not None:
        return _plan_for_file(job, job.survey.folder, job.survey.file.name)
    files_by_folder: dict[str, list[File]] = {}
    for file in job.examination.files:
        files_by_folder.setdefault(os.path.dirname(file.path) or ".", []).append(file)
    cures: list[Cure] = []
    for folder in reversed(job.folders):
        if not job.may_change(folder):
            _remark_on_link(job, folder)
            continue
        with _remarking(job, folder.path):
            own = _cures_in(job, folder, files_by_folder.get(folder.path, []), cures)
            record_losses(job, folder, own)
            cures += own
            cures += finish_save(job, folder, cures)
    return cures


def _plan_for_file(job: RepairJob, folder: Folder, name: str) -> list[Cure]:
    files = [file for file in job.examination.files if file.path == job.path]
    cures = [cure for cure in _cures_in(job, folder, files, []) if os.path.basename(cure.path) == name]
    if job.output is None:
        record_losses(job, folder, cures)
    return cures


def _remark_on_link(job: RepairJob, folder: Folder) -> None:
    if folder.parent is not None and job.may_change(folder.parent):
        job.remarks.append(
            f"{folder.path} is a link that leads out of {job.path}, so it is left alone."
            " To repair what it leads to, give it as PATH."
        )


@contextmanager
def _remarking(job: RepairJob, path: str) -> Iterator[None]:
    """Turn a failure to plan the cure for `path` into a remark, so that the other cures go on."""
    try:
        yield
    except CheckpointError as failure:
        finding = failure.finding
        if finding.is_about_access:
            unread = "it" if finding.path == path else finding.path
            job.remarks.append(f"{path} is left alone, because {unread} could not be read: {finding.message}.")
        else:
            job.remarks.append(f"{path} cannot be cured: {finding.message}.")


def _cures_in(job: RepairJob, folder: Folder, files: list[File], planned: list[Cure]) -> list[Cure]:
    """The cures for the files directly in a folder. Of two that would write one file, the first wins."""
    cures: list[Cure] = []
    for path, find_cure in _attempts(job, folder, files, planned):
        if any(path in cure.paths for cure in cures if job.permits(cure)):
            continue
        with _remarking(job, path):
            cure = find_cure()
            if cure is not None:
                require_read(job.errors_at(cure.paths))
                _note_links(job, cure)
                cures.append(cure)
    return cures


def _note_links(job: RepairJob, cure: Cure) -> None:
    if job.output is None and os.path.islink(cure.path):
        cure.notes.append(f"only the link is replaced: {os.path.realpath(cure.path)} stays as it is")


def _attempts(job: RepairJob, folder: Folder, files: list[File], planned: list[Cure]) -> Iterator[Attempt]:
    if job.folders:
        yield folder.join(LATEST), partial(cure_latest, job, folder, planned)
        for name, members in damaged_models(job, folder):
            yield folder.join(name), partial(refill_weights, job, folder, name, members, planned)
    for file in files:
        if file.format == FileFormat.SAFETENSORS:
            yield file.path, partial(cure_safetensors, job, folder, file)
        elif file.pickles and not FileFormat(file.format).is_distributed:
            yield file.path, partial(cure_torch_file, job, folder, file)
    for candidate in job.survey.candidates:
        if candidate.layout is HUB_SHARDS and candidate.folders == [folder] and (name := index_name(candidate)):
            yield folder.join(name), partial(cure_index, job, candidate, name)
    # The state goes last, as in Trainer's own save: with it, the folder looks finished.
    for name in _state_names(job, folder, files):
        yield folder.join(name), partial(cure_state, job, StrictTrainerFolder(folder, job.files, name))


def _state_names(job: RepairJob, folder: Folder, files: list[File]) -> list[str]:
    """The trainer states that a folder has, or the one that it should have."""
    present = [file.source.name for file in files if file.format == FileFormat.TRAINER_STATE]
    if present or not job.folders:
        return present
    if TrainerFolder(folder, job.files).is_checkpoint or _run_ended_in(job, folder):
        return [names.TRAINER_STATE]
    return []


def _run_ended_in(job: RepairJob, folder: Folder) -> bool:
    """Whether the closing `save_state` was meant for this folder: the log shows the run's end, or it has no other."""
    if job.log is None or folder is not job.folders[0]:
        return False
    return not checkpoints_in(folder) or any(entry.is_summary for entry in job.log.entries[-5:])
