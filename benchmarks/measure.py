"""Runs commands in turns and keeps the medians. Needs Linux, for /proc."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import median

Command = list[str | Path]
ON_ONE_MACHINE = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float
    read_mb: float
    read_calls: float


def made(folder: Path, name: str, module: str) -> Path:
    """The input that a module of `benchmarks` writes under this name, which is kept for later runs.

    It is made in another process, since a child starts with its parent's peak memory.
    """
    path, partial = folder / name, folder / f"{name}.partial"
    if not path.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        command = [sys.executable, "-m", f"benchmarks.{module}", partial, name]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | ON_ONE_MACHINE)
        partial.rename(path)
    return path


def evict(folder: Path) -> None:
    """Take the folder's files out of the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(
    command: Command, output: Path, open_files: int | None, exit_codes: tuple[int, ...], cold: Path | None
) -> Cost:
    """The time includes syncing `output`, an empty folder that the command may write to."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    os.sync()
    if cold:
        evict(cold)

    def limit_open_files() -> None:
        if open_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=limit_open_files)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        io = dict(line.split(": ") for line in Path(f"/proc/{child.pid}/io").read_text().splitlines())
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if written := list(output.rglob("*")):
            subprocess.run(["sync", *written], check=True)
        seconds = time.perf_counter() - start
        if child.returncode not in exit_codes:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    shutil.rmtree(output)
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6, int(io["rchar"]) / 1e6, int(io["syscr"]))


def compare(
    commands: dict[str, Command],
    output: Path,
    rounds: int,
    *,
    warm_up: bool = True,
    open_files: int | None = None,
    exit_codes: tuple[int, ...] = (0,),
    cold: dict[str, Path] | None = None,
) -> dict[str, Cost]:
    """Taking turns spreads the disk's moods over all commands. The warm-up round fills the page cache.

    `cold` has, for some commands, a folder that is taken out of that cache before each of their turns.
    """
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(rounds + warm_up):
        for name, command in commands.items():
            costs[name].append(measure(command, output, open_files, exit_codes, (cold or {}).get(name)))
    return {
        name: Cost(*(median(getattr(cost, field.name) for cost in each[warm_up:]) for field in fields(Cost)))
        for name, each in costs.items()
    }
