"""python -m benchmarks.dataset FOLDER [--release CHECKOUT] [--rounds N] [--files N]

Times a run that lies beside a dataset of small files, as a Markdown table. The peer is a loop that only lists the
files and reads the start of each. CHECKOUT is the source of an earlier release to compare with.
"""

import argparse
import random
import shutil
import sys
from pathlib import Path

from benchmarks.measure import Command, compare
from benchmarks.run import table

SAVE = Path(__file__).parents[1] / "tests/fixtures/hf-zero3-w8-llama/input/checkpoint-4"
READ_EACH = """
import os, sys
for folder, _, names in os.walk(sys.argv[1]):
    for name in names:
        descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
        os.read(descriptor, 512)
        os.close(descriptor)
"""
FROM_CHECKOUT = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module('ckpt_doctor', run_name='__main__')"
)
CAPTIONS = ["A dog on a beach.", "The cat sleeps.", "In the park", "cars on a road", "Birds", "two people"]
FILES_IN_A_FOLDER = 1000


def write_run(run: Path, count: int) -> None:
    """Images with a caption each, in class folders."""
    if (run / "done").exists():
        return
    shutil.copytree(SAVE, run / SAVE.name, dirs_exist_ok=True)
    chance = random.Random(0)
    for number in range(count // 2):
        folder = run / "data" / f"class_{2 * number // FILES_IN_A_FOLDER}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number:07}.jpg").write_bytes(b"\xff\xd8\xff\xe0" + chance.randbytes(600))
        (folder / f"{number:07}.txt").write_text(chance.choice(CAPTIONS))
    (run / "done").touch()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--files", type=int, default=200_000)
    arguments = parser.parse_args()
    run, output = arguments.folder / f"run-beside-{arguments.files}", arguments.folder / "output"
    write_run(run, arguments.files)
    programs: dict[str, Command] = {"": [sys.executable, "-m", "ckpt_doctor"]}
    if arguments.release:
        programs[", the earlier release"] = [sys.executable, "-c", FROM_CHECKOUT, arguments.release]
    commands: dict[str, Command] = {"reading the start of each file": [sys.executable, "-c", READ_EACH, run]}
    for verb, flags in {"scan": ["--json"], "convert": ["-o", output / "model"], "latest": []}.items():
        commands |= {f"`{verb}`{label}": [*program, verb, run, *flags] for label, program in programs.items()}
    costs = compare(commands, output, arguments.rounds)
    table(
        f"A run beside {arguments.files:,} files",
        "work | time | ratio to `scan` | peak memory | read calls",
        (
            [
                name,
                f"{cost.seconds:.2f} s",
                f"{cost.seconds / costs['`scan`'].seconds:.2f}",
                f"{cost.peak_mb:.0f} MB",
                f"{cost.read_calls:,.0f}",
            ]
            for name, cost in costs.items()
        ),
    )


if __name__ == "__main__":
    main()
