"""Keeps the modification time of a folder, by which Trainer picks the checkpoints to delete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, os_failure
from ckpt_doctor.core.io.staging import STAGING_NAME

# The time stands in the name, so one atomic step both records it and is the first change to the folder.
_TIME_NOTE = ".ckpt-doctor-mtime-"


def is_scaffolding(name: str) -> bool:
    """Whether a file or folder is one that a repair makes for itself, and leaves behind only when killed."""
    return name.startswith((_TIME_NOTE, STAGING_NAME))


def modified_ns(folder: Path) -> int:
    """When the folder last changed, not counting a repair that was killed."""
    noted = (note.name.removeprefix(_TIME_NOTE) for note in folder.glob(f"{_TIME_NOTE}*"))
    return min([folder.stat().st_mtime_ns, *(int(text) for text in noted if text.isdecimal() and len(text) < 20)])


@contextmanager
def keeping_time(folder: Path) -> Iterator[None]:
    """Put the folder's time back afterwards. A note in the folder lets the next run do that after a kill."""
    try:
        time = modified_ns(folder)
        (folder / f"{_TIME_NOTE}{time}").touch()
    except OSError as failure:
        raise os_failure(str(folder), failure) from failure
    another_run_needs_notes = False
    try:
        yield
    except CheckpointError as failure:
        another_run_needs_notes = (failure.finding.code, failure.finding.path) == (Code.OUTPUT_BUSY, str(folder))
        raise
    finally:
        with suppress(OSError):  # Only a folder's owner may set its time.
            if not another_run_needs_notes:
                for note in folder.glob(f"{_TIME_NOTE}*"):
                    note.unlink()
            os.utime(folder, ns=(folder.stat().st_atime_ns, time))
