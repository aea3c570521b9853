"""What a cure is, and what it may look at."""

import os
from dataclasses import dataclass, field

from ckpt_doctor.analyzer.examination import Examination
from ckpt_doctor.analyzer.weights_only.releases import Release
from ckpt_doctor.converters.outputs import OutputFile
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.folders import Folder
from ckpt_doctor.loaders.formats import Files
from ckpt_doctor.loaders.trainer_fields import Version
from ckpt_doctor.loaders.training_log import TrainingLog


@dataclass(eq=False, repr=False)
class Cure:
    """Changes to one folder, made in this order: `writes`, `removes`, `new_name`."""

    code: str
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


@dataclass(eq=False, repr=False)
class Case:
    """The path under repair, what was found in it, and what the user gave."""

    path: str
    examination: Examination
    files: Files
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

    def findings_in(self, folder: Folder) -> list[Finding]:
        return [finding for finding in self.examination.findings if is_inside(finding.path, folder.path)]

    def permits(self, cure: Cure) -> bool:
        return self.allow_lossy or not cure.loses


def is_inside(path: str, folder: str) -> bool:
    return os.path.commonpath([os.path.abspath(path), os.path.abspath(folder)]) == os.path.abspath(folder)
