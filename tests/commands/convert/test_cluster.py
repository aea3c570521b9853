import copyreg
import os
import signal
import zipfile

import pytest
import torch

from ckpt_doctor import convert
from tests.support.cases import contents, target
from tests.support.conversions import refusal_of, saved
from tests.support.faults import flip


@pytest.fixture(scope="module")
def cluster():
    reducers = copyreg.dispatch_table.copy()
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as running:
        yield running
    # Importing distributed changes how every exception is pickled, which the other tests must not see.
    copyreg.dispatch_table.clear()
    copyreg.dispatch_table.update(reducers)


@pytest.mark.parametrize("case", ["hf-zero3-w8-llama", "hf-zero2-w2-qwen2", "dcp-fsdp2-w3"])
def test_a_cluster_writes_the_bytes_of_a_local_run(cluster, tmp_path, case):
    convert(target(case), output=tmp_path / "local", max_shard_size="5KB")

    convert(target(case), output=tmp_path / "remote", max_shard_size="5KB", dask=cluster.scheduler_address)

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
