"""A curve in a few lines of a terminal."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

_MARKS, _ASCII_MARKS = " ▁▂▃▄▅▆▇█│", " ...::::#|"  # Eighths of a row, then the axis.
_HEIGHT, _WIDEST_BAR = 4, 6


def plot(points: Sequence[tuple[float, float | None]], width: int, ascii_only: bool) -> Iterator[str]:
    """`points` are steps with their values, None where that is not finite. A column shows the largest of its share,
    so a spike is never averaged away, and `!` if one is not finite."""
    values = [value for _, value in points if value is not None]
    low, high = min(values, default=0), max(values, default=0)
    labels = {_HEIGHT - 1: f"{high:.4g}", 0: f"{low:.4g}"} if values else {}
    margin = max(map(len, labels.values()), default=0)
    count = min(width - margin - 2, _WIDEST_BAR * len(points))
    starts = [column * len(points) // count for column in range(count + 1)]
    levels = [
        _level([value for _, value in points[start : max(stop, start + 1)]], low, high)
        for start, stop in pairwise(starts)
    ]
    marks = _ASCII_MARKS if ascii_only else _MARKS
    for row in reversed(range(_HEIGHT)):
        bars = "".join("!" if level is None else marks[min(max(level - 8 * row, 0), 8)] for level in levels)
        yield f"{labels.get(row, ''):>{margin}} {marks[-1]}{bars}".rstrip()
    first, last = f"step {points[0][0]:,.0f}", f" {points[-1][0]:,.0f}"
    yield " " * (margin + 2) + first + last.rjust(count - len(first))


def _level(share: list[float | None], low: float, high: float) -> int | None:
    values = [value for value in share if value is not None]
    if len(values) < len(share):
        return None
    span = high / 2 - low / 2  # Halved, since the difference of two finite floats can overflow.
    return 1 + round((8 * _HEIGHT - 1) * ((max(values) / 2 - low / 2) / span if span else 0.5))
