"""python -m benchmarks.merge FOLDER [--rounds N] [--output FOLDER]

Prints Markdown tables. FOLDER keeps the inputs between runs, and needs 2 GB of disk that can hold sparse files.
The output folder needs 12 GB.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Command, compare, made
from benchmarks.run import BIN, memory, ratio, seconds, table

PEFT = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
base, adapter, output = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
model.merge_and_unload().save_pretrained(output)
"""
IMPORTS = "from peft import PeftModel; from transformers import AutoModelForCausalLM, LlamaForCausalLM"
DIFFERENCES = """
import sys
from safetensors.torch import load_file
ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in sys.argv[1:])
assert ours.keys() == theirs.keys()
print(sum(each.numel() for each in ours.values()), sum(int((ours[name] != theirs[name]).sum()) for name in ours))
print(max(float((ours[name] - theirs[name]).abs().max()) for name in ours))
"""


def merge(source: Path, out: Path) -> Command:
    return [BIN / "ckpt-doctor", "convert", source / "adapter", "--merge-into", source / "base", "-o", out]


def peft(source: Path, out: Path) -> Command:
    return [sys.executable, "-c", PEFT, source / "base", source / "adapter", out]


def beside_peft(source: Path, out: Path, rounds: int) -> None:
    commands = {
        "--merge-into": merge(source, out / "new"),
        "PEFT's load, merge and save": peft(source, out / "new"),
        "of that, its imports": [sys.executable, "-c", IMPORTS],
        "cp -r of the base": ["cp", "-r", source / "base", out / "new"],
    }
    costs = compare(commands, out, rounds)
    rows = ([name, seconds(cost), ratio(cost, costs["--merge-into"]), memory(cost)] for name, cost in costs.items())
    table("Rank 16 on all linear layers of a 1.9 GB base", "command | time | times ours | peak memory", rows)


def same_values(source: Path, out: Path) -> None:
    for command in (merge(source, out / "ours"), peft(source, out / "theirs")):
        subprocess.run(command, check=True, stdout=sys.stderr)
    comparison = [sys.executable, "-c", DIFFERENCES, out / "ours", out / "theirs"]
    values, different, largest = subprocess.check_output(comparison, text=True).split()
    shutil.rmtree(out)
    row = [f"{int(values):,}", f"{int(different):,}", largest]
    table("The two outputs", "values | that differ | largest difference", [row])


def wide(source: Path, out: Path) -> None:
    size = (source / "base/model.safetensors").stat().st_size / 1e9
    [cost] = compare({"": merge(source, out / "new")}, out, 1, warm_up=False).values()
    row = [f"{size:.1f} GB", seconds(cost), memory(cost)]
    table("Four layers, the embedding and the head of a 70 B Llama", "base | time | peak memory", [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("/dev/shm"), help="where to make the folder for outputs")
    args = parser.parse_args()
    out = args.output / "ckpt-doctor-merge-benchmark"
    beside_peft(made(args.folder, "merge-1.9gb", "merge_inputs"), out, args.rounds)
    same_values(made(args.folder, "merge-1.9gb", "merge_inputs"), out)
    wide(made(args.folder, "merge-70b-width", "merge_inputs"), out)


if __name__ == "__main__":
    main()
