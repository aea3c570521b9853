"""python -m benchmarks.megatron FOLDER [--rounds N]

Prints a Markdown table. FOLDER keeps the inputs between runs, and needs 8 GB of disk.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Command, compare
from benchmarks.run import BIN, memory, ratio, seconds, table

COPY = "cp and sync of the output"


def write(root: Path) -> None:
    """Save a Llama of 1.9 GB in bf16 with TP 4, in both formats, and its tensors as transformers names them."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.support.megatron_saves import Parallelism, save_rank_files, save_torch_dist

    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=19, num_attention_heads=32, num_key_value_heads=4
    )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    weights = {name: torch.rand(shape).bfloat16() for name, shape in shapes.items()}
    save_file(weights, root / "model.safetensors", {"format": "pt"})
    parallel = Parallelism(tensor=4, uses_engine_names=True)
    save_torch_dist(root / "torch_dist", weights, config, parallel)
    save_rank_files(root / "ranks", weights, config, parallel)


def made(folder: Path) -> Path:
    """Made in another process, since a child starts with its parent's peak memory."""
    path, partial = folder / "megatron", folder / "megatron.partial"
    if not path.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        subprocess.run([sys.executable, "-m", "benchmarks.megatron", partial, "--write"], check=True, stdout=sys.stderr)
        partial.rename(path)
    return path


def to_hf(source: Path, out: Path) -> Command:
    return [BIN / "ckpt-doctor", "convert", source, "--to", "hf", "-o", out / "new"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", action="store_true", help="only write the inputs into FOLDER")
    args = parser.parse_args()
    if args.write:
        write(args.folder)
        return
    source, out = made(args.folder), args.folder / "megatron-output"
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
