"""The names that `torch.load` must be told to allow, and those that it must not."""

import os
import re
from collections.abc import Iterable

from ckpt_doctor.analyzer.report import FileReport, GlobalReport, ScanReport
from ckpt_doctor.cli.render.scan.headline import for_torch_load
from ckpt_doctor.cli.render.terminal import paragraph, say, width
from ckpt_doctor.core.text import counted, fold_numbers, listed

_MOST_NAMES = 20
_MOST_ROWS = 4
_SPARE_LINES = 8
_WIDEST_LABEL = 28


def print_needs(report: ScanReport, *, by_name: bool) -> None:
    """Say which files need an allowlist and for what: name by name, or a line for each kind of file."""
    files = for_torch_load(report)
    needy = [file for file in files if file.verdict == "needs-allowlist"]
    if not needy:
        return
    needed = {each.name: each for file in needy for each in file.globals if each.name in file.needs}
    share = "" if len(files) == 1 else f" for {len(needy):,} of {counted(len(files), 'file')}"
    known = ". All names are known" if all(each.risk == "known" for each in needed.values()) else ""
    say()
    paragraph(f"torch.load ({report.torch}) needs an allowlist{share}{known}:")
    if by_name:
        print_names(needed.values())
    else:
        _print_rows(needy)


def print_names(names: Iterable[GlobalReport], most: int = _MOST_NAMES) -> None:
    """One line for each: its full name, and where in the file it is used. A few long places get a line of their own."""
    in_order = sorted(names, key=lambda each: each.name)
    spare_lines = _SPARE_LINES
    for each in in_order[:most]:
        name, place = f"  {each.name[:300]}", _place_of(each)
        if len(name + place) <= width():
            say(name + place)
        elif spare_lines:
            spare_lines -= 1
            say(name)
            say(f"  {place}"[: width()])
        else:
            say(name)
    if len(in_order) > most:
        say(f"  and {len(in_order) - most:,} more, which --json lists")


def _place_of(name: GlobalReport) -> str:
    if place := next(filter(None, name.where), None):
        return f"  at {place}"
    return "  (needed, though never named)" if name.implicit else ""


def _print_rows(files: list[FileReport]) -> None:
    by_needs: dict[tuple[str, ...], list[str]] = {}
    for file in files:
        by_needs.setdefault(tuple(file.needs), []).append(file.path.rpartition("/")[2])
    rows = [(_label(names), needs) for needs, names in by_needs.items()]
    label_width = max(len(label) for label, _ in rows[:_MOST_ROWS])
    for label, needs in rows[:_MOST_ROWS]:
        say(f"  {label:{label_width}}  {_fitted(needs, width() - label_width - 4)}")
    if len(rows) > _MOST_ROWS:
        say(f"  and {counted(len(rows) - _MOST_ROWS, 'more kind')} of file, which -v lists")


def _label(names: list[str]) -> str:
    """One short pattern for the names of some files."""
    distinct = list(dict.fromkeys(names))
    label, *others = fold_numbers(distinct)
    count = f" ({len(names):,})" if len(names) > 1 else ""
    if not others and len(label) <= _WIDEST_LABEL:
        return label if len(distinct) == len(names) else label + count
    ending = os.path.commonprefix([name[::-1] for name in distinct])[::-1]  # noqa: RUF071  # These are no paths.
    last_words = re.search(r"(?:_[^_]{1,12}){1,2}\Z", ending)
    return f"*{last_words[0] if last_words else ending[-_WIDEST_LABEL:]}{count}"


def _fitted(needs: tuple[str, ...], room: int) -> str:
    """As many of the short names as fit, the arguments' class first since it explains the rest."""
    names = sorted(
        dict.fromkeys(name.rpartition(".")[2] for name in needs), key=lambda name: not name.endswith("Arguments")
    )
    most = len(names)
    while most > 1 and len(listed(names, most)) > room:
        most -= 1
    return listed(names, most)
