"""The summary of `convert` as text."""

from ckpt_doctor.api.convert import ConvertResult
from ckpt_doctor.cli.render.terminal import grouped, paragraph, print_finding, print_help, say
from ckpt_doctor.core.findings import Severity
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.text import counted, fold_numbers, human_bytes, human_count, listed

_MOST_NAMES = 8
_MOST_CHANGES = 6


def print_summary(result: ConvertResult, *, verbose: bool = False) -> None:
    """What was written, on one screen unless `verbose`. Findings follow on stderr."""
    findings = grouped(each for each in result.findings if verbose or each.severity is not Severity.NOTE)
    warnings = sum(first.severity is not Severity.NOTE for first, *_ in findings)
    caveat = f", with {counted(warnings, 'warning')}" if warnings else ""
    say(f"{'Would write' if result.dry_run else 'Wrote'} {result.path}{caveat}", bold=True)
    amounts = f"{counted(result.tensors, 'tensor')}, {human_count(result.parameters)} parameters, "
    say(f"  {amounts if result.tensors else ''}{human_bytes(result.bytes)}")
    say(f"  from {result.source}")
    if not result.path.endswith(result.files[0]) or len(result.files) > 1:
        _print_names("files", result.files, verbose)
    if result.left_out:
        _print_names("left out", result.left_out, verbose)
    changes = result.changes if verbose else result.changes[:_MOST_CHANGES]
    for change in changes:
        paragraph(f"changed: {change}", "  ", hanging="    ")
    if len(changes) < len(result.changes):
        say(f"  and {counted(len(result.changes) - len(changes), 'more change')}, which -v lists")
    if verbose and result.unchecked_bytes:
        say(f"  {human_bytes(result.unchecked_bytes)} of weights had no checksum to be verified against")
    for note in result.notes:
        print_help("note", Help.of(note))
    for alike in findings:
        print_finding(*alike, err=True)


def _print_names(label: str, names: list[str], verbose: bool) -> None:
    folded = fold_numbers(names)
    hint = ", which -v lists" if not verbose and len(folded) > _MOST_NAMES else ""
    paragraph(f"{label}: {listed(folded, len(folded) if verbose else _MOST_NAMES)}{hint}", "  ", hanging="    ")
