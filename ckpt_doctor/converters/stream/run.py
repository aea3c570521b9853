"""Writes output files: runs the tasks, and holds their results against the stored CRCs."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path

from zlib_ng.zlib_ng import crc32_combine

from ckpt_doctor.converters.stream.schedule import Schedule
from ckpt_doctor.converters.stream.tasks import Done, Sweep, Task, perform
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.parallel import DEFAULT_JOBS, Progress, in_threads
from ckpt_doctor.core.values.descent import collector_paused


@dataclass
class Streamed:
    unchecked_bytes: int = 0
    overflowed: dict[str, None] = field(default_factory=dict)


def write_outputs(
    outputs: Sequence[OutputFile],
    folder: Path,
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
    allow_lossy: bool = False,
    dask: str | None = None,
) -> Streamed:
    """`folder` should be a stage: after an error it holds unfinished files."""
    paths = [(folder / output.name).absolute() for output in outputs]
    for output, path in zip(outputs, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(output.size)
    with collector_paused():
        targets = zip(outputs, map(str, paths), strict=True)
        schedule = Schedule((target, placement) for output, target in targets for placement in output.placements())
    streamed, written = Streamed(), 0
    running_crcs: dict[Storage, int] = {}
    results = _locally(schedule, jobs) if dask is None else _on_cluster(schedule, jobs, dask)
    with closing(results):  # Workers must have stopped before the stage is removed.
        for task, done in results:
            _check_crcs(task, done, running_crcs, schedule)
            if done.overflowed and not allow_lossy:
                message = f"{done.overflowed[0]} has values too large for the new dtype, which would become infinite"
                help = "choose --dtype bf16 or fp32, or accept that with --allow-lossy"
                raise refusal(Code.OVERFLOW, _path_of(task), message, help)
            streamed.overflowed |= dict.fromkeys(done.overflowed)
            written += done.written
            if progress:
                progress(written, schedule.total)
    for output, path in zip(outputs, paths, strict=True):
        output.finish(path)
    streamed.unchecked_bytes = schedule.unchecked
    return streamed


def _locally(schedule: Schedule, jobs: int | None) -> Generator[tuple[Task, Done], None, None]:
    # With more threads than cores, some spin on the output file's lock while its holder waits for a core.
    jobs = jobs or (DEFAULT_JOBS if schedule.is_remote else min(DEFAULT_JOBS, max(2, os.cpu_count() or 1)))
    tasks, to_perform = tee(schedule.tasks(jobs))
    with closing(in_threads(perform, to_perform, jobs)) as results:
        yield from zip(tasks, results, strict=True)


def _on_cluster(schedule: Schedule, jobs: int | None, address: str) -> Generator[tuple[Task, Done], None, None]:
    from ckpt_doctor.converters.stream.cluster import on_cluster

    return on_cluster(list(schedule.tasks(jobs or DEFAULT_JOBS)), jobs, address)


def _check_crcs(task: Task, done: Done, running: dict[Storage, int], schedule: Schedule) -> None:
    stretches = task.stretches if isinstance(task, Sweep) else []
    for (storage, start, stop, _, is_checked), crc in zip(stretches, done.crcs, strict=True):
        if not is_checked:
            continue
        if start:
            crc = crc32_combine(running.pop(storage), crc, stop - start)
        if stop < storage.size:
            running[storage] = crc
        elif crc != storage.crc:
            raise storage.mismatch(crc, schedule.holder(storage))


def _path_of(task: Task) -> str:
    return (task.stretches[0] if isinstance(task, Sweep) else task.tensor.pieces[0]).storage.source.path
