"""What a cure is, and what it may look at."""

import os
from dataclasses import dataclass, field

from ckpt_doctor.analyzer.examination import Examination
from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.trainer.fields import Version
from ckpt_doctor.loaders.trainer.log import TrainingLog


@dataclass(eq=False, repr=False)
class Cure:
    """Changes to one folder, made in this order: `writes`, `removes`, `new_name`."""

    code: Code
    folder: Folder
    path: str
    action: str
    writes: list[OutputFile] = field(default_factory=list)
    removes: list[str] = field(default_factory=list)
    new_name: str = ""
    sources: dict[str, str] = field(default_factory=dict)
    """Where each field of a rebuilt state came from."""
    notes: list[str] = field(default_factory=list)
    loses: list[str] = field(default_factory=list)

    @property
    def paths(self) -> set[str]:
        return {self.folder.join(name) for name in (*(file.name for file in self.writes), *self.removes)}

    @property
    def leaves_holes(self) -> bool:
        """Whether a resume afterwards would go on from something else than what was saved."""
        return bool(self.loses) and self.code != Code.BAD_TRAINER_STATE


@dataclass(eq=False, repr=False)
class RepairJob:
    """The path under repair, what was found in it, and what the user gave."""

    path: str
    examination: Examination
    files: FileCache
    release: Release
    log: TrainingLog | None
    transformers: Version | None
    output: str | None
    allow_lossy: bool
    remarks: list[str] = field(default_factory=list)
    """Why something is not cured."""

    @property
    def folders(self) -> list[Folder]:
        """Empty if the path is a file."""
        return self.examination.surveys[0].folders

    def permits(self, cure: Cure) -> bool:
        return self.allow_lossy or not cure.loses

    def cured_by(self, cures: list[Cure]) -> set[str]:
        return {path for cure in cures if self.permits(cure) and not cure.leaves_holes for path in cure.paths}

    def errors_left(self, folder: Folder, cures: list[Cure]) -> list[Finding]:
        cured = self.cured_by(cures)
        errors = (finding for finding in self.examination.findings if finding.severity is Severity.ERROR)
        return [error for error in errors if is_inside(error.path, folder.path) and error.path not in cured]


def is_inside(path: str, folder: str) -> bool:
    return os.path.commonpath([os.path.abspath(path), os.path.abspath(folder)]) == os.path.abspath(folder)
