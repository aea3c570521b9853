"""`latest`: the checkpoint to resume from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.analyzer.runs import ResumePoint, find_resume_point
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, misuse, refusal
from ckpt_doctor.core.io.sources import absolute
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.text import is_url
from ckpt_doctor.loaders.discovery.survey import PathLike, locate
from ckpt_doctor.loaders.formats.containers.folder import ArchiveFolder
from ckpt_doctor.loaders.formats.detection import FileCache


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class LatestReport:
    schema_version: int
    path: str | None
    """None if no checkpoint can be resumed, which `resume_from_checkpoint` takes for a fresh start."""
    step: int | None
    skipped: list[Skipped]
    """The newer checkpoints, each with what is wrong."""


def latest(run: PathLike = ".", *, deep: bool = False, limits: Mapping[str, int] | None = None) -> LatestReport:
    """The newest checkpoint in the folder `run` that resumes and has not diverged. `deep` reads all its values.

    A folder that does not exist yet has none. Raises `CheckpointError` if that cannot be told, as after an I/O error,
    so that a job never starts afresh by mistake.
    """
    return report_of(resume_point(run, deep=deep, limits=limits))


def resume_point(run: PathLike, *, deep: bool, limits: Mapping[str, int] | None) -> ResumePoint:
    """As `latest`, with the findings behind the answer."""
    path = os.fspath(run)
    if not path:
        raise misuse("RUN", "it is empty, as a variable that is not set would be", "give the run's folder")
    if not is_url(path):
        absolute(os.path.expanduser(path))  # Raises in a deleted working directory, where any run would seem absent.
    with applying(limits):
        try:
            folder, file = locate(path)
        except CheckpointError as failure:
            if failure.finding.code == Code.MISSING_FILE and _may_be_made(path):
                return ResumePoint(None, [])
            raise
        if file is not None or folder is None or isinstance(folder, ArchiveFolder):
            help = "give the folder that holds the run's checkpoints"
            raise refusal(Code.NOT_A_CHECKPOINT, file.path if file else path, "it is a file, not a run", help)
        return find_resume_point(folder, FileCache(), deep=deep)


def report_of(point: ResumePoint) -> LatestReport:
    skipped = [Skipped(each.path, reason_of(each.obstacles[0], each.path)) for each in point.skipped]
    if point.chosen is None:
        return LatestReport(SCHEMA_VERSION, None, None, skipped)
    return LatestReport(SCHEMA_VERSION, point.chosen.path, point.chosen.step, skipped)


def reason_of(finding: Finding, save: str) -> str:
    """A finding's message, after the name of its file unless that is the save itself."""
    return finding.message if finding.path == save else f"{finding.path.rpartition('/')[2]}: {finding.message}"


def _may_be_made(path: str) -> bool:
    """Whether a run could still create the folder. Not below a file, nor behind a link to an unmounted disk."""
    given = Path(os.path.expanduser(path))
    return not any(os.path.lexists(each) and not each.is_dir() for each in (given, *given.parents))
