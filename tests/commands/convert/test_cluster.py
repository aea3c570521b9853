import copyreg
import os
import signal
import subprocess
import sys
import threading
import time
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from ckpt_doctor import CheckpointError, convert
from ckpt_doctor.backends import dask
from tests.support.cases import contents, target
from tests.support.conversions import refusal_of, saved
from tests.support.faults import flip
from tests.support.loras import saved_base, with_lora
from tests.support.servers import range_of, serving

pytestmark = pytest.mark.slow
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
IN_THIS_PROCESS = {"processes": False, "protocol": "tcp://", **LOOPBACK}


@pytest.fixture(scope="module")
def distributed():
    reducers = copyreg.dispatch_table.copy()
    import distributed

    yield distributed
    # Importing distributed changes how every exception is pickled, which the other tests must not see.
    copyreg.dispatch_table.clear()
    copyreg.dispatch_table.update(reducers)


@pytest.fixture(scope="module")
def cluster(distributed):
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **LOOPBACK) as running:
        yield running


@pytest.mark.parametrize("case", ["hf-zero3-w8-llama", "hf-zero2-w2-qwen2", "dcp-fsdp2-w3"])
def test_a_cluster_writes_the_bytes_of_a_local_run(cluster, tmp_path, case):
    convert(target(case), output=tmp_path / "local", max_shard_size="5KB")

    convert(target(case), output=tmp_path / "remote", max_shard_size="5KB", dask=cluster.scheduler_address)

    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_a_cluster_merges_a_lora_as_a_local_run_does(cluster, tmp_path):
    kind = saved_base(tmp_path / "base")
    with_lora(kind.from_pretrained(tmp_path / "base"), use_dora=True).save_pretrained(tmp_path / "adapter")
    options = {"merge_into": tmp_path / "base", "max_shard_size": "5KB"}
    convert(tmp_path / "adapter", output=tmp_path / "local", **options)

    convert(tmp_path / "adapter", output=tmp_path / "remote", dask=cluster.scheduler_address, **options)

    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_a_crc_is_checked_across_the_shards_that_share_its_storage(cluster, tmp_path):
    flat = torch.rand(12_000_000)
    path = saved(tmp_path, {"a": flat[:6_000_001], "b": flat[6_000_001:]})
    flip(path, zipfile.ZipFile(path).getinfo("in/data/0"))

    assert refusal_of(path, max_shard_size="25MB", dask=cluster.scheduler_address).code == "checksum-mismatch"


def test_a_worker_killed_midway_changes_no_byte(cluster, tmp_path):
    path = saved(tmp_path, {str(i): torch.rand(900, 1000).T for i in range(40)})
    convert(path, output=tmp_path / "local", max_shard_size="4MB")
    with cluster.get_client() as client:
        victims = list(client.run(os.getpid).values())[:1]
    killed_with_work_left = []

    def kill_once(done, total):
        if victims:
            killed_with_work_left.append(any(worker.processing for worker in cluster.scheduler.workers.values()))
            os.kill(victims.pop(), signal.SIGKILL)

    convert(path, output=tmp_path / "remote", max_shard_size="4MB", dask=cluster.scheduler_address, progress=kill_once)

    assert killed_with_work_left == [True]
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


@pytest.mark.parametrize("seconds", [[0.3] * 100, [0, 0]], ids=["at work", "with a result that was not fetched"])
def test_a_cluster_that_loses_its_last_worker_is_given_up(distributed, monkeypatch, seconds):
    monkeypatch.setattr(dask, "WORKER_WAIT_SECONDS", 1)
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=True, **LOOPBACK) as running:
        running.wait_for_workers(1)
        results = dask.run_on_cluster(running.scheduler_address, time.sleep, seconds)
        next(results)
        time.sleep(0.1)
        running.scale(0)
        while running.scheduler.workers:
            time.sleep(0.05)

        with pytest.raises(CheckpointError, match="no worker for 1 seconds"):
            list(results)


def test_a_worker_without_the_package_is_reported(distributed, tmp_path):
    path = saved(tmp_path, {"w": torch.ones(2)})
    program = "import sys; sys.modules['ckpt_doctor'] = None; from distributed.cli.dask_worker import main; main()"
    flags = ["--host", "127.0.0.1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with (
        distributed.LocalCluster(n_workers=0, **IN_THIS_PROCESS) as running,
        subprocess.Popen([sys.executable, "-c", program, running.scheduler_address, *flags]) as worker,
    ):
        try:
            finding = refusal_of(path, dask=running.scheduler_address)
        finally:
            worker.kill()

    assert finding.code == "cluster-failure"
    assert "a worker lacks ckpt-doctor" in finding.message


def test_a_worker_of_a_refused_run_does_not_write_into_the_next_one(distributed, tmp_path):
    """fp16 overflows, and the user runs again with bf16 while a worker of the first run still waits for its bytes."""
    count = 1 << 18
    values, gap = torch.linspace(-1, 1, count), torch.zeros(1 << 15)
    tensors = {"a": torch.full((count,), 1e6), "a_gap": gap, "b": values, "b_gap": gap.clone(), "c": values.clone()}
    save_file(tensors, tmp_path / "in.safetensors")
    options = {"max_shard_size": 2 * count + 10, "exclude": "*_gap"}
    convert(tmp_path / "in.safetensors", output=tmp_path / "local", dtype="bf16", **options)
    stalled, released = threading.Event(), threading.Event()

    def stall_the_first_read_of_b(request):
        start, last = range_of(request)
        if last - start >= 4 * count - 1 and not stalled.is_set():
            if start // (4 * count) == 1:
                stalled.set()
                released.wait(60)
            else:
                stalled.wait(60)

    def release_before_the_commit(done, total):
        if done == total:
            released.set()
            time.sleep(1)

    with (
        serving(tmp_path) as server,
        distributed.LocalCluster(n_workers=1, threads_per_worker=4, **IN_THIS_PROCESS) as running,
    ):
        server.before = stall_the_first_read_of_b
        options |= {"output": tmp_path / "out", "dask": running.scheduler_address}
        with pytest.raises(CheckpointError, match="too large"):
            convert(f"{server.url}/in.safetensors", dtype="fp16", **options)
        convert(f"{server.url}/in.safetensors", dtype="bf16", progress=release_before_the_commit, **options)

    assert stalled.is_set()
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


def test_a_scheduler_that_goes_away_is_reported(distributed):
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **IN_THIS_PROCESS) as running:
        results = dask.run_on_cluster(running.scheduler_address, time.sleep, [0.3] * 100)
        next(results)

    with pytest.raises(CheckpointError) as raised:
        list(results)

    assert raised.value.finding.code == "cluster-failure"
