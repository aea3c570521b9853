"""Real multi-rank runs on the CPU.

Each rank is forked from a server that has imported the frameworks once, so a run takes about a second, and the global
state of DeepSpeed and accelerate dies with it. Functions and their arguments must be picklable: define them at module
level.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "deepspeed.runtime.zero.muon.muon_optimizer",  # Every ZeRO engine imports it, and with it torch's compiler.
        "peft",
        "pytest",
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
    ]
)


class RankFailed(Exception):
    """The message is the console output of the first rank that failed, its traceback included."""


def run_ranks(count, function, *args, log=None, deadline=180, **kwargs):
    """Call `function` on `count` ranks joined over gloo, and return the list of what they returned.

    With a `count` of None there is one process and no process group. Rank 0's console output goes to `log`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = range(count or 1)
        logs = [Path(log) if log and rank == 0 else folder / f"{rank}.log" for rank in ranks]
        processes = [
            _CONTEXT.Process(target=_run_rank, args=(rank, count, folder, logs[rank], function, args, kwargs))
            for rank in ranks
        ]
        try:
            for process in processes:
                process.start()
            _wait_for(processes, logs, time.monotonic() + deadline)
        finally:
            for process in processes:
                if process.is_alive():  # It may be waiting for a rank that has failed.
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in ranks]


def _wait_for(processes, logs, end):
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ended = wait(list(running), timeout=max(0, end - time.monotonic()))
        if not ended:
            raise TimeoutError(f"ranks {sorted(running.values())} hang; rank 0 wrote:\n{logs[0].read_text()}")
        for rank in sorted(map(running.pop, ended)):
            processes[rank].join()
            if code := processes[rank].exitcode:
                output = logs[rank].read_text() if logs[rank].exists() else ""
                raise RankFailed(f"rank {rank} ended with status {code}:\n{output}")


def _run_rank(rank, count, folder, log, function, args, kwargs):
    with log.open("w") as console:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(console.fileno(), stream.fileno())
    torch.set_num_threads(1)
    if count:
        _join_group(rank, count, folder / "rendezvous")
    (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args, **kwargs)))
    if count:
        torch.distributed.barrier()


def _join_group(rank, count, rendezvous):
    import deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_SIZE=str(count))
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=count)
    # Skips a slow C++ build. The attribute `deepspeed.comm.torch` is torch itself, hence sys.modules.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
