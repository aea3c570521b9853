"""Applies cures where the files lie. At any moment each file is either the old one or the new one."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpt_doctor.core.findings import os_failure
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import LocalFile, changed
from ckpt_doctor.core.io.staging import staged, sync
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.repairs.apply.access import Access, write_privately
from ckpt_doctor.repairs.apply.folder_times import is_scaffolding, keeping_time
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.places import finished_path

Backups = dict[Cure, list[str]]


def apply_in_place(job: RepairJob, cures: list[Cure], progress: Progress | None) -> tuple[str, Backups]:
    """Apply the cures, and return the job's path afterwards and the backups of each cure."""
    _clear_leftovers(job)
    backups = _replace_files(cures, progress) if cures else {}
    path = job.path
    for cure in cures:
        if not cure.new_name:
            continue
        _rename(cure)
        if cure.folder is job.folders[0]:
            path = finished_path(path)
    return path, backups


def _clear_leftovers(job: RepairJob) -> None:
    """Remove what a killed repair left, also where it had applied every cure."""
    assert job.survey.folder is not None
    for folder in job.folders or [job.survey.folder]:
        if any(map(is_scaffolding, [*folder.files, *folder.folders])) and job.may_change(folder):
            with _locked(folder):
                pass


@contextmanager
def _locked(folder: Folder, size: int = 0) -> Iterator[Path]:
    """Lock a folder against other repairs, keep its time, and give a stage in it."""
    with keeping_time(Path(folder.path)), staged(Path(folder.path), size=size) as stage:
        yield stage.folder


def _replace_files(cures: list[Cure], progress: Progress | None) -> Backups:
    """Write all new files, and only then replace the old ones, folder by folder.

    A cure can read a file that another replaces, so all are written first. They wait in the stage of one folder, since
    each lock is an open file and a run can have more checkpoints than a process may open files.
    """
    by_folder: dict[Folder, list[Cure]] = {}
    sizes: dict[Folder, int] = {}
    for cure in cures:
        by_folder.setdefault(cure.folder, []).append(cure)
        sizes[cure.folder] = sizes.get(cure.folder, 0) + sum(output.size for output in cure.writes)
    _require_writable(by_folder)
    largest = max(sizes, key=sizes.__getitem__)
    backups: Backups = {}
    with _locked(largest, sum(sizes.values())) as common_stage:
        written = {folder: common_stage / str(number) for number, folder in enumerate(by_folder)}
        for folder, own in by_folder.items():
            written[folder].mkdir()
            write_privately([output for cure in own for output in cure.writes], written[folder], progress)
        _require_unchanged(cures)
        for folder, own in by_folder.items():
            if folder is largest:
                backups |= {cure: _commit(cure, written[folder]) for cure in own}
                continue
            with _locked(folder) as stage:
                for file in written[folder].iterdir():
                    shutil.move(file, stage)  # It copies if the two folders are on different disks.
                _require_unchanged(own)
                backups |= {cure: _commit(cure, stage) for cure in own}
    return backups


def _require_writable(folders: Iterable[Folder]) -> None:
    """Refuse before the first change, so that one read-only folder does not leave a repair half applied."""
    for folder in folders:
        with _locked(folder):
            pass


def _require_unchanged(cures: list[Cure]) -> None:
    """Refuse if a file to be replaced has changed since the plan, which was made without a lock."""
    for cure in cures:
        for name in cure.names:
            path = cure.folder.join(name)
            now = LocalFile.at(path) if os.path.lexists(path) else None
            if now != cure.folder.files.get(name):
                raise changed(path)


def _commit(cure: Cure, stage: Path) -> list[str]:
    """Move a cure's files from the stage into their places, and return the names of the backups."""
    place = Path(cure.folder.path)
    backups = []
    for output in cure.writes:
        old, new = place / output.name, stage / output.name
        Access.for_file(old).give_to(new)
        sync(new)
        if os.path.lexists(old):
            backups.append(_back_up(old, stage))
        os.replace(new, old)
    for name in cure.removes:
        backups.append(_back_up(place / name, stage))
        (place / name).unlink()
    sync(place)
    return backups


def _back_up(file: Path, stage: Path) -> str:
    """Keep a file as `NAME.bak`, or `NAME.1.bak` and so on, which neither a scan nor Trainer's rotation looks at."""
    backup = file.with_name(f"{file.name}.bak")
    for number in itertools.count(1):
        if not os.path.lexists(backup):
            break
        if os.path.samestat(backup.lstat(), file.lstat()):  # A killed run got this far.
            return backup.name
        backup = file.with_name(f"{file.name}.{number}.bak")
    try:
        os.link(file, backup, follow_symlinks=False)
    except OSError:  # Many FUSE mounts have no hard links.
        copy = Path(shutil.copy2(file, stage / backup.name, follow_symlinks=False))
        Access.of(file).give_to(copy)
        sync(copy)
        os.replace(copy, backup)
    return backup.name


def _rename(cure: Cure) -> None:
    place = Path(os.path.abspath(cure.folder.path))
    try:
        place.rename(place.with_name(cure.new_name))
        sync(place.parent)
    except OSError as failure:
        raise os_failure(cure.folder.path, failure) from failure
