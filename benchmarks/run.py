"""python -m benchmarks.run FOLDER [--rounds N] [--only SECTION]... [--release SOURCE]

Prints Markdown tables. FOLDER keeps the inputs between runs, and needs 60 GB of disk.
SOURCE is the source folder of an earlier release, for the sections release and release-small.
"""

import argparse
import compileall
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.measure import ON_ONE_MACHINE, Command, Cost, compare, made

BIN = Path(sys.executable).parent
LOAD_AND_SAVE = """
import sys, torch
from safetensors.torch import save_file
save_file(torch.load(sys.argv[1], mmap=True), sys.argv[2], {"format": "pt"})
"""
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
READ_METADATA = """
import sys
from torch.distributed.checkpoint import FileSystemReader
FileSystemReader(sys.argv[1]).read_metadata()
"""
SAFE_OPEN = """
import sys
from safetensors import safe_open
with safe_open(sys.argv[1] + "/model.safetensors", "numpy") as file:
    for name in sys.argv[2:] or file.keys(): file.get_tensor(name).max()
"""
OPEN_CHECKPOINT = """
import sys, ckpt_doctor
with ckpt_doctor.open_checkpoint(sys.argv[1]) as weights:
    for name in sys.argv[2:] or weights: weights[name].max()
"""
TORCH_HELPER = """
import sys, torch
for path in sys.argv[1:]: print(torch.serialization.get_unsafe_globals_in_checkpoint(path))
"""


def table(title: str, header: str, rows: Iterable[Iterable[str]]) -> None:
    print(f"\n### {title}\n\n| {header} |\n|{' --- |' * (header.count('|') + 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def ratio(cost: Cost, to: Cost) -> str:
    return f"{cost.seconds / to.seconds:.2f}"


def seconds(cost: Cost) -> str:
    return f"{cost.seconds:.2f} s"


def memory(cost: Cost) -> str:
    return f"{cost.peak_mb:,.0f} MB"


def compile_package() -> None:
    """pip compiles what it installs, the peers too, but not an editable package."""
    compileall.compile_dir(Path(__file__).parent.parent / "ckpt_doctor", quiet=1)


class Bench:
    def __init__(self, folder: Path, rounds: int, earlier: Path | None = None) -> None:
        self.folder, self.rounds, self.earlier = folder, rounds, earlier
        self.out = folder / "out"

    def input(self, name: str) -> Path:
        return made(self.folder, name, "inputs")

    def convert(self, name: str, out: Path, *flags: str) -> Command:
        return [BIN / "ckpt-doctor", "convert", self.input(name), "--to", "safetensors", "-o", out, *flags]

    def peer(self, name: str, out: Path) -> tuple[str, Command]:
        if not name.startswith("zero"):
            source = self.input(name) / "pytorch_model.bin"
            return "torch.load + save_file", [sys.executable, "-c", LOAD_AND_SAVE, source, out / "model.safetensors"]
        script = Path(importlib.util.find_spec("deepspeed").origin).parent / "utils" / "zero_to_fp32.py"
        # Run by path, the script's own folder would shadow the standard library's logging.
        copy = shutil.copy(script, self.folder)
        return "zero_to_fp32.py", [sys.executable, copy, self.input(name), out, "--safe_serialization"]

    def disk(self) -> None:
        def row(name: str, *flags: str) -> list[str]:
            as_large_as_output = self.input("single-bf16" if flags else "single") / "pytorch_model.bin"
            copy: Command = ["cp", "--reflink=never", as_large_as_output, self.out]
            commands = {"ours": self.convert(name, self.out, *flags), "cp": copy}
            costs = compare(commands, self.out, self.rounds)
            ours, reads = costs["ours"], f"{costs['ours'].read_mb:,.0f} MB in {costs['ours'].read_calls:,.0f}"
            label = " ".join([name, *flags])
            return [label, seconds(ours), seconds(costs["cp"]), ratio(ours, costs["cp"]), memory(ours), reads]

        cases = [(name,) for name in ("single", "zero2", "zero3", "dcp", "transposed", "dcp-columns")]
        cases += [("single", "--dtype", dtype) for dtype in ("bf16", "fp16")]
        header = "input | convert | cp + sync | ratio | peak memory | read, in calls"
        table("Beside cp, on disk", header, (row(*case) for case in cases))

    def cold(self) -> None:
        def row(name: str) -> list[str]:
            copy: Command = ["cp", "--reflink=never", self.input("single") / "pytorch_model.bin", self.out]
            commands = {"ours": self.convert(name, self.out), "cp": copy}
            cold = {"ours": self.input(name), "cp": self.input("single")}
            ours, copied = compare(commands, self.out, self.rounds, warm_up=False, cold=cold).values()
            return [name, seconds(ours), seconds(copied), ratio(ours, copied)]

        rows = map(row, ("single", "zero3", "dcp-columns", "transposed"))
        table("Beside cp, with the input not in the page cache", "input | convert | cp + sync | ratio", rows)

    def rearranged(self) -> None:
        def row(name: str) -> list[str]:
            path = self.input(name)
            size_mb = sum(file.stat().st_size for file in path.iterdir()) / 1e6
            commands: dict[str, Command] = {
                "convert": self.convert(name, self.out),
                "diff": [BIN / "ckpt-doctor", "diff", path, path],
                "deep": [BIN / "ckpt-doctor", "scan", path, "--deep"],
            }
            convert, diff, deep = compare(commands, self.out, 1, warm_up=False).values()
            return [
                name,
                *(f"{read_mb / size_mb:.2f}" for read_mb in (convert.read_mb, diff.read_mb / 2, deep.read_mb)),
            ]

        rows = map(row, ("transposed", "dcp-columns"))
        table("How often each byte is read", "input | convert | each side of diff | scan --deep", rows)

    def reader(self) -> None:
        def rows(label: str, *names: str) -> Iterable[list[str]]:
            commands: dict[str, Command] = {
                "safetensors' safe_open": [sys.executable, "-c", SAFE_OPEN, self.input("safetensors"), *names]
            }
            for name in ("safetensors", "single", "zero3"):
                commands[f"open_checkpoint of {name}"] = [
                    sys.executable,
                    "-c",
                    OPEN_CHECKPOINT,
                    self.input(name),
                    *names,
                ]
            costs = compare(commands, self.out, self.rounds)
            peer = next(iter(costs.values()))
            return ([label, name, seconds(cost), ratio(cost, peer), memory(cost)] for name, cost in costs.items())

        both = [*rows("all tensors"), *rows("one tensor", "lm_head.weight")]
        table("Reading tensors as numpy arrays", "what | reader | time | ratio | peak memory", both)

    def _beside_release(self, names: tuple[str, ...]) -> None:
        if self.earlier is None:
            return
        compileall.compile_dir(self.earlier / "ckpt_doctor", quiet=1)
        out = Path(f"/dev/shm/ckpt-doctor-benchmark-{os.getpid()}")

        def row(name: str) -> list[str]:
            command = self.convert(name, out)
            commands: dict[str, Command] = {"now": command, "then": ["env", f"PYTHONPATH={self.earlier}", *command]}
            now, then = compare(commands, out, self.rounds).values()
            times = [seconds(now), seconds(then), ratio(then, now)]
            return [name, *times, memory(now), memory(then), f"{now.peak_mb / then.peak_mb:.2f}"]

        header = "input | convert | the release | times faster | memory | the release's | ratio"
        table("Beside an earlier release, into /dev/shm", header, map(row, names))

    def release(self) -> None:
        self._beside_release(("single", "zero3", "dcp", "dcp-columns", "transposed"))

    def release_small(self) -> None:
        self._beside_release(("200k-tensors",))

    def _beside_peers(self, title: str, names: tuple[str, ...], out: Path, *, warm_up: bool = True) -> None:
        def row(name: str) -> list[str]:
            label, command = self.peer(name, out)
            ours, peer = compare(
                {"ours": self.convert(name, out), "peer": command}, out, self.rounds, warm_up=warm_up
            ).values()
            return [name, seconds(ours), memory(ours), label, seconds(peer), memory(peer), ratio(peer, ours)]

        table(title, "input | convert | memory | peer | time | memory | times faster", map(row, names))

    def peers(self) -> None:
        self._beside_peers("Beside the peers, on disk", ("single", "zero2", "zero3"), self.out)

    def shm(self) -> None:
        out = Path(f"/dev/shm/ckpt-doctor-benchmark-{os.getpid()}")
        self._beside_peers("Beside the peers, into /dev/shm", ("single", "zero2", "zero3"), out)

    def export(self) -> None:
        out = Path(f"/dev/shm/ckpt-doctor-benchmark-{os.getpid()}")
        commands = {f"--to {to}": self.convert("fused-moe", out, "--to", to) for to in ("safetensors", "hf")}
        costs = compare(commands, out, self.rounds)
        plain = costs["--to safetensors"]
        rows = ([name, seconds(cost), memory(cost), ratio(cost, plain)] for name, cost in costs.items())
        table("A fused MoE, into /dev/shm", "convert | time | peak memory | ratio", rows)

    def small(self) -> None:
        self._beside_peers("Many small tensors", ("20k-tensors", "200k-tensors"), self.out, warm_up=False)

    def scan(self) -> None:
        tag = self.input("zero3") / "global_step100"
        commands: dict[str, Command] = {
            "ckpt-doctor scan --format json": [BIN / "ckpt-doctor", "scan", tag, "--format", "json"],
            "picklescan": [BIN / "picklescan", "--path", tag],
            "get_unsafe_globals_in_checkpoint": [sys.executable, "-c", TORCH_HELPER, *sorted(tag.iterdir())],
        }
        costs = compare(commands, self.out, 3 * self.rounds)
        ours = next(iter(costs.values()))
        rows = ([name, f"{cost.seconds:.3f} s", ratio(cost, ours)] for name, cost in costs.items())
        table("Scanning 16 ZeRO-3 files", "command | time | ratio to ours", rows)

    def scale(self) -> None:
        commands: dict[str, Command] = {
            "scan": [BIN / "ckpt-doctor", "scan", self.input("zero3-70b")],
            "convert --dry-run": self.convert("zero3-70b", self.out, "--dry-run"),
        }
        costs = compare(commands, self.out, self.rounds, open_files=256)
        rows = ([name, seconds(cost), memory(cost)] for name, cost in costs.items())
        table("70 B parameters on 512 ranks, under ulimit -n 256", "command | time | peak memory", rows)

    def ranks(self) -> None:
        def row(work: str, ours: Command, label: str, peer: Command) -> list[str]:
            own, other = compare({"ours": ours, "peer": peer}, self.out, self.rounds).values()
            return [work, seconds(own), memory(own), label, seconds(other), memory(other), ratio(other, own)]

        large, small = self.input("dcp-512-ranks"), self.input("dcp-128-ranks")
        scan: Command = [BIN / "ckpt-doctor", "scan", large]
        to_torch: Command = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", small]
        rows = [
            row("scan, 512 ranks", scan, "read_metadata", [sys.executable, "-c", READ_METADATA, large]),
            row(
                "convert, 128 ranks", self.convert(small.name, self.out), "dcp_to_torch", [*to_torch, self.out / "a.pt"]
            ),
        ]
        table("FSDP on many ranks", "work | time | memory | peer | time | memory | times faster", rows)

    def runs(self) -> None:
        run = self.input("300-checkpoints")
        commands: dict[str, Command] = {name: [BIN / "ckpt-doctor", name, run] for name in ("scan", "repair")}
        costs = compare(commands, self.out, self.rounds)
        rows = ([name, seconds(cost), memory(cost)] for name, cost in costs.items())
        table("A run of 300 checkpoints", "command | time | peak memory", rows)

    def history(self) -> None:
        run = self.input("500k-entries")
        state = next(run.glob("*/trainer_state.json"))
        commands: dict[str, Command] = {"json.load": [sys.executable, "-c", JSON_LOAD, state]}
        commands |= {name: [BIN / "ckpt-doctor", name, run] for name in ("latest", "repair")}
        costs = compare(commands, self.out, self.rounds)
        peer = costs["json.load"]
        rows = ([name, seconds(cost), ratio(cost, peer), memory(cost)] for name, cost in costs.items())
        table("500,000 log entries", "command | time | ratio | peak memory", rows)

    def memory(self) -> None:
        def row(name: str) -> list[str]:
            path = self.input(name)
            commands: dict[str, Command] = {
                "convert": self.convert(name, self.out),
                "diff": [BIN / "ckpt-doctor", "diff", path, path],
                "deep": [BIN / "ckpt-doctor", "scan", path, "--deep"],
            }
            return [name, *map(memory, compare(commands, self.out, 1, warm_up=False).values())]

        table("Peak memory", "input | convert | diff | scan --deep", map(row, ("zero3", "zero3-10x", "8gb-tensor")))


if __name__ == "__main__":
    sections = ("disk", "cold", "rearranged", "peers", "shm", "reader", "export", "small", "release", "release-small")
    sections += ("scan", "scale", "ranks", "runs", "history", "memory")
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=sections)
    parser.add_argument("--release", type=Path)
    arguments = parser.parse_args()
    os.environ.update(ON_ONE_MACHINE)
    compile_package()
    for section in arguments.only or sections:
        getattr(Bench(arguments.folder, arguments.rounds, arguments.release), section.replace("-", "_"))()
