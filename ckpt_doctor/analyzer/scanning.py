"""A whole scan: the examination, the verdict on each pickle, and the report of both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.analyzer.advice import with_working_command
from ckpt_doctor.analyzer.choice import nothing_to_examine
from ckpt_doctor.analyzer.coverage.ledger import Coverage
from ckpt_doctor.analyzer.coverage.walk import cover
from ckpt_doctor.analyzer.examination import Examination, examine
from ckpt_doctor.analyzer.report import SCHEMA_VERSION, ModelReport, SaveReport, ScanReport, SkippedReport
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.analyzer.safety.verdict.rules import UNDETERMINED
from ckpt_doctor.analyzer.summary import summary_of
from ckpt_doctor.core.findings import Finding, Severity, misuse
from ckpt_doctor.core.help import Command, Help
from ckpt_doctor.core.io.spool import release_spools
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery.exclusions import Exclusions
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.weights import Reason


class Scan(NamedTuple):
    report: ScanReport
    examination: Examination
    """What the report was made from, which the text needs too."""
    judge: Judge
    coverage: Coverage


def scan_paths(
    paths: list[str],
    *,
    deep: bool,
    trust: Sequence[str],
    torch: str | None,
    progress: Progress | None,
    verify: bool = False,
    python: str | None = None,
    exclude: Sequence[str] = (),
    strict: bool = False,
) -> Scan:
    require_verify_for(python, verify)
    choose_release(torch)  # A wrong flag is refused before any file is read.
    files, excluded = FileCache(), Exclusions(exclude)
    found = examine(paths, files, deep=deep, progress=progress, excluded=excluded)
    coverage = cover(found, files, excluded, strict=strict)
    found = _with_coverage(found, coverage, excluded)
    if verify:
        found = _verified(found, python)
    return scan_examined(found, files, trust=trust, torch=torch, coverage=coverage)


def require_verify_for(python: object, verify: bool) -> None:
    """Refuse `--python` without `--verify`, where it would do nothing."""
    if python is not None and not verify:
        raise misuse("--python", "it names the Python for --verify, which is not given", "add --verify")


def scan_examined(
    found: Examination, files: FileCache, *, trust: Sequence[str], torch: str | None, coverage: Coverage | None = None
) -> Scan:
    """The rest of a scan, for a caller that has the examination already. Without `coverage`, only of checkpoints."""
    coverage = coverage or Coverage()
    release, torch_source, about_release = choose_release(torch)
    judge = Judge(release, trust)
    judged = [judge.judge(file) for file in found.files]
    skipped = list(coverage.skipped)
    parts = set(coverage.parts)
    for file in (*coverage.risk_only, *coverage.parts):
        entry = replace(judge.judge(file)[0], risk_only=True)
        has_risk = entry.verdict == UNDETERMINED or any(each.risk != "known" for each in entry.globals)
        # A program that holds every entry of `files` to a verdict must not trip over what `repair` keeps.
        if has_risk or (file.source.enclosure and file not in parts):
            judged.append((entry, list(judge.risk_findings(file))))
        elif file not in parts:
            skipped.append(SkippedReport(file.path, "judged for risk only, and none was found", could_run_code=False))
    findings = [*found.findings, *(finding for _, each in judged for finding in each)]
    findings = [with_working_command(_without_repair(finding, found), found, files) for finding in findings]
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
        skipped=list(dict.fromkeys(skipped)),
    )
    release_spools()
    return Scan(report, found, judge, coverage)


def _with_coverage(found: Examination, coverage: Coverage, excluded: Exclusions) -> Examination:
    """Add what lies beside the checkpoints, and take out the excluded files that were read as part of a set."""

    def is_kept(path: str) -> bool:
        return not any(excluded.has_file(path, survey.path) for survey in found.surveys if survey.holds(path))

    findings = found.findings
    if excluded:
        findings = [finding for finding in findings if is_kept(finding.path)]
    # A path is not empty if a pickle was found inside one of its archives.
    others = [file.path for file in (*coverage.files, *coverage.risk_only)]
    filled = [nothing_to_examine(survey.path) for survey in found.surveys if any(map(survey.holds, others))]
    findings = [*(finding for finding in findings if finding not in filled), *coverage.findings]
    files = [file for file in found.files if not excluded or is_kept(file.path)]
    return replace(found, files=[*files, *coverage.files], findings=findings)


def _without_repair(finding: Finding, found: Examination) -> Finding:
    """Take away the offer to repair a member of an archive, which `repair` would refuse."""
    offer = finding.help.command
    if not (isinstance(offer, Command) and offer.verb == "repair"):
        return finding
    if any(survey.is_in_archive and survey.holds(finding.path) for survey in found.surveys):
        return replace(finding, help=Help("unpack the archive, and run repair on what comes out"))
    return finding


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
