"""What a cure is, and what it may look at."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_doctor.analyzer.examination import Examination
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery.names import unsharded_name
from ckpt_doctor.loaders.discovery.survey import Survey
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.trainer.fields import Version
from ckpt_doctor.loaders.trainer.log import TrainingLog
from ckpt_doctor.pickles.nodes import Pickle
from ckpt_doctor.repairs.places import is_inside, is_really_inside

FULL_DISK = "A kill or a full disk cuts a file short. Check the free space and the quota before you resume."


@dataclass(eq=False, repr=False)
class Cure:
    """Changes to one folder, made in this order: `writes`, `removes`, `new_name`."""

    code: Code
    """That of the finding which it answers."""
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
    prevention: str = ""
    """What to change so that the next save is not harmed in the same way."""

    @property
    def names(self) -> list[str]:
        """The files in `folder` that it writes or removes."""
        return [*(file.name for file in self.writes), *self.removes]

    @property
    def paths(self) -> set[str]:
        return {self.folder.join(name) for name in self.names}

    @property
    def leaves_holes(self) -> bool:
        """Whether a resume afterwards would go on from something other than what was saved."""
        return bool(self.loses) and self.code != Code.BAD_TRAINER_STATE


@dataclass(eq=False, repr=False)
class RepairJob:
    """The path under repair, what was found in it, and what the user gave."""

    path: str
    examination: Examination
    files: FileCache
    judge: Judge
    log: TrainingLog | None
    transformers: Version | None
    output: str | None
    """Where the copy goes. None for a plan, and for a repair in place."""
    allow_lossy: bool
    remarks: list[str] = field(default_factory=list)
    """Why something is not cured."""
    pickles_to_keep: set[Pickle] = field(default_factory=set)
    """Those that a rewrite would change. Rank files share their pickle, so it is tried only once."""
    repacked: dict[object, OutputFile | None] = field(default_factory=dict)
    """The files written anew without their secrets, by what they were made from."""

    @property
    def survey(self) -> Survey:
        return self.examination.surveys[0]

    @property
    def folders(self) -> list[Folder]:
        """The path and the folders under it. Empty if the path is a file."""
        return self.survey.folders

    @cached_property
    def paths_with_secrets(self) -> set[str]:
        return {finding.path for finding in self.examination.findings if finding.code == Code.SECRET}

    @cached_property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.examination.findings if finding.severity is Severity.ERROR]

    @cached_property
    def resuming(self) -> set[str]:
        """The paths of the saves that resume without any cure."""
        return {save.path for save in self.examination.saves if save.resumes}

    def may_change(self, folder: Folder) -> bool:
        """Whether cures may go into a folder."""
        return self.output is not None or not self.folders or not self.leads_out(folder)

    def leads_out(self, folder: Folder) -> bool:
        """Whether the folder lies behind a link that leads out of the path, so that it may be another run's."""
        return not is_really_inside(folder.path, self.path)

    def permits(self, cure: Cure) -> bool:
        return self.allow_lossy or not cure.loses

    def cured_by(self, cures: list[Cure]) -> set[str]:
        """The paths that are whole once the permitted cures are applied."""
        return {path for cure in cures if self.permits(cure) and not cure.leaves_holes for path in cure.paths}

    def errors_left(self, folder: Folder, cures: list[Cure]) -> list[Finding]:
        cured = self.cured_by(cures)
        return [
            error
            for error in self.errors
            if is_inside(error.path, folder.path) and cured.isdisjoint(_with_whole_model(error.path))
        ]

    def errors_at(self, paths: Iterable[str]) -> list[Finding]:
        """The errors at these paths, in the order of the paths."""
        by_path: dict[str, list[Finding]] = {os.path.normpath(path): [] for path in paths}
        for error in self.errors:
            if os.path.normpath(error.path) in by_path:
                by_path[os.path.normpath(error.path)].append(error)
        return [error for errors in by_path.values() for error in errors]


def _with_whole_model(path: str) -> set[str]:
    """The path and, for a shard, that of the whole model. Writing that cures each shard, also one that is gone."""
    folder, name = os.path.split(path)
    return {path, os.path.join(folder, unsharded_name(name) or name)}


def preventions(cures: list[Cure]) -> list[str]:
    """What to change so that the harm does not happen again, each once."""
    words = (cure.prevention or (FULL_DISK if cure.code == Code.TRUNCATED else "") for cure in cures)
    return list(dict.fromkeys(filter(None, words)))
