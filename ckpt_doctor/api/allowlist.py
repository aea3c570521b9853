"""`allowlist`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckpt_doctor.analyzer.examination import files_at
from ckpt_doctor.analyzer.report import SCHEMA_VERSION, FileReport
from ckpt_doctor.analyzer.safety.allowlist.code import python_code
from ckpt_doctor.analyzer.safety.allowlist.entries import choose_entries, is_covered, shortfalls
from ckpt_doctor.analyzer.safety.allowlist.verification import Verification, refuse_wildcards, verify_code
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.analyzer.scanning import require_verify_for
from ckpt_doctor.core.findings import Finding, Severity, misuse
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.text import Strings, as_strings
from ckpt_doctor.loaders.discovery.survey import PathLike, as_paths
from ckpt_doctor.loaders.formats.detection import FileCache

FORMATS = ("python", "context", "json")


@dataclass(frozen=True)
class Allowlist:
    schema_version: int
    torch: str
    torch_source: str
    complete: bool
    """Whether `code` makes every file load."""
    code: str
    names: list[str]
    """What `code` allows, as torch spells it."""
    stand_ins: list[str]
    """Those of `names` that are inert stand-ins."""
    left_out: list[str]
    """Needed, but unknown or dangerous."""
    files: list[FileReport]
    findings: list[Finding]
    verification: Verification | None


def allowlist(
    paths: PathLike | Sequence[PathLike] = ".",
    *,
    torch: str | None = None,
    format: str = "python",
    trust: Strings = (),
    stand_ins: bool = False,
    verify: bool = False,
    python: PathLike | None = None,
    limits: Mapping[str, int] | None = None,
) -> Allowlist:
    """The code to run before `torch.load(path, weights_only=True)`, for every file under `paths`.

    A file that no safe allowlist can help is reported in `findings`, not raised.

    >>> allowlist("out/checkpoint-500/global_step500").names
    ['deepspeed.runtime.fp16.loss_scaler.LossScaler', 'deepspeed.runtime.zero.config.ZeroStageEnum']
    """
    if format not in FORMATS:
        raise misuse("--format", f"there is no format {format!r}", f"the formats are {', '.join(FORMATS)}")
    require_verify_for(python, verify)
    trust = as_strings(trust)
    with applying(limits):
        release, torch_source, findings = choose_release(torch)
        files = files_at(as_paths(paths), FileCache())
        judge = Judge(release, trust)
        entries = choose_entries(files, judge, stand_ins=stand_ins)
        reports = [judge.judge(file)[0] for file in files]
        covered = {file: is_covered(file, entries, judge) for file in files}
        findings += [finding for file in files if not covered[file] for finding in shortfalls(file, entries, judge)]
        code, verification, failed = python_code(entries, release, len(files)), None, False
        if verify:
            refuse_wildcards(entries, files, release, trust, stand_ins=stand_ins)
            promised = [file for file in files if covered[file]]
            verification, outcome = verify_code(code, promised, release, os.fspath(python) if python else None)
            findings += outcome
            failed = any(finding.severity is Severity.ERROR for finding in outcome)
    if format == "context":
        first = next((file.path for file in files if covered[file] and judge.verdict(file).needs), files[0].path)
        code = python_code(entries, release, len(files), around_load_of=first)
    return Allowlist(
        schema_version=SCHEMA_VERSION,
        torch=release.name,
        torch_source=torch_source,
        complete=all(covered.values()) and not failed,
        code=code,
        names=sorted(map(str, entries.allowed)),
        stand_ins=sorted(map(str, entries.stand_ins)),
        left_out=sorted(map(str, entries.untrusted | entries.refused.keys())),
        files=reports,
        findings=findings,
        verification=verification,
    )
