"""`repair`: plan the cures, apply them if asked, and scan the result."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ckpt_doctor.analyzer.examination import examine
from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.analyzer.scanning import scan_examined
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, misuse, refusal
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.text import Strings, as_strings
from ckpt_doctor.frameworks.trainer.folder import parse_version
from ckpt_doctor.loaders.discovery.survey import PathLike, locate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.trainer.fields import Version
from ckpt_doctor.loaders.trainer.log import TrainingLog, read_training_log
from ckpt_doctor.repairs.apply.in_place import Backups, apply_in_place
from ckpt_doctor.repairs.apply.to_copy import apply_to_copy, place_of_copy
from ckpt_doctor.repairs.cure import Cure, RepairJob, preventions
from ckpt_doctor.repairs.places import place_of_input
from ckpt_doctor.repairs.plan import plan
from ckpt_doctor.repairs.resume_point import trainer_resume_path


@dataclass(frozen=True)
class CureReport:
    code: str
    path: str
    action: str
    status: str
    """planned, applied or needs-allow-lossy."""
    sources: dict[str, str]
    """For a rebuilt trainer state: where each field came from."""
    notes: list[str]
    loses: list[str]
    backups: list[str]
    """Names, in the same folder."""


@dataclass(frozen=True)
class RepairReport:
    schema_version: int
    path: str
    output: str | None
    """Where the result lies. None for a plan."""
    cures: list[CureReport]
    remarks: list[str]
    findings: list[Finding]
    """From a scan of the result; for a plan, of the input as it is."""
    resume_from: str | None
    """The newest checkpoint of the run that is whole."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]


def repair(
    path: PathLike,
    *,
    output: PathLike | None = None,
    in_place: bool = False,
    log: PathLike | None = None,
    allow_lossy: bool = False,
    transformers: str | None = None,
    torch: str | None = None,
    trust: Strings = (),
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> RepairReport:
    """Cure a checkpoint, a run or one file so that training can resume.

    Without `output` or `in_place`, it only plans. `log` is the console output of the run.
    """
    if output is not None and in_place:
        raise misuse("--in-place", "it cannot be combined with -o", "give one of the two")
    with applying(limits):
        job = _job(path, output, log, allow_lossy, transformers, torch)
        cures = plan(job)
        if not (cures or job.examination.files):
            raise CheckpointError(job.examination.findings[0])
        permitted = [cure for cure in cures if job.permits(cure)]
        result = job.output
        backups: Backups = {}
        if in_place:
            result, backups = apply_in_place(job, permitted, progress)
        elif job.output is not None:
            apply_to_copy(job, permitted, job.output, progress)
        status = "planned" if result is None else "applied"
        reports = [
            _report(cure, status if job.permits(cure) else "needs-allow-lossy", backups.get(cure, [])) for cure in cures
        ]
        scanned = result or job.path
        files = job.files if result is None else FileCache()
        found = job.examination if result is None else examine([result], files)
        findings = scan_examined(found, files, trust=as_strings(trust), torch=torch).report.findings
        remarks = [*job.remarks, *preventions(cures)]
        return RepairReport(
            SCHEMA_VERSION, job.path, result, reports, remarks, findings, trainer_resume_path(scanned, files)
        )


def _job(
    path: PathLike,
    output: PathLike | None,
    log: PathLike | None,
    allow_lossy: bool,
    transformers: str | None,
    torch: str | None,
) -> RepairJob:
    """Check the arguments, and examine the input."""
    version = _version(transformers)
    judge = Judge(choose_release(torch)[0])
    source = place_of_input(os.fspath(path))
    copy = None if output is None else place_of_copy(source, os.path.expanduser(output))
    files = FileCache()
    examination = examine([source], files)
    if not examination.surveys:
        raise CheckpointError(examination.findings[0])
    return RepairJob(source, examination, files, judge, _log(log), version, copy, allow_lossy)


def _version(flag: str | None) -> Version | None:
    version = parse_version(flag)
    if flag is not None and version is None:
        raise misuse("--transformers", f"{flag!r} is no release", "give it as X.Y, such as 4.38")
    return version


def _log(path: PathLike | None) -> TrainingLog | None:
    if path is None:
        return None
    _, source = locate(os.fspath(path))
    if source is None:
        raise misuse("--log", f"{os.fspath(path)} is a folder", "give the file with the run's console output")
    log = read_training_log(source)
    if not log.entries:
        message = "it has no line as Trainer prints them, such as {'loss': 1.02, 'epoch': 0.5}"
        raise refusal(Code.BAD_LOG, source.path, message, "give the file that has the run's stdout, or leave --log out")
    return log


def _report(cure: Cure, status: str, backups: list[str]) -> CureReport:
    return CureReport(str(cure.code), cure.path, cure.action, status, cure.sources, cure.notes, cure.loses, backups)
