"""The stream on a Dask cluster. Each output file has one writer, so no two nodes share a page or a lock."""

from collections.abc import Generator
from functools import partial
from pathlib import Path

from ckpt_doctor.backends.dask import run_on_cluster
from ckpt_doctor.converters.stream.tasks import Done, Task, perform_all
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.staging import sync
from ckpt_doctor.core.parallel import DEFAULT_JOBS, REQUESTS_AT_ONCE


def on_cluster(
    tasks: list[Task], jobs: int | None, with_crcs: bool, address: str
) -> Generator[tuple[Task, Done], None, None]:
    """Perform the tasks on the cluster, and give each with its result, in order."""
    shares: dict[str, dict[int, Task]] = {}
    writers = []
    targets = [""]
    for index, task in enumerate(tasks):
        # A sweep that only checks a CRC goes with the task before it.
        targets = task.targets or targets[-1:]
        writers.append(targets)
        for target in targets:
            shares.setdefault(target, {})[index] = task.only_for(target)
    finished: dict[str, dict[int, Done]] = {}
    index = 0
    for target, results in run_on_cluster(
        address, partial(_write_file, jobs=jobs, with_crcs=with_crcs), list(shares.items())
    ):
        finished[target] = results
        while index < len(tasks) and all(target in finished for target in writers[index]):
            parts = [finished[target].pop(index) for target in writers[index]]
            overflowed = [name for part in parts for name in part.overflowed]
            # Each writer read the bytes itself, so each one's CRCs count.
            if any(part.crcs != parts[0].crcs for part in parts):
                message = "two workers read different bytes from one input"
                raise refusal(Code.INPUT_CHANGED, address, message, "check that all nodes see the same file system")
            output_crcs = [each for part in parts for each in part.output_crcs]
            yield tasks[index], Done(sum(part.written for part in parts), parts[0].crcs, overflowed, output_crcs)
            index += 1


def _write_file(share: tuple[str, dict[int, Task]], jobs: int | None, with_crcs: bool) -> tuple[str, dict[int, Done]]:
    """On a worker, perform all the tasks of one output file."""
    target, tasks = share
    if target and not Path(target).exists():
        message = "a worker cannot see the output folder"
        raise refusal(Code.CLUSTER_FAILURE, target, message, "write to a file system that all nodes mount at one path")
    performed = perform_all(tasks.values(), jobs or DEFAULT_JOBS, jobs or REQUESTS_AT_ONCE, with_crcs)
    results = {index: done for index, (_, done) in zip(tasks, performed, strict=True)}
    if target:
        sync(Path(target))
    return target, results
