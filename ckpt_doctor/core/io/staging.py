"""Atomic output: write in a hidden folder beside the place, sync, then rename."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, os_failure, refusal
from ckpt_doctor.core.text import human_bytes

STAGING_NAME = ".ckpt-doctor-partial"


class Stage:
    """Write under `folder`, then call one of the commits."""

    def __init__(self, folder: Path, destination: Path) -> None:
        self.folder = folder
        self.destination = destination

    def commit_file(self) -> None:
        """The destination is one file, staged under its own name."""
        self._move(self.destination.name, self.destination.parent)
        sync(self.destination.parent)

    def commit_first(self, name: str) -> None:
        """Move one staged file into the destination folder, ahead of the others."""
        self._move(name, self.destination)
        sync(self.destination)

    def commit_folder(self, *, last: Iterable[str] = (), before: Iterable[str] = (), after: Iterable[str] = ()) -> None:
        """Move all that was staged, the names in `last` last; `before` and `after` are old files to remove then."""
        staged = sorted(self.folder.rglob("*"))
        for path in staged:
            sync(path)
        if not self.destination.exists():
            sync(self.folder)
            self.folder.rename(self.destination)
            sync(self.destination.parent)
            return
        self._remove(before)
        names = [str(path.relative_to(self.folder)) for path in staged if path.is_symlink() or not path.is_dir()]
        final = [name for name in last if name in names]
        for group in ([name for name in names if name not in final], final):
            for name in group:
                self._move(name, self.destination)
            for folder in {(self.destination / name).parent for name in group}:
                sync(folder)
        self._remove(name for name in after if name not in names)

    def _move(self, name: str, into: Path) -> None:
        sync(self.folder / name)
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(self.folder / name, into / name)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.destination / name).unlink(missing_ok=True)
        sync(self.destination)


@contextmanager
def staged(destination: Path, *, size: int = 0) -> Iterator[Stage]:
    """Lock the destination and stage for it. Whatever is not committed is removed, by the next run after a kill."""
    beside = destination.parent / f"{STAGING_NAME}-{destination.name}"
    # Inside an existing folder, which may be a mount point or lie in a folder that we cannot write to.
    area = destination / STAGING_NAME if destination.is_dir() else beside
    created = [folder for folder in area.parents if not folder.exists()]
    try:
        if area != beside and beside.exists():
            with _locked(beside, destination):
                pass  # Removes what a run left that started before the folder was there.
        with _locked(area, destination):
            _remove_stages(area)
            # A Dask worker can outlive its run. It must not find the next run's files under the paths that it knows.
            own = area / f"files-{os.urandom(8).hex()}"
            own.mkdir()
            _require_space(area, size, destination)
            yield Stage(own, destination)
    except OSError as failure:
        raise os_failure(str(destination), failure) from failure
    finally:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def _locked(area: Path, destination: Path) -> Iterator[None]:
    """Hold the lock of a staging area, and remove the area afterwards."""
    was_there = area.exists()
    area.mkdir(parents=True, exist_ok=True)
    with open(area / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run before us may have removed this file between our open and our lock.
            if not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                raise _busy(area, destination)
        except OSError as failure:
            # Lustre is often mounted without locks. There the staging folder itself is the lock.
            if was_there or failure.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise _busy(area, destination) from failure
        try:
            yield
        finally:
            _remove_stages(area)
            os.unlink(lock.name)
            lock.close()  # NFS keeps a file that is open, and with it the folder.
            with suppress(OSError):
                area.rmdir()


def _remove_stages(area: Path) -> None:
    for stage in area.glob("files*"):
        shutil.rmtree(stage, ignore_errors=True)


def _busy(area: Path, destination: Path) -> CheckpointError:
    help = f"wait for it or choose another output; if none is running, delete {area}"
    return refusal(Code.OUTPUT_BUSY, str(destination), "another run is writing this output", help)


def _require_space(area: Path, size: int, destination: Path) -> None:
    usage = shutil.disk_usage(area)
    if usage.total and size > usage.free:  # Some FUSE mounts report no size at all.
        message = f"the output needs {human_bytes(size)}, and {human_bytes(usage.free)} are free"
        raise refusal(Code.OVER_LIMIT, str(destination), message, "free some space, or write to another disk with -o")


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if path.is_symlink():
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as failure:
        if failure.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
