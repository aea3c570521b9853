"""A run's checkpoints as a table: loss, eval loss, size and state."""

import math
from collections.abc import Sequence

import click

from ckpt_doctor.analyzer.saves import Row
from ckpt_doctor.cli.render.terminal import say, styled
from ckpt_doctor.core.text import common_folder, human_bytes

_MOST_ROWS = 8


def print_run_table(rows: Sequence[Row], *, everything: bool = False) -> None:
    """Print the rows, oldest first. Of a long run, only those are kept that a user would choose between."""
    folder = common_folder([row.path for row in rows])
    kept = list(rows) if everything else _most_telling(rows)
    cells = [
        [styled(row.path.removeprefix(folder)), _number(row.loss), _number(row.eval_loss), human_bytes(row.bytes)]
        for row in kept
    ]
    header = ["checkpoint", "loss", "eval loss", "size"]
    columns = [column for column in range(len(header)) if any(line[column] for line in cells)]
    widths = {column: max(len(line[column]) for line in (header, *cells)) for column in columns}

    def aligned(line: list[str]) -> str:
        return "  ".join(f"{line[column]:{'>' if column else '<'}{widths[column]}}" for column in columns)

    say(f"  {aligned(header)}  state", dim=True)
    for row, line in zip(kept, cells, strict=True):
        click.echo(f"  {aligned(line)}  {styled(row.state, fg='green' if row.is_good else 'red')}")
    if len(kept) < len(rows):
        rest = [row for row in rows if row not in kept]
        good = sum(row.is_good for row in rest)
        say(f"  and {len(rest):,} more, of which {'all' if good == len(rest) else f'{good:,}'} are good")


def _most_telling(rows: Sequence[Row]) -> list[Row]:
    """The best, the last good one and the one after it, then the newest, in their order."""
    good = [index for index, row in enumerate(rows) if row.is_good]
    wanted = [index for index, row in enumerate(rows) if row.is_best]
    if good:
        wanted += [good[-1], min(good[-1] + 1, len(rows) - 1)]
    wanted += reversed(range(len(rows)))
    return [rows[index] for index in sorted(list(dict.fromkeys(wanted))[: _MOST_ROWS - (len(rows) > _MOST_ROWS)])]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if math.isfinite(value) else "NaN"
