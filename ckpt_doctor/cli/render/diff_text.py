"""The report of `diff` as text."""

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

from ckpt_doctor.cli.render.terminal import paragraph, say
from ckpt_doctor.core.text import counted, fold_numbers

if TYPE_CHECKING:
    from ckpt_doctor.analyzer.diff.compare import Change, DiffReport


MOST_LISTED = 20


def differences_in(report: "DiffReport") -> list[str]:
    """A phrase for each kind of difference. Empty if the two are the same, or could not be compared."""
    phrases = []
    if report.fixes:
        phrases.append("the names differ by a prefix")
    if differing := sum(change.differs for change in report.changes):
        phrases.append(f"{differing:,} of {counted(report.common, 'tensor')} changed")
    if report.only_in_a:
        phrases.append(f"{counted(len(report.only_in_a), 'name')} only in A")
    if report.only_in_b:
        phrases.append(f"{counted(len(report.only_in_b), 'name')} only in B")
    return phrases


def _how_equal(report: "DiffReport", names_only: bool) -> str:
    if names_only:
        return "in name and shape"
    return "within the tolerances" if report.changes else "in every value"


def print_report(report: "DiffReport", names_only: bool, most: int | None) -> None:
    """Print the verdict, then up to `most` entries of each kind of difference."""
    differences = differences_in(report)
    if differences:
        paragraph(f"Different: {', '.join(differences)}.", fg="red", bold=True)
    elif not report.same:
        paragraph(f"Undecided: {counted(len(report.not_compared), 'tensor')} could not be compared.", bold=True)
    else:
        how = _how_equal(report, names_only)
        paragraph(f"Same: {counted(report.common, 'tensor')}, equal {how}.", fg="green", bold=True)
    say(f"  A  {report.a}")
    say(f"  B  {report.b}")
    for remark in report.remarks:
        paragraph(remark, "  ", hanging="    ")
    for title, names in (
        ("Only in A", report.only_in_a),
        ("Only in B", report.only_in_b),
        ("Not compared, since their values cannot be read alike", report.not_compared),
    ):
        _print_section(title, [[label] for label in (fold_numbers(names) if most else names)], most)
    worst_first = sorted(report.changes, key=lambda change: (change.differing == 0, -(change.max_absolute or 0)))
    for title, differs in (("Changed, largest difference first", True), ("Changed, but tolerated", False)):
        _print_section(title, [[each.name, *_details(each)] for each in worst_first if each.differs == differs], most)
    if report.fixes:
        _print_fixes(report, is_all=len(differences) == 1 and not report.not_compared and not names_only)


def _print_section(title: str, entries: list[list[str]], most: int | None) -> None:
    if entries:
        say()
        say(f"{title}:", bold=True)
    for name, *details in entries[:most]:
        say(f"  {name}")
        for detail in details:
            paragraph(detail, "    ")
    if most and len(entries) > most:
        say(f"  and {len(entries) - most:,} more; --all lists them")


def _details(change: "Change") -> Iterator[str]:
    if change.dtypes[0] != change.dtypes[1]:
        yield f"dtype {change.dtypes[0]} in A, {change.dtypes[1]} in B"
    if change.shapes[0] != change.shapes[1]:
        yield f"shape {list(change.shapes[0])} in A, {list(change.shapes[1])} in B"
    elif change.differing is None and change.dtypes[0] == change.dtypes[1]:
        yield f"the parts of this {change.dtypes[0]} tensor differ"
    if change.differing:
        place = f", first at {list(change.first)}" if change.first else ""
        broken = f"; {change.non_finite:,} NaN or infinite on a side" if change.non_finite else ""
        yield f"{change.differing:,} of {counted(prod(change.shapes[0]), 'value')}{place}{broken}"
    if gap := change.max_absolute:
        absolute = f"{gap:,}" if isinstance(gap, int) else f"{gap:.3g}"
        relative = "infinite" if change.max_relative is None else f"{change.max_relative:.3g}"
        yield f"largest difference {absolute}, relative {relative}"


def _print_fixes(report: "DiffReport", is_all: bool) -> None:
    sides = (("A", report.prefixes_a), ("B", report.prefixes_b))
    extras = " and ".join(f"{side} has {' and '.join(map(repr, parts))}" for side, parts in sides if parts)
    outcome = "Without that they are the same" if is_all else "Tensors were paired without that"
    say()
    paragraph(f"In its names, {extras}. {outcome}. To remove it:")
    for fix in report.fixes:
        say(f"  {fix}", bold=True)
