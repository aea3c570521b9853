"""python -m benchmarks.reshard FOLDER [--rounds N] [--output FOLDER]

Prints Markdown tables. FOLDER keeps the inputs between runs, and needs 3 GB of disk that can hold sparse files.
"""

import argparse
import filecmp
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Command, compare, made
from benchmarks.run import BIN, memory, ratio, seconds, table

SCHEDULE_ONLY = """
import sys
from pathlib import Path
from ckpt_doctor.converters.planners.reshard import ReshardOptions, plan_reshard
from ckpt_doctor.converters.stream.schedule import Schedule
from ckpt_doctor.core.values.descent import collector_paused
with collector_paused():
    plan = plan_reshard(ReshardOptions([sys.argv[1]], Path(sys.argv[2]), 384, None, None)).plan
    Schedule((output.name, placement) for output in plan.outputs for placement in output.placements())
"""
ON_A_CLUSTER = """
import sys, distributed, ckpt_doctor
if __name__ == "__main__":
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        ckpt_doctor.reshard(sys.argv[1], 3, sys.argv[2], dask=cluster.scheduler_address)
"""


def reshard(source: Path, out: Path, world_size: int, *flags: str) -> Command:
    return [BIN / "ckpt-doctor", "reshard", source, "--world-size", str(world_size), "-o", out / "new", *flags]


def real_saves(folder: Path, out: Path, rounds: int) -> None:
    rows = []
    for stage, other in ((2, 3), (3, 2)):
        source = made(folder, f"trained-zero{stage}", "reshard_inputs")
        size = sum(path.stat().st_size for path in source.rglob("*.pt")) / 1e6
        commands = {
            "cp -r": ["cp", "-r", source, out / "new"],
            "reshard, 2 to 3 ranks": reshard(source, out, 3),
            f"reshard, 2 to 3 ranks and to stage {other}": reshard(source, out, 3, "--stage", str(other)),
        }
        costs = compare(commands, out, rounds)
        folders = ["--input_folder", source / "global_step1", "--output_folder", out / "new"]
        peer = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders]
        costs |= compare({"ds_to_universal": peer}, out, 1, warm_up=False)
        for name, cost in costs.items():
            # The peer maps its input, which is not counted as a read.
            read = "" if name == "ds_to_universal" else f"{cost.read_mb / size:.2f}"
            rows.append(
                [
                    f"ZeRO-{stage}, {size / 1e3:.2f} GB",
                    name,
                    seconds(cost),
                    ratio(cost, costs["cp -r"]),
                    memory(cost),
                    read,
                ]
            )
    table("A real save", "input | command | time | times cp | peak memory | bytes read per input byte", rows)


def many_ranks(folder: Path, out: Path) -> None:
    source = made(folder, "sparse-70b", "reshard_inputs")
    commands = {
        "--dry-run": reshard(source, out, 384, "--dry-run"),
        "all up to the first byte written": [sys.executable, "-c", SCHEDULE_ONLY, source, out / "new"],
    }
    costs = compare(commands, out, 1, warm_up=False, open_files=256)
    rows = ([name, seconds(cost), memory(cost)] for name, cost in costs.items())
    table("70 B parameters from 512 to 384 ranks, with 256 open files", "step | time | peak memory", rows)


def on_a_cluster(folder: Path, out: Path) -> None:
    source = made(folder, "trained-zero3", "reshard_inputs")
    subprocess.run(reshard(source, out, 3), check=True, stdout=sys.stderr)
    subprocess.run([sys.executable, "-c", ON_A_CLUSTER, source, out / "cluster"], check=True, stdout=sys.stderr)
    names = [str(path.relative_to(out / "new")) for path in (out / "new").rglob("*") if path.is_file()]
    same, _, _ = filecmp.cmpfiles(out / "new", out / "cluster", names, shallow=False)
    shutil.rmtree(out)
    table("--dask", "files | with the bytes of a local run", [[str(len(names)), str(len(same))]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("/dev/shm"), help="where to make the folder for outputs")
    args = parser.parse_args()
    out = args.output / "ckpt-doctor-reshard-benchmark"
    real_saves(args.folder, out, args.rounds)
    many_ranks(args.folder, out)
    on_a_cluster(args.folder, out)


if __name__ == "__main__":
    main()
