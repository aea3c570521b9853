"""Fetching on many connections from a server that limits them, goes down or is slow."""

import threading
import time

import pytest
import torch
from safetensors.torch import load_file

from ckpt_doctor import CheckpointError, convert
from ckpt_doctor.backends.remote import web
from tests.support.conversions import assert_identical
from tests.support.servers import is_long, range_of, serving


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as running:
        yield running


def test_a_server_that_allows_few_connections_is_read_on_fewer(server, tmp_path):
    weights = {"weight": torch.rand(3000, 3200)}
    torch.save(weights, tmp_path / "in.pt")
    slots, refused, enough = threading.Semaphore(6), [], threading.Event()

    def hold_six_until_another_gives_up(request):
        if not is_long(request):
            return None
        if slots.acquire(blocking=False):
            enough.wait(30)
            slots.release()
            return None
        refused.append(request.headers["Range"])
        if refused.count(request.headers["Range"]) > web.RETRIES:
            enough.set()
        return 503

    server.before = hold_six_until_another_gives_up
    convert(f"{server.url}/in.pt", output=tmp_path / "out.safetensors")

    assert enough.is_set()
    assert_identical(load_file(tmp_path / "out.safetensors"), weights)


def test_a_server_that_goes_down_is_not_asked_for_every_tensor(server, tmp_path):
    layers = [{f"{n}.weight": torch.zeros(40_000), f"{n}.bias": torch.zeros(4)} for n in range(200)]
    torch.save({name: tensor for layer in layers for name, tensor in layer.items()}, tmp_path / "in.pt")
    (tmp_path / "out").mkdir()
    server.before = lambda _: 400 if any((tmp_path / "out").rglob("*.safetensors*")) else None

    with pytest.raises(CheckpointError, match="400 Bad Request"):
        convert(f"{server.url}/in.pt", output=tmp_path / "out/biases.safetensors", include="*.bias")

    assert len(server.requests) < 80


def test_an_interruption_does_not_wait_for_the_downloads(server, tmp_path):
    torch.save({"first": torch.zeros(10), "weight": torch.zeros(3000, 9000)}, tmp_path / "in.pt")
    slow = []

    def trickle_the_later_ranges(request):
        if is_long(request) and range_of(request)[0] > 40_000_000:
            slow.append(request)
            request.cut_after = web.CHUNK
            time.sleep(0.2)

    def interrupt(done, total):
        raise KeyboardInterrupt

    server.before = trickle_the_later_ranges
    with pytest.raises(KeyboardInterrupt):
        convert(f"{server.url}/in.pt", output=tmp_path / "out.safetensors", progress=interrupt)

    assert 0 < len(slow) < 150  # Finishing the 16 downloads would take 24 requests each.
