"""A scan as SARIF 2.1.0, which code scanning services read."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ckpt_doctor import __version__
from ckpt_doctor.analyzer.report import ScanReport
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.text import printable

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# SARIF reads braces as placeholders, and square brackets as links.
_ESCAPES = str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]"})


def sarif(report: ScanReport) -> dict[str, Any]:
    levels = {finding.code: str(finding.severity) for finding in report.findings}
    rules = [
        {"id": code, "shortDescription": {"text": code.replace("-", " ")}, "defaultConfiguration": {"level": level}}
        for code, level in levels.items()
    ]
    run = {
        "tool": {"driver": {"name": "ckpt-doctor", "version": __version__, "rules": rules}},
        "results": [_result(finding, list(levels).index(finding.code)) for finding in report.findings],
        "properties": {"torch": report.torch, "torch_source": report.torch_source},
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _result(finding: Finding, rule_index: int) -> dict[str, Any]:
    # A binary file has no lines, but GitHub drops a result that names none.
    place = {"artifactLocation": {"uri": _uri(finding.path)}, "region": {"startLine": 1}}
    return {
        "ruleId": finding.code,
        "ruleIndex": rule_index,
        "level": str(finding.severity),
        "message": {"text": f"{printable(finding.message)}\nhelp: {printable(finding.help)}".translate(_ESCAPES)},
        "locations": [{"physicalLocation": place}],
    }


def _uri(path: str) -> str:
    """Give a path as a URI. One inside the working directory is relative, so that services can match it to a commit."""
    if "://" in path:
        return quote(os.fsencode(path), safe=":/@%")
    try:
        here = Path.cwd()
    except FileNotFoundError:  # The working directory was deleted.
        return Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))
    absolute = Path(os.path.abspath(path))
    if absolute.is_relative_to(here):
        return quote(os.fsencode(absolute.relative_to(here)))
    return absolute.as_uri()
