"""Printing results, findings and progress. Every line passes `printable`, so text from a file stays text."""

import dataclasses
import json
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import fold_numbers, printable

WANTS_JSON = "ckpt_doctor.wants_json"
COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.NOTE: "cyan"}
_MOST_PATHS = 6
_SPACE_BEFORE_UNIT = regex(r"(?<=[0-9]) (?=[kMGT]?B\b)")


def width() -> int:
    import shutil  # It brings bz2 and lzma, and a JSON report has no width.

    return min(shutil.get_terminal_size((80, 24)).columns, 120) if sys.stdout.isatty() else 80


def styled(text: str, **style: Any) -> str:
    """Escaped, then coloured. click drops the colour in a pipe."""
    return click.style(printable(text), **style) if style and not os.environ.get("NO_COLOR") else printable(text)


def say(text: str = "", *, err: bool = False, **style: Any) -> None:
    """One line, never wrapped: use it for paths and commands."""
    click.echo(styled(text, **style), err=err)


def wrapped(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    lines = textwrap.wrap(
        _SPACE_BEFORE_UNIT.sub("\0", printable(text)),
        width(),
        initial_indent=indent,
        subsequent_indent=indent if hanging is None else hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def paragraph(text: str, indent: str = "", *, hanging: str | None = None, err: bool = False, **style: Any) -> None:
    for line in wrapped(text, indent, hanging):
        say(line, err=err, **style)


def print_headline(finding: Finding, text: str, *, err: bool = False) -> None:
    label = f"{'waived' if finding.waived else finding.severity}[{finding.code}]"
    first, *rest = wrapped(f"{label}: {text}", hanging="  ")
    click.echo(styled(label, fg=COLOURS[finding.severity], bold=True) + first[len(label) :], err=err)
    for line in rest:
        say(line, err=err)


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those that say the same of several files, such as every rank's, belong together."""
    groups: dict[tuple[str, str, bool], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.code, finding.message, finding.waived), []).append(finding)
    return list(groups.values())


def print_paths(paths: Iterable[str], *, err: bool = False) -> None:
    """Like names on one line. None is wrapped."""
    labels = list(fold_numbers(paths))
    for index, label in enumerate(labels[:_MOST_PATHS]):
        say(f"  {'  ' if index else 'in'} {label}", err=err)
    if len(labels) > _MOST_PATHS:
        say(f"     and {len(labels) - _MOST_PATHS:,} more, which --json lists", err=err)


def print_finding(finding: Finding, *alike: Finding, err: bool = False) -> None:
    print_headline(finding, finding.message, err=err)
    print_paths(dict.fromkeys(each.path for each in (finding, *alike)), err=err)
    print_help("help", finding.help, "  ", err=err)


def print_help(label: str, help: Help, indent: str = "", *, err: bool = False) -> None:
    """The words wrapped, then the command whole on a line of its own."""
    inner = f"{indent}  "
    paragraph(f"{label}: {help.words}{':' if help.command else ''}", indent, hanging=inner, err=err)
    if help.command:
        say(f"{inner}{help.command}", err=err, bold=True)


def print_json(result: Any) -> None:
    """Dataclasses become objects of their fields, and paths strings."""

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return os.fspath(value)

    click.echo(json.dumps(result, default=plain, indent=2, allow_nan=False))


def fail(ctx: click.Context, finding: Finding) -> None:
    print_finding(finding, err=True)
    if ctx.meta.get(WANTS_JSON):
        print_json({"schema_version": SCHEMA_VERSION, "findings": [finding]})


@contextmanager
def progress_bar(description: str, *, is_wanted: bool = True) -> Iterator[Progress | None]:
    """Bytes, speed and time left on stderr, if that is a terminal."""
    if not (is_wanted and sys.stderr.isatty()):
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    console = Console(stderr=True)
    with progress.Progress(
        description, *columns, progress.TimeRemainingColumn(), console=console, transient=True
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def print_steps(steps: list[Help]) -> None:
    """What to do next: the words of each step, then its command on a line of its own."""
    if steps:
        say()
    for step in steps:
        paragraph(f"{step.words[:1].upper()}{step.words[1:]}:")
        say(f"  {step.command}", bold=True)
