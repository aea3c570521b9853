"""The owner, group and mode of what a repair writes."""

import os
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpt_doctor.converters.stream.run import write_outputs
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.parallel import Progress


class Access(NamedTuple):
    owner: int
    group: int
    mode: int

    @classmethod
    def of(cls, path: Path) -> "Access":
        """That of a file or folder. A link has its own owner, and the mode of its target."""
        status = path.lstat()
        target = path.stat() if path.exists() else status
        return cls(status.st_uid, status.st_gid, stat.S_IMODE(target.st_mode))

    @classmethod
    def for_file(cls, path: Path) -> "Access":
        """That of the file at `path`. If there is none yet, that of most files beside it, else its folder's."""
        if path.exists():
            return cls.of(path)
        beside = Counter(cls.of(other) for other in path.parent.glob("[!.]*") if other.is_file())
        if beside:
            return beside.most_common(1)[0][0]
        folder = cls.of(path.parent)
        return folder._replace(mode=folder.mode & 0o664)

    def give_to(self, path: Path) -> None:
        """Set as much as the user and the file system allow. Only root can give a file away."""
        with suppress(OSError):
            os.chown(path, -1, self.group, follow_symlinks=False)
        with suppress(OSError):
            os.chown(path, self.owner, -1, follow_symlinks=False)
        if path.is_symlink():
            return
        status, mode = path.stat(), self.mode
        if status.st_uid != self.owner:
            mode &= ~stat.S_ISUID
        if status.st_gid != self.group:  # Another group gets only what everyone had.
            mode = mode & ~(stat.S_ISGID | stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
        with suppress(OSError):
            path.chmod(mode)


def write_privately(outputs: Sequence[OutputFile], stage: Path, progress: Progress | None) -> None:
    """Write files that nobody else can open until they are given their access."""
    for output in outputs:
        path = stage / output.name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    write_outputs(outputs, stage, progress=progress)
