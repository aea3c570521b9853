"""A scan as SARIF 2.1.0, which code scanning services read."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ckpt_doctor import __version__
from ckpt_doctor.analyzer.report import FileReport, ScanReport
from ckpt_doctor.analyzer.waivers import names_of
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.text import is_url, printable

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# A link to docs/reference/findings.md, so that each code is explained in one place. A wheel has a copy.
_MANUAL = Path(__file__).with_name("findings.md")
# SARIF reads braces as placeholders, and square brackets as links.
_ESCAPES = str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]"})
# GitHub ranks security alerts by this score: from 9 they are critical, from 7 high, and from 4 medium.
_SECURITY_SCORES = {Code.DANGEROUS_GLOBAL: "9.5", Code.SECRET: "7.5", Code.UNKNOWN_GLOBAL: "7.0"}


def sarif(report: ScanReport) -> dict[str, Any]:
    levels: dict[Code, str] = {}
    for finding in report.findings:  # The gravest come first.
        levels.setdefault(finding.code, str(finding.severity))
    explanations, codes = _explanations(), list(levels)
    rules = [_rule(code, level, explanations[code]) for code, level in levels.items()]
    files = {file.path: file for file in report.files}
    results = [_result(each, codes.index(each.code), files.get(each.path)) for each in report.findings]
    _number_repeats(results)
    run = {
        "tool": {"driver": {"name": "ckpt-doctor", "version": __version__, "rules": rules}},
        "results": results,
        "properties": {"torch": report.torch, "torch_source": report.torch_source},
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _explanations() -> dict[str, str]:
    """The manual's paragraph on each code, as one line of Markdown. Its links would lead nowhere, so they go."""
    manual = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", _MANUAL.read_text(encoding="utf-8"))
    sections = re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", manual, re.MULTILINE | re.DOTALL)
    return {code: " ".join(text.split()) for code, text in sections}


def _rule(code: Code, level: str, explanation: str) -> dict[str, Any]:
    text = explanation.replace("`", "").translate(_ESCAPES)
    rule: dict[str, Any] = {
        "id": code,
        "shortDescription": {"text": code.replace("-", " ")},
        "fullDescription": {"text": text.partition(". ")[0].removesuffix(".") + "."},
        "help": {"text": text, "markdown": explanation},
        "defaultConfiguration": {"level": level},
    }
    if code in _SECURITY_SCORES:
        rule["properties"] = {"tags": ["security"], "security-severity": _SECURITY_SCORES[code]}
    return rule


def _result(finding: Finding, rule_index: int, file: FileReport | None) -> dict[str, Any]:
    uri, inside = _place(finding.path)
    # A binary file has no lines, but GitHub drops a result that names none.
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}
    message = finding.message
    if inside:
        location["logicalLocations"] = [{"fullyQualifiedName": printable(inside), "kind": "resource"}]
        message = f"{inside}: {message}"
    identity = json.dumps([finding.code, uri, inside, sorted(names_of(finding.code, finding.message, file))])
    return {
        "ruleId": finding.code,
        "ruleIndex": rule_index,
        "level": str(finding.severity),
        "message": {"text": f"{printable(message)}\nhelp: {printable(finding.help)}".translate(_ESCAPES)},
        "locations": [location],
        # The one key that GitHub reads. It would otherwise hash the file's first line, which all its findings share.
        "partialFingerprints": {"primaryLocationLineHash": hashlib.sha256(identity.encode()).hexdigest()[:32]},
        "suppressions": [{"kind": "external", "status": "accepted"}] if finding.waived else [],
    }


def _number_repeats(results: list[dict[str, Any]]) -> None:
    """End each fingerprint with the count of its kind so far, so that two like faults of a file stay two alerts."""
    counts: dict[str, int] = {}
    for result in results:
        fingerprints = result["partialFingerprints"]
        digest = fingerprints["primaryLocationLineHash"]
        counts[digest] = counts.get(digest, 0) + 1
        fingerprints["primaryLocationLineHash"] = f"{digest}:{counts[digest]}"


def _place(path: str) -> tuple[str, str]:
    """The URI that a finding is shown at, and what it is really about if that is something else.

    GitHub rejects a whole upload for one URI whose scheme is not the checkout's, so a remote file gets a relative one.
    A member of an archive is shown at the archive, which is the file that a commit has.
    """
    if is_url(path):
        parts = [part for part in path.replace("://", "/").split("/") if part not in ("", ".", "..")]
        return quote(os.fsencode("/".join(parts))), path
    # From the outside in, since a member's name may hold anything, such as "..".
    for slash in re.finditer("/", path):
        if os.path.isfile(archive := path[: slash.start()]):
            return _uri(archive), path[slash.end() :]
    return _uri(path), ""


def _uri(path: str) -> str:
    """Give a path as a URI. One inside the working directory is relative, so that services can match it to a commit."""
    try:
        here = Path.cwd()
    except FileNotFoundError:  # The working directory was deleted.
        return Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))
    absolute = Path(os.path.abspath(path))
    if absolute.is_relative_to(here):
        return quote(os.fsencode(absolute.relative_to(here)))
    return absolute.as_uri()
