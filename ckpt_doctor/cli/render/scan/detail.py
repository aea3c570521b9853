"""The report of `scan -v`: every file, like ones on one line, and every finding."""

from collections import Counter

import click

from ckpt_doctor.analyzer.report import CheckpointReport, FileReport, GlobalReport, ScanReport, SkippedReport
from ckpt_doctor.analyzer.saves import in_order, rows_of
from ckpt_doctor.analyzer.scanning import Scan
from ckpt_doctor.cli.render.run_table import print_run_table
from ckpt_doctor.cli.render.scan.brief import coverage
from ckpt_doctor.cli.render.scan.headline import for_torch_load, headline
from ckpt_doctor.cli.render.scan.next_steps import next_steps
from ckpt_doctor.cli.render.terminal import (
    grouped,
    paragraph,
    print_headline,
    print_paths,
    print_steps,
    say,
    styled,
    width,
)
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.text import common_folder, counted, fold_numbers, human_bytes, human_count, listed
from ckpt_doctor.loaders.formats.file import FileFormat

_VERDICT_COLOURS = {"loads": "green", "needs-allowlist": "yellow", "needs-rewrite": "yellow"}
_GLOBAL_CODES = {Code.NEEDS_ALLOWLIST: None, Code.UNKNOWN_GLOBAL: "unknown", Code.DANGEROUS_GLOBAL: "dangerous"}
_MOST_GLOBALS = _MOST_REASONS = _MOST_SKIPPED = 20


def print_detail(scan: Scan, paths: list[str], *, is_deep: bool, flags: list[str]) -> None:
    report, found = scan.report, scan.examination
    paragraph(headline(scan), bold=True)
    if len(found.saves) > 1:
        say()
        print_run_table(rows_of(in_order(found.saves)), everything=True)
    base = common_folder([file.path for file in report.files])
    _print_files(report, base)
    _print_skipped(report.skipped, base)
    for alike in grouped(report.findings):
        say()
        _print_findings(alike, report, base)
    say()
    paragraph(_tally(scan, is_deep))
    print_steps(next_steps(scan, report.findings, paths, flags))


def _print_files(report: ScanReport, base: str) -> None:
    remaining = {file.path: file for file in report.files if not file.risk_only}
    sections = [
        (each, [remaining.pop(path) for path in each.files if path in remaining]) for each in report.checkpoints
    ]
    for checkpoint, files in sections:
        say()
        paragraph(_heading(checkpoint), hanging="  ")
        _print_rows(files, base)
    if remaining:
        say()
        if sections:
            say("Other files")
        _print_rows(list(remaining.values()), base)
    if aside := [file for file in report.files if file.risk_only]:
        say()
        say("Judged for risk only")
        _print_rows(aside, base)


def _print_skipped(skipped: list[SkippedReport], base: str) -> None:
    by_reason: dict[str, list[str]] = {}
    for each in skipped:
        by_reason.setdefault(each.reason, []).append(each.path.removeprefix(base) or each.path)
    if by_reason:
        say()
        say("Skipped")
    for reason, paths in list(by_reason.items())[:_MOST_REASONS]:
        paragraph(f"{listed(fold_numbers(paths), _MOST_SKIPPED)}: {reason}", "  ", hanging="    ")
    if len(by_reason) > _MOST_REASONS:
        say(f"  and {len(by_reason) - _MOST_REASONS:,} more, which --json lists")


def _heading(checkpoint: CheckpointReport) -> str:
    step = "" if checkpoint.step is None else f", step {checkpoint.step}"
    amounts = f"{counted(checkpoint.tensors, 'tensor')}, {human_count(checkpoint.parameters)} parameters, "
    return f"{checkpoint.description}{step}: {amounts if checkpoint.tensors else ''}{human_bytes(checkpoint.bytes)}"


def _print_rows(files: list[FileReport], base: str) -> None:
    folder = common_folder([file.path for file in files])
    if len(files) > 1 and folder != base:
        say(f"  in {folder.removeprefix(base)}", dim=True)
        base = folder
    by_verdict: dict[str, dict[str, FileReport]] = {}
    for file in files:
        is_dcp = FileFormat(file.format).is_distributed and file.verdict == "needs-rewrite"
        by_verdict.setdefault("read by DCP" if is_dcp else file.verdict, {})[file.path.removeprefix(base)] = file
    rows = sorted(
        (styled(label), human_bytes(sum(named[name].bytes for name in names)), verdict)
        for verdict, named in by_verdict.items()
        for label, names in fold_numbers(named).items()
    )
    size_width, verdict_width = (max((len(row[column]) for row in rows), default=0) for column in (1, 2))
    room = width() - 6 - size_width - verdict_width
    name_width = max((len(label) for label, _, _ in rows if len(label) <= room), default=room)
    for label, size, verdict in rows:
        if len(label) > name_width:
            say(f"  {label}")
            label = ""
        colour = _VERDICT_COLOURS.get(verdict, "green" if verdict == "read by DCP" else "red")
        click.echo(f"  {label:{name_width}}  {size:>{size_width}}  {styled(verdict.replace('-', ' '), fg=colour)}")


def _print_findings(alike: list[Finding], report: ScanReport, base: str) -> None:
    first, paths = alike[0], {finding.path: None for finding in alike}
    print_headline(first, first.message)
    if len(report.files) != 1 or first.path != report.files[0].path:
        print_paths(path.removeprefix(base) for path in paths)
    if first.code in _GLOBAL_CODES:
        _print_globals([file for file in report.files if file.path in paths], _GLOBAL_CODES[first.code])
    if not first.help.command:  # Commands come last.
        paragraph(f"help: {first.help.words}", "  ", hanging="    ")


def _print_globals(files: list[FileReport], risk: str | None) -> None:
    chosen: dict[str, GlobalReport] = {
        each.name: each
        for file in files
        for each in file.globals
        if (each.risk == risk if risk else each.name in file.needs)
    }
    for name in sorted(chosen)[:_MOST_GLOBALS]:
        say(f"  {name[:300]}{' (needed, though never named)' if chosen[name].implicit else ''}")
        if places := [place for place in chosen[name].where if place]:
            more = " and elsewhere" if len(places) > 2 else ""
            paragraph(f"at {listed(places[:2])}{more}", "    ", hanging="       ", dim=True)
    if len(chosen) > _MOST_GLOBALS:
        say(f"  and {len(chosen) - _MOST_GLOBALS:,} more, which --json lists")


def _tally(scan: Scan, is_deep: bool) -> str:
    report = scan.report
    severities = Counter(alike[0].severity for alike in grouped(report.findings) if not alike[0].waived)
    tally = f"{counted(severities[Severity.ERROR], 'error')}, {counted(severities[Severity.WARNING], 'warning')}."
    if report.files:
        tally += f" {coverage(scan.examination, is_deep)}"
    if report.torch_source != "flag" and any(FileFormat(file.format).is_pickled for file in for_torch_load(report)):
        which = "the newest known, as none is installed" if report.torch_source == "newest" else "which is installed"
        tally += f" Verdicts are for torch {report.torch}, {which}; --torch chooses another."
    return tally
