"""Findings that the user has accepted. They stay in the report, marked, and fail nothing.

Waivers come only from the caller's arguments. Nothing in the scanned tree is ever read for one.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckpt_doctor.analyzer.choice import nothing_to_examine
from ckpt_doctor.analyzer.report import FileReport, GlobalReport
from ckpt_doctor.analyzer.scanning import Scan
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, misuse
from ckpt_doctor.core.text import is_url

# Their messages name the tensors, fields or files at fault, so another message is another fault.
_NAMED_IN_THE_MESSAGE = frozenset(
    {
        Code.BAD_INDEX,
        Code.DIVERGED,
        Code.HOLLOW_WEIGHTS,
        Code.MISSING_FILE,
        Code.MISSING_RESUME_STATE,
        Code.MODEL_MISMATCH,
        Code.NON_FINITE,
        Code.PARTIAL_WEIGHTS,
        Code.SECRET,
    }
)
_RISKS = {
    Code.DANGEROUS_GLOBAL: ("dangerous",),
    Code.UNKNOWN_GLOBAL: ("unknown",),
    Code.UNDETERMINED: ("dangerous", "unknown"),
}
_WRITE_ONE = "write one with scan --json"
Baseline = Mapping[tuple[str, str], set[str]]
"""The names that an earlier report's findings are about, by their code and absolute path."""


class Waivers(NamedTuple):
    codes: frozenset[str]
    baseline: Baseline
    allow_empty: bool

    @classmethod
    def of(cls, ignore: Sequence[str], baseline: str | None, allow_empty: bool) -> "Waivers":
        """Check the arguments and read the baseline, so that a mistake shows before a long scan."""
        for code in ignore:
            _require_code(code)
        return cls(frozenset(ignore), {} if baseline is None else _read_baseline(baseline), allow_empty)

    def applied_to(self, scan: Scan) -> Scan:
        """The same scan, with each finding that is covered marked as waived."""
        files = {file.path: file for file in scan.report.files}
        findings = [
            replace(finding, waived=True) if self._covers(finding, files.get(finding.path), scan) else finding
            for finding in scan.report.findings
        ]
        return scan._replace(report=replace(scan.report, findings=findings))

    def _covers(self, finding: Finding, file: FileReport | None, scan: Scan) -> bool:
        if finding.code in self.codes or (self.allow_empty and finding == nothing_to_examine(finding.path)):
            return True
        accepted = self.baseline.get((finding.code, _absolute(finding.path))) if self.baseline else None
        if accepted is None:
            return False
        new = names_of(finding.code, finding.message, file) - accepted
        if finding.code == Code.UNKNOWN_GLOBAL:
            return all(map(scan.judge.is_trusted_by_name, new))
        return not new


def as_found(scan: Scan) -> Scan:
    """The scan without its waivers. A waiver changes what fails, not what is true of the files."""
    findings = [replace(finding, waived=False) if finding.waived else finding for finding in scan.report.findings]
    return scan._replace(report=replace(scan.report, findings=findings))


def names_of(code: Code, message: str, file: FileReport | None) -> set[str]:
    """What a finding is about. With its code and path, that tells it from any other, in this scan or a later one."""
    if code in _NAMED_IN_THE_MESSAGE:
        return {message}
    if code == Code.NEEDS_ALLOWLIST and file is not None:
        return set(file.needs)
    if code in _RISKS:
        return {each.name for each in file.globals if each.risk in _RISKS[code]} if file else {message}
    return set()


def _require_code(code: str) -> None:
    codes = [each.value for each in Code]
    if code not in codes:
        import difflib  # Imports are most of the time that a scan takes.

        alike = difflib.get_close_matches(str(code), codes, n=1)
        example = alike[0] if alike else Code.NEEDS_ALLOWLIST
        help = f"give each code, as a report shows it in brackets, its own flag: --ignore {example}"
        raise misuse("--ignore", f"no finding has the code {code!r}", help)


def _read_baseline(path: str) -> Baseline:
    try:
        with open(path, "rb") as file:
            report = json.load(file)
        return _accepted_in(report["findings"], {each["path"]: _file_report(each) for each in report["files"]})
    except OSError as failure:
        raise misuse(path, f"the baseline cannot be read: {failure.strerror}", _WRITE_ONE) from failure
    except (ValueError, KeyError, TypeError, RecursionError) as failure:
        raise misuse(path, "the baseline is not the JSON report of a scan", _WRITE_ONE) from failure


def _file_report(entry: Mapping[str, Any]) -> FileReport:
    names = [GlobalReport(each["name"], False, each["risk"], False, []) for each in entry["globals"]]
    return FileReport(entry["path"], entry["format"], entry["verdict"], entry["needs"], names)


def _accepted_in(findings: Iterable[Mapping[str, Any]], files: Mapping[str, FileReport]) -> Baseline:
    accepted: dict[tuple[str, str], set[str]] = {}
    for finding in findings:
        code, path = finding["code"], finding["path"]
        names = names_of(code, finding["message"], files.get(path))
        accepted.setdefault((code, _absolute(path)), set()).update(names)
    return accepted


def _absolute(path: str) -> str:
    """One spelling for `models/a.pt`, `./models/a.pt` and the same from the root."""
    return path if is_url(path) else os.path.abspath(path)
