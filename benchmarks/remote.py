"""python -m benchmarks.remote FOLDER [--rounds N] [--only SECTION]...

Prints Markdown tables. FOLDER keeps the inputs between runs, and shares them with benchmarks.run.
The inputs come from a server on 127.0.0.1 that waits 30 ms before each answer and sends 20 MB/s on each connection.
"""

import argparse
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import Command, Cost, compare
from benchmarks.run import BIN, Bench, compile_package, memory, seconds, table
from tests.support import servers

WAIT_SECONDS, BYTES_A_SECOND = 0.03, 20e6
HUB = "hf://org/repo"
INPUTS = ("single", "zero3", "dcp", "dcp-columns", "transposed")


class _Paced:
    """The sending side of one connection."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._free_at = stream, 0.0

    def start_answer(self) -> None:
        time.sleep(WAIT_SECONDS)
        self._free_at = time.perf_counter()

    def write(self, data: bytes) -> None:
        self._free_at += len(data) / BYTES_A_SECOND
        time.sleep(max(0, self._free_at - time.perf_counter()))
        self._stream.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def slow_server(folder: Path) -> Iterator[Any]:
    def pace(request: Any) -> None:
        if not isinstance(request.wfile, _Paced):
            request.wfile = _Paced(request.wfile)
        request.wfile.start_answer()

    servers.PAGE = 1000  # As the Hub lists.
    with servers.serving(folder) as server:
        server.before = pace
        yield server


def speed_of_one_connection(server: Any) -> float:
    """Bytes a second of a plain download, measured on the first 60 MB of the largest file."""
    largest = max((path for path in server.folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    url = f"{server.url}/{largest.relative_to(server.folder)}"
    start = time.perf_counter()
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Range": "bytes=0-59999999"})) as answer:
        size = sum(map(len, iter(lambda: answer.read(1 << 20), b"")))
    return size / (time.perf_counter() - start)


def served(bench: Bench, server: Any, *arguments: str | Path) -> tuple[Cost, float, float]:
    """The cost of a command whose Hub is the server, and its requests and bytes."""
    hub = [f"HF_ENDPOINT={server.url}", f"HF_HOME={bench.folder / 'hub-home'}", "HF_HUB_OFFLINE=0", "HF_TOKEN="]
    command: Command = ["env", *hub, BIN / "ckpt-doctor", *arguments]
    server.requests, server.sent = [], 0
    [cost] = compare({"": command}, bench.out, bench.rounds, warm_up=False).values()
    return cost, len(server.requests) / bench.rounds, server.sent / bench.rounds


def reading_all(bench: Bench, name: str) -> None:
    """A folder is read as a Hub repository, where each request for bytes is two: a redirect, and the range."""
    folder = bench.input(name)
    files = [path for path in folder.rglob("*") if path.is_file()]
    everything = sum(path.stat().st_size for path in files)
    weights = (bench.input("single") / "pytorch_model.bin").stat().st_size
    with slow_server(folder) as server:
        url = f"{server.url}/{files[0].name}" if len(files) == 1 else HUB
        speed = speed_of_one_connection(server)

        def row(label: str, needed: int, *arguments: str | Path) -> list[str]:
            cost, requests, sent = served(bench, server, *arguments)
            alone = needed / speed
            times = [f"{alone:.0f} s", f"{alone / cost.seconds:.1f}"]
            return [label, seconds(cost), *times, f"{requests:,.0f}", f"{sent / needed:.2f}", memory(cost)]

        work = [
            ("convert", weights, "convert", url, "--to", "safetensors", "-o", bench.out),
            ("diff with a local copy", weights, "diff", url, folder),
            ("scan --deep", everything, "scan", url, "--deep"),
        ]
        title = f"Remote {name}, where one connection gives {speed / 1e6:.1f} MB/s"
        header = "command | time | one connection | times faster | requests | times fetched | peak memory"
        table(title, header, (row(*each) for each in work))


def scanning(bench: Bench) -> None:
    def row(name: str, chunks: int) -> list[str]:
        folder = bench.input(name)
        with slow_server(folder) as server:
            cost, requests, _ = served(bench, server, "scan", HUB)
        files = len(list(folder.iterdir()))
        return [f"{files}", f"{chunks:,}", f"{requests:,.0f}", f"{requests / files:.1f}", seconds(cost)]

    cases = [("dcp-16-ranks-few-tensors", 16 * 3 * 29), ("dcp-16-ranks", 16 * 3 * 291), ("dcp-64-ranks", 64 * 3 * 291)]
    header = "files | chunks | requests | for each file | time"
    table("Remote scan of a distributed checkpoint", header, (row(*case) for case in cases))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=("scan", *INPUTS))
    arguments = parser.parse_args()
    compile_package()
    bench = Bench(arguments.folder, arguments.rounds)
    for section in arguments.only or ("scan", *INPUTS):
        if section == "scan":
            scanning(bench)
        else:
            reading_all(bench, section)


if __name__ == "__main__":
    main()
