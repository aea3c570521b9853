"""Words for messages. Text from a file stays text, in a terminal and in a command."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import takewhile

Strings = str | Sequence[str]
"""The value of a flag that can be repeated, as the Python API takes it."""


def as_strings(value: Strings) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", path) is not None


def printable(text: str) -> str:
    """Spell out escape codes, line breaks and anything else that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(word: str) -> str:
    """One shell word that survives being printed and pasted."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in _encoded(word))
    return f"$'{''.join(escaped)}'"


def _encoded(word: str) -> bytes:
    # Only a name from the file system may hold surrogates that stand for bytes.
    return os.fsencode(re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", word))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[object], most: int = 4) -> str:
    words = [str(name)[:200] for name in names]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def human_bytes(size: int) -> str:
    return _scaled(size, (" B", " kB", " MB", " GB", " TB", " PB"))


def human_count(count: int) -> str:
    return f"{count:,}" if count < 1_000_000 else _scaled(count, ("", " k", " M", " B", " T"))


def _scaled(number: int, units: tuple[str, ...]) -> str:
    power = min((len(str(number)) - 1) // 3, len(units) - 1)
    return f"{number / 1000**power:,.{1 if power else 0}f}{units[power]}"


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key under which rank 10 comes after rank 9."""
    return [(int(part), part) if i % 2 else (-1, part) for i, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def number_ranges(numbers: Iterable[int], width: int = 0) -> str:
    """0, 1, 2, 5 as `0..2,5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(f"{a:0{width}}" if a == b else f"{a:0{width}}..{b:0{width}}" for a, b in runs)


def fold_numbers(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names that differ only in their numbers, under labels like `rank_{0..7}.pt`."""
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for name in names:
        parts = re.split(r"([0-9]{1,18})", name)
        groups.setdefault(tuple(parts[::2]), []).append(parts)
    return {_label(group): ["".join(parts) for parts in group] for group in groups.values()}


def _label(group: list[list[str]]) -> str:
    def column(spellings: tuple[str, ...]) -> str:
        if len(set(spellings)) == 1:
            return spellings[0]
        return "{" + number_ranges(map(int, spellings), min(map(len, spellings))) + "}"

    return "".join(map(column, zip(*group, strict=True)))


def common_folder(paths: list[str]) -> str:
    """The folder that all the paths lie in, with a closing slash. Empty if there is none."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, levels))
