"""Reading for a repair, where a file that could not be read must never count as absent or damaged."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, os_failure
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.trainer.folder import INCOMPLETE_MARK, LOSSES_HEADING, TrainerFolder, parse_version
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.trainer.fields import Version
from ckpt_doctor.loaders.trainer.outline import StateOutline, outline_of
from ckpt_doctor.loaders.trainer.state import read_state_text


def require_read(findings: Iterable[Finding]) -> None:
    """Raise the first finding that says that a file could not be read."""
    for finding in findings:
        if finding.is_about_access:
            raise CheckpointError(finding)


@contextmanager
def ignoring_damage() -> Iterator[None]:
    """Suppress a `CheckpointError` about what a file holds, but not one about reading it."""
    try:
        yield
    except CheckpointError as failure:
        require_read([failure.finding])


class StrictTrainerFolder(TrainerFolder):
    """Raises `CheckpointError` for a file that cannot be read, which a scan would report and pass over."""

    @cached_property
    def state(self) -> StateOutline:
        source = self.folder.files.get(self.state_name)
        return outline_of(source, self.files) if source else StateOutline()

    def read_fields(self) -> dict[str, Any]:
        """The state's fields with the history, which is too large to keep for each checkpoint of a run."""
        source = self.folder.files.get(self.state_name)
        return read_state_text(source).fields if source else {}

    def root(self, name: str) -> Value:
        root = super().root(name)
        if name in self.folder.files:
            require_read(self.files.load(self.folder.files[name]).errors)
        return root

    @cached_property
    def version(self) -> Version | None:
        for name in ("config.json", "generation_config.json"):
            if name not in self.folder.files:
                continue
            with ignoring_damage():
                config = read_json_object(self.folder.files[name], Code.CORRUPT, "")
                if version := parse_version(config.get("transformers_version")):
                    return version
        return None

    @property
    def is_salvaged(self) -> bool:
        return bool(self.recorded_losses)

    @cached_property
    def recorded_losses(self) -> bytes:
        """The list of losses that an earlier repair left, with its heading. Empty if there is none."""
        mark = self.folder.files.get(INCOMPLETE_MARK)
        if mark is None or mark.read(0, min(mark.size, len(LOSSES_HEADING))) != LOSSES_HEADING:
            return b""
        return mark.read(0, mark.size)

    def best_folder(self, recorded: str, step: int | None) -> Folder | None:
        best = super().best_folder(recorded, step)
        if best is None:
            self._require_gone(recorded)
        return best

    def _require_gone(self, recorded: str) -> None:
        """Raise if the best checkpoint was not found only because a place where it could lie cannot be looked at."""
        beside = self.folder.parent.files if self.folder.parent else {}
        try:
            os.stat(recorded)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            if link := beside.get(os.path.basename(recorded.rstrip("/"))):
                link.read(0, 0)  # It raises if the link dangles.
        except OSError as failure:
            # A path from another machine often starts in a folder that is closed to us, such as /root.
            if failure.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                raise os_failure(recorded, failure) from failure
