"""A whole scan: the examination, the verdict on each pickle, and the report of both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.analyzer.advice import with_working_command
from ckpt_doctor.analyzer.examination import Examination, examine
from ckpt_doctor.analyzer.report import SCHEMA_VERSION, ModelReport, SaveReport, ScanReport
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.analyzer.summary import summary_of
from ckpt_doctor.core.findings import Finding, Severity, misuse
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.weights import Reason


class Scan(NamedTuple):
    report: ScanReport
    examination: Examination
    """What the report was made from, which the text needs too."""
    judge: Judge


def scan_paths(
    paths: list[str],
    *,
    deep: bool,
    trust: Sequence[str],
    torch: str | None,
    progress: Progress | None,
    verify: bool = False,
    python: str | None = None,
) -> Scan:
    if python is not None and not verify:
        raise misuse("--python", "it names the Python for --verify, which is not given", "add --verify")
    choose_release(torch)  # A wrong flag is refused before any file is read.
    files = FileCache()
    found = examine(paths, files, deep=deep, progress=progress)
    if verify:
        found = _verified(found, python)
    return scan_examined(found, files, trust=trust, torch=torch)


def scan_examined(found: Examination, files: FileCache, *, trust: Sequence[str], torch: str | None) -> Scan:
    """The rest of a scan, for a caller that has the examination already."""
    release, torch_source, about_release = choose_release(torch)
    judge = Judge(release, trust)
    judged = [judge.judge(file) for file in found.files]
    findings = [*found.findings, *(finding for _, each in judged for finding in each)]
    findings = [with_working_command(finding, found, files) for finding in findings]
    findings += [*filter(None, map(_note_on_choice, found.checkpoints)), *about_release]
    report = ScanReport(
        SCHEMA_VERSION,
        release.name,
        torch_source,
        checkpoints=[summary_of(checkpoint, files) for checkpoint in found.checkpoints],
        files=[file for file, _ in judged],
        findings=sorted(dict.fromkeys(findings), key=lambda finding: list(Severity).index(finding.severity)),
        models=[ModelReport(each.path, each.library, each.architecture, each.loads) for each in found.models],
        saves=[
            SaveReport(each.path, each.loop.name, each.step, each.resume.world_size, each.resumes, each.diverged)
            for each in found.saves
        ],
    )
    return Scan(report, found, judge)


def _verified(found: Examination, python: str | None) -> Examination:
    from ckpt_doctor.analyzer.checks.verify import verify_models  # It brings subprocess.
    from ckpt_doctor.analyzer.safety.allowlist.verification import users_python

    models, findings = verify_models(found.models, python or users_python())
    return replace(found, models=models, findings=[*found.findings, *findings])


def _note_on_choice(checkpoint: Checkpoint) -> Finding | None:
    """A note on several sets of weights. They are no fault, but `convert` will ask which."""
    if checkpoint.no_weights and checkpoint.lacks_weights(Reason.SEVERAL):
        return replace(checkpoint.no_weights.finding, severity=Severity.NOTE)
    return None
