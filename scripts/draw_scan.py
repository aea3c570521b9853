"""Draw docs/scan.svg, the README's picture, from a real scan in a pseudo-terminal: python scripts/draw_scan.py"""

import contextlib
import os
import pty
import subprocess
import sys
from html import escape
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
RUN = ROOT / "tests/fixtures/hf-zero3-w8-llama/input"
ARGUMENTS = ["scan", "checkpoint-4"]
COLUMNS, CELL_WIDTH, LINE_HEIGHT, MARGIN = 80, 8.4, 19, 16
COLOURS = {1: "#ff7b72", 2: "#7ee787", 3: "#e3b341", 6: "#79c0ff"}


def terminal_output():
    reading, writing = pty.openpty()
    env = {**os.environ, "COLUMNS": str(COLUMNS), "NO_COLOR": ""}
    command, output = [sys.executable, "-m", "ckpt_doctor", *ARGUMENTS], b""
    with subprocess.Popen(command, cwd=RUN, env=env, stdout=writing) as scan, contextlib.suppress(OSError):
        os.close(writing)
        while chunk := os.read(reading, 4096):  # At the end, Linux raises where macOS returns nothing.
            output += chunk
    if scan.returncode:
        sys.exit(f"the scan ended with exit code {scan.returncode}")
    return output.decode().replace("\r\n", "\n").rstrip()


def spans(line):
    for text, style, _ in line.render(Console()):
        colour = COLOURS.get(style.color.number) if style and style.color else None
        attributes = (f' fill="{colour}"' if colour else "") + (' font-weight="bold"' if style and style.bold else "")
        yield f"<tspan{attributes}>{escape(text)}</tspan>" if attributes else escape(text)


def picture(lines):
    """Not rich's own SVG, which fetches a web font."""
    width = round(2 * MARGIN + CELL_WIDTH * max(COLUMNS, *(line.cell_len for line in lines)))
    height = 2 * MARGIN + LINE_HEIGHT * len(lines)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
    yield '<rect width="100%" height="100%" rx="6" fill="#161b22"/>'
    yield '<g fill="#e6edf3" font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14">'
    for row, line in enumerate(lines):
        y = MARGIN + 14 + LINE_HEIGHT * row
        yield f'<text x="{MARGIN}" y="{y}" xml:space="preserve">{"".join(spans(line))}</text>'
    yield "</g></svg>\n"


if __name__ == "__main__":
    screen = Text.from_ansi(f"$ ckpt-doctor {' '.join(ARGUMENTS)}\n{terminal_output()}")
    (ROOT / "docs/scan.svg").write_text("\n".join(picture(screen.split())))
