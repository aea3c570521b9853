"""A Hub that is busy, silent or hangs up is asked again, and given up in the end."""

import threading

import pytest
from huggingface_hub import constants

from ckpt_doctor import CheckpointError
from ckpt_doctor.backends.remote import locate_remote, web
from tests.support.servers import serving

REQUESTS = {"commit": "/revision/main", "listing": "0000", "next page": "?cursor=3"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in "abcd":
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(web, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("HF_TOKEN", "none")
    with serving(tmp_path) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


def listing():
    return list(locate_remote("hf://org/repo@main")[0].files)


def hang_up(request):
    raise ConnectionResetError


@pytest.mark.parametrize("trouble", [lambda request: 503, hang_up], ids=["busy", "hangs up"])
@pytest.mark.parametrize("which", REQUESTS)
def test_each_request_is_repeated(hub, which, trouble):
    troubles = [trouble]
    hub.before = lambda request: troubles and request.path.endswith(REQUESTS[which]) and troubles.pop()(request)

    assert listing() == list("abcd")
    assert not troubles


@pytest.mark.parametrize("which", REQUESTS)
def test_a_request_that_is_never_answered_ends_as_a_network_error(hub, monkeypatch, which):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    over = threading.Event()
    hub.before = lambda request: request.path.endswith(REQUESTS[which]) and over.wait()

    with pytest.raises(CheckpointError) as raised:
        listing()
    over.set()

    assert raised.value.finding.code == "network-error"
    assert sum(path.endswith(REQUESTS[which]) for path in hub.requests) == 5
