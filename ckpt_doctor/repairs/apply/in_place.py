"""Applies cures where the files lie. At any moment each file is either the old one or the new one."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckpt_doctor.converters.stream.run import write_outputs
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, os_failure
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import LocalFile, changed
from ckpt_doctor.core.io.staging import STAGING_NAME, staged, sync
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.repairs.cure import Cure

# The time stands in the name, so one atomic step both records it and is the first change to the folder.
_TIME_NOTE = ".ckpt-doctor-mtime-"


def apply_in_place(cures: list[Cure], examined: list[Folder], progress: Progress | None) -> dict[Cure, list[str]]:
    """Returns each cure's backups. All new files are written before the first old one is replaced."""
    touched = [cure.folder for cure in cures] + [folder for folder in examined if _was_interrupted(folder)]
    with ExitStack() as stack:
        stages = {}
        for folder in dict.fromkeys(touched):
            outputs = [output for cure in cures if cure.folder is folder for output in cure.writes]
            stack.enter_context(_keeping_time(folder))
            stages[folder] = stack.enter_context(staged(Path(folder.path), size=sum(o.size for o in outputs))).folder
            write_outputs(outputs, stages[folder], progress=progress)
        for cure in cures:
            _require_unchanged(cure)
        backups = {cure: _commit(cure, stages[cure.folder]) for cure in cures}
    for cure in cures:
        if cure.new_name:
            _rename(cure)
    return backups


def _was_interrupted(folder: Folder) -> bool:
    return STAGING_NAME in folder.folders or any(name.startswith(_TIME_NOTE) for name in folder.files)


def modified_ns(folder: Path) -> int:
    """When the folder last changed, not counting a repair that was killed."""
    noted = (note.name.removeprefix(_TIME_NOTE) for note in folder.glob(f"{_TIME_NOTE}*"))
    return min([folder.stat().st_mtime_ns, *(int(text) for text in noted if text.isdecimal() and len(text) < 20)])


def is_scaffolding(name: str) -> bool:
    return name.startswith((_TIME_NOTE, STAGING_NAME))


@contextmanager
def _keeping_time(folder: Folder) -> Iterator[None]:
    """Trainer deletes the checkpoints whose folders are oldest, so a repaired one must not look new."""
    place = Path(folder.path)
    try:
        time = modified_ns(place)
        (place / f"{_TIME_NOTE}{time}").touch()
    except OSError as failure:
        raise os_failure(folder.path, failure) from failure
    is_ours = True
    try:
        yield
    except CheckpointError as failure:
        is_ours = (failure.finding.code, failure.finding.path) != (Code.OUTPUT_BUSY, str(place))
        raise
    finally:
        with suppress(OSError):  # Only a folder's owner may set its time.
            for note in place.glob(f"{_TIME_NOTE}*") if is_ours else ():
                note.unlink()
            os.utime(place, ns=(place.stat().st_atime_ns, time))


def _require_unchanged(cure: Cure) -> None:
    """The plan was made before the lock was taken."""
    for name in (*(output.name for output in cure.writes), *cure.removes):
        path = cure.folder.join(name)
        if cure.folder.files.get(name) != (LocalFile.at(path) if os.path.lexists(path) else None):
            raise changed(path)


def _commit(cure: Cure, stage: Path) -> list[str]:
    place = Path(cure.folder.path)
    backups = []
    for output in cure.writes:
        old, new = place / output.name, stage / output.name
        if old.exists():
            shutil.copymode(old, new)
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
    """`NAME.bak`, then `NAME.1.bak`: files, which neither a scan nor Trainer's rotation looks at."""
    for number in itertools.count():
        backup = file.with_name(f"{file.name}{f'.{number}' if number else ''}.bak")
        if not os.path.lexists(backup):
            break
        if os.path.samestat(backup.lstat(), file.lstat()):  # A killed run got this far.
            return backup.name
    try:
        os.link(file, backup, follow_symlinks=False)
    except OSError:  # Many FUSE mounts have no hard links.
        copy = shutil.copy2(file, stage / backup.name, follow_symlinks=False)
        sync(Path(copy))
        os.replace(copy, backup)
    return backup.name


def _rename(cure: Cure) -> None:
    place = Path(os.path.abspath(cure.folder.path))
    try:
        place.rename(place.with_name(cure.new_name))
        sync(place.parent)
    except OSError as failure:
        raise os_failure(cure.folder.path, failure) from failure
