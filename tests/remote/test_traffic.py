"""How many requests and bytes the commands take that read every value, and that the requests overlap."""

import os
import threading
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from ckpt_doctor import CheckpointError, convert, diff, scan
from tests.support.conversions import assert_identical
from tests.support.faults import flip
from tests.support.program import doctor
from tests.support.servers import is_long, range_of, serving


def deep_codes(url):
    return [finding.code for finding in scan(url, deep=True).findings]


def converts_rightly(url, folder):
    convert(url, output=folder / "out.safetensors")
    assert_identical(load_file(folder / "out.safetensors"), load_file(folder / "same.safetensors"))
    return True


COMMANDS = {
    "convert": converts_rightly,
    "diff": lambda url, folder: diff(url, folder / "same.safetensors").same,
    "deep": lambda url, folder: not deep_codes(url),
}


def saved_twice(folder, weights):
    torch.save(weights, folder / "in.pt")
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "same.safetensors")
    return (folder / "in.pt").stat().st_size


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T], ids=["plain", "transposed"])
def test_many_tensors_share_few_requests_and_come_once(tmp_path, command, view):
    size = saved_twice(tmp_path, {f"layers.{n}.weight": view(torch.rand(200, 100)) for n in range(200)})

    with serving(tmp_path) as server:
        assert COMMANDS[command](f"{server.url}/in.pt", tmp_path)

    assert len(server.requests) < 15
    assert server.sent < 1.1 * size


@pytest.mark.parametrize("command", COMMANDS)
def test_one_large_tensor_comes_on_many_connections_at_once(tmp_path, command):
    saved_twice(tmp_path, {"weight": torch.zeros(3000, 3200)})
    waiting, enough = [], threading.Event()

    def hold_until_ten_wait(request):
        if is_long(request):
            waiting.append(request)
            if len(waiting) >= 10:
                enough.set()
            return None if enough.wait(30) else 400
        return None

    with serving(tmp_path) as server:
        server.before = hold_until_ten_wait
        assert COMMANDS[command](f"{server.url}/in.pt", tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("stored", [(2500, 2400), (64, 100_000)], ids=["square", "long rows"])
def test_a_large_transposed_tensor_comes_once(tmp_path, command, stored):
    size = saved_twice(tmp_path, {"weight": torch.rand(stored).T})

    with serving(tmp_path) as server:
        assert COMMANDS[command](f"{server.url}/in.pt", tmp_path)

    assert server.sent < 1.03 * size


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:, :70_000],
        lambda t: t.view(1600, 4000)[:, :2800],
        lambda t: t.T,
        lambda t: t.view(64, 100, 1000).permute(2, 1, 0),
    ],
    ids=["columns of long rows", "columns of short rows", "transposed", "permuted"],
)
def test_the_one_download_of_a_scattered_tensor_is_held_against_its_crc(tmp_path, view):
    size = saved_twice(tmp_path, {"weight": view(torch.rand(64, 100_000))})

    with serving(tmp_path) as server:
        assert convert(f"{server.url}/in.pt", output=tmp_path / "out.safetensors").unchecked_bytes == 0
        assert server.sent < 1.03 * size
        flip(tmp_path / "in.pt", zipfile.ZipFile(tmp_path / "in.pt").getinfo("in/data/0"))
        with pytest.raises(CheckpointError, match=r"\(weight\) changed after saving"):
            convert(f"{server.url}/in.pt", output=tmp_path / "damaged.safetensors")

    assert_identical(load_file(tmp_path / "out.safetensors"), load_file(tmp_path / "same.safetensors"))
    assert not (tmp_path / "damaged.safetensors").exists()


def test_a_deep_scan_finds_remote_damage_and_remote_nan(tmp_path):
    weights = {"a.weight": torch.rand(2000, 1000), "b.weight": torch.rand(2000, 1000)}
    weights["b.weight"][1234, 5] = torch.nan
    torch.save(weights, tmp_path / "in.pt")
    flip(tmp_path / "in.pt", zipfile.ZipFile(tmp_path / "in.pt").getinfo("in/data/0"))

    with serving(tmp_path) as server:
        found = {finding.code: finding.message for finding in scan(f"{server.url}/in.pt", deep=True).findings}

    assert found.keys() == {"checksum-mismatch", "non-finite"}
    assert "(a.weight)" in found["checksum-mismatch"]
    assert "b.weight (1 NaN, 0 infinite)" in found["non-finite"]


def test_a_request_that_fails_while_fetching_ahead_is_reported(tmp_path):
    saved_twice(tmp_path, {"weight": torch.zeros(3000, 1000)})

    def refuse_the_middle(request):
        first, _ = range_of(request)
        return 403 if 3_000_000 < first < 9_000_000 else None

    with serving(tmp_path) as server:
        server.before = refuse_the_middle
        assert deep_codes(f"{server.url}/in.pt") == ["access-denied"]
        assert "Not every value could be read." in doctor("scan", "--deep", f"{server.url}/in.pt").stdout


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_takes_no_request_per_chunk(tmp_path):
    weights = {f"layers.{n}.weight": torch.rand(200, 100) for n in range(200)}
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "repo", no_dist=True)
    size = (tmp_path / "repo/__0_0.distcp").stat().st_size
    out = tmp_path / "out.safetensors"

    for verb, *rest in [("convert", "-o", out), ("diff", out), ("scan", "--deep")]:
        with serving(tmp_path / "repo") as server:
            # The Hub's library reads its endpoint once, so only a new process is sure to ask this server.
            env = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
            done = doctor(verb, "hf://org/repo", *rest, env=env)

        assert done.returncode == 0, done.stdout + done.stderr
        assert len([path for path in server.requests if "signature" in path]) < 25
        assert server.sent < 2.1 * size
    assert_identical(load_file(out), weights)
