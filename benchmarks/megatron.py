"""python -m benchmarks.megatron FOLDER [--rounds N]

Prints a Markdown table. FOLDER keeps the inputs between runs, and needs 8 GB of disk.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Command, compare, made
from benchmarks.run import BIN, memory, ratio, seconds, table

COPY = "cp and sync of the output"


def to_hf(source: Path, out: Path) -> Command:
    return [BIN / "ckpt-doctor", "convert", source, "--to", "hf", "-o", out / "new"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    source, out = made(args.folder, "megatron", "megatron_inputs"), args.folder / "megatron-output"
    model = source / "model.safetensors"
    commands: dict[str, Command] = {
        COPY: ["cp", "--reflink=never", model, out],
        "torch_dist": to_hf(source / "torch_dist", out),
        "rank files": to_hf(source / "ranks", out),
    }
    costs = compare(commands, out, args.rounds)
    rows = ([name, seconds(cost), ratio(cost, costs[COPY]), memory(cost)] for name, cost in costs.items())
    title = f"convert --to hf of a Llama of {model.stat().st_size / 1e9:.2f} GB with TP 4"
    table(title, "from | time | times the copy | peak memory", rows)
    for name in ("torch_dist", "ranks"):
        subprocess.run(to_hf(source / name, out), check=True, stdout=sys.stderr)
        subprocess.run([BIN / "ckpt-doctor", "diff", out / "new", model], check=True, stdout=sys.stderr)
        shutil.rmtree(out)


if __name__ == "__main__":
    main()
