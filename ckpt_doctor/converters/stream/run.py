"""Writes output files: runs the tasks, and holds their results against the stored CRCs."""

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng.zlib_ng import crc32_combine

from ckpt_doctor.converters.stream.schedule import Schedule
from ckpt_doctor.converters.stream.tasks import Done, Task, perform_all
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.sources import absolute
from ckpt_doctor.core.io.spool import release_spools
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.parallel import DEFAULT_JOBS, REQUESTS_AT_ONCE, Progress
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
    """Write the files into `folder`, which should be a stage: after an error it holds unfinished files."""
    paths = [Path(absolute(str(folder)), output.name) for output in outputs]
    for output, path in zip(outputs, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(output.size)
    by_target = dict(zip(map(str, paths), outputs, strict=True))
    with collector_paused():
        schedule = Schedule((target, each) for target, output in by_target.items() for each in output.placements())
    with_crcs = any(output.needs_crcs for output in outputs)
    streamed, written = Streamed(), 0
    running_crcs: dict[Storage, int] = {}
    results = _locally(schedule, jobs, with_crcs) if dask is None else _on_cluster(schedule, jobs, with_crcs, dask)
    with ExitStack() as afterwards:
        afterwards.callback(release_spools)
        afterwards.callback(results.close)  # Workers must have stopped before the stage is removed.
        for task, done in results:
            _check_crcs(task, done, running_crcs, schedule)
            if done.overflowed and not allow_lossy:
                message = f"{done.overflowed[0]} has values too large for the new dtype, which would become infinite"
                help = "choose --dtype bf16 or fp32, or accept that with --allow-lossy"
                raise refusal(Code.OVERFLOW, task.input_path, message, help)
            streamed.overflowed |= dict.fromkeys(done.overflowed)
            for target, offset, length, crc in done.output_crcs:
                by_target[target].add_crc(offset, length, crc)
            written += done.written
            if progress:
                progress(written, schedule.total)
    if written != schedule.total:  # What was skipped would read as zeros.
        raise RuntimeError(f"{written:,} bytes of tensors were written where {schedule.total:,} were planned")
    streamed.unchecked_bytes = schedule.unchecked
    del schedule  # With many tensors, it takes as much memory as checking a header does.
    for output, path in zip(outputs, paths, strict=True):
        output.finish(path)
    return streamed


def _locally(schedule: Schedule, jobs: int | None, with_crcs: bool) -> Generator[tuple[Task, Done], None, None]:
    threads = jobs or _default_jobs(schedule)
    return perform_all(schedule.tasks(threads), threads, jobs or REQUESTS_AT_ONCE, with_crcs)


def _default_jobs(schedule: Schedule) -> int:
    if schedule.computes_from_remote:
        return REQUESTS_AT_ONCE  # A formula's reads are not fetched ahead, so each thread is one connection.
    if schedule.is_remote:
        return DEFAULT_JOBS
    # With more threads than cores, some spin on the output file's lock while its holder waits for a core.
    return min(DEFAULT_JOBS, max(2, os.cpu_count() or 1))


def _on_cluster(
    schedule: Schedule, jobs: int | None, with_crcs: bool, address: str
) -> Generator[tuple[Task, Done], None, None]:
    from ckpt_doctor.converters.stream.cluster import on_cluster

    return on_cluster(list(schedule.tasks(jobs or DEFAULT_JOBS)), jobs, with_crcs, address)


def _check_crcs(task: Task, done: Done, running: dict[Storage, int], schedule: Schedule) -> None:
    """Add a task's CRCs to those of each storage so far, and compare the ones that are now complete."""
    for (storage, start, stop, _, is_checked), crc in zip(task.stretches, done.crcs, strict=True):
        if not is_checked:
            continue
        if start:
            crc = crc32_combine(running.pop(storage), crc, stop - start)
        if stop < storage.size:
            running[storage] = crc
        elif crc != storage.crc:
            raise storage.mismatch(crc, schedule.holder(storage))
