"""The bytes of a remote file are right, or the error is clear, whatever the server does."""

import base64
import os
import pickle
import random
import socket
import traceback

import pytest

from ckpt_doctor import CheckpointError
from ckpt_doctor.backends.remote import locate_remote, web
from ckpt_doctor.backends.remote.errors import without_secrets
from ckpt_doctor.backends.remote.hub_address import Address, parse_address
from ckpt_doctor.core.io.storages import Storage
from tests.support.servers import serving

DATA = random.Random(0).randbytes(3_000_001)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(web, "FIRST_WAIT_SECONDS", 0)
    (tmp_path / "data.bin").write_bytes(DATA)
    with serving(tmp_path) as running:
        yield running


def source_on(server, name="data.bin"):
    return locate_remote(f"{server.url}/{name}")[1]


def streamed(source):
    with source.open() as reader:
        return Storage(source, 0, source.size).read(reader)


def failure_of(action):
    with pytest.raises(CheckpointError) as raised:
        action()
    return raised.value.finding


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize("size", [0, 1, 65_536, 262_145, 327_680, len(DATA)])
def test_any_range_equals_the_file(server, size, serves_ranges):
    (server.folder / "a b.bin").write_bytes(DATA[:size])
    server.serves_ranges = serves_ranges
    source, chance = pickle.loads(pickle.dumps(source_on(server, "a%20b.bin"))), random.Random(size)

    assert (source.name, source.size) == ("a b.bin", size)
    for _ in range(20):
        start = chance.randint(0, size)
        length = min(size - start, chance.choice([0, 30, 70_000, 400_000]))
        assert source.read(start, length) == DATA[start : start + length]
    assert streamed(source) == DATA[:size]


def test_a_long_run_is_one_request_for_exactly_its_bytes(server):
    source = source_on(server)
    server.requests, server.sent = [], 0

    with source.open() as reader:
        assert Storage(source, 5, 2_500_000).read(reader) == DATA[5:2_500_005]

    assert (len(server.requests), server.sent) == (1, 2_500_000)


def test_a_large_file_on_a_server_without_ranges_is_refused(server):
    os.truncate(server.folder / "data.bin", 1 << 30)
    server.serves_ranges = False

    assert failure_of(lambda: source_on(server)).code == "no-range-requests"
    assert server.sent < 50_000_000


def test_a_dropped_connection_is_resumed(server):
    server.before = lambda request: setattr(request, "cut_after", 300_000)

    assert streamed(source_on(server)) == DATA
    assert len(server.requests) > 10


def test_a_connection_that_always_drops_is_given_up(server):
    source = source_on(server)
    server.before = lambda request: setattr(request, "cut_after", 0)

    assert failure_of(lambda: streamed(source)).code == "network-error"


def test_a_busy_server_is_asked_again(server):
    answers = [503, 429]
    server.before = lambda _: answers.pop() if answers else None

    assert streamed(source_on(server)) == DATA
    assert not answers


@pytest.mark.parametrize("replacement", [DATA[::-1], DATA[:-1], b""], ids=["same size", "shorter", "empty"])
def test_two_versions_of_a_file_are_never_mixed(server, replacement):
    source = source_on(server)

    def replace_midway(request):
        if len(server.requests) == 2:
            request.cut_after = 1_000_000
        else:
            (server.folder / "data.bin").write_bytes(replacement)

    server.before = replace_midway
    assert failure_of(lambda: streamed(source)).code == "input-changed"


@pytest.mark.parametrize(
    ("status", "code"), [(401, "access-denied"), (403, "access-denied"), (404, "missing-file"), (400, "network-error")]
)
def test_a_refusal_is_named_at_once(server, status, code):
    server.before = lambda _: status

    finding = failure_of(lambda: source_on(server))

    assert (finding.code, str(status) in finding.message, len(server.requests)) == (code, True, 1)


def test_a_login_and_a_signature_are_sent_but_not_shown(server):
    server.authorization = "Basic " + base64.b64encode(b"me:hunter2").decode()

    _, source = locate_remote(server.url.replace("//", "//me:hunter2@") + "/data.bin?signature=hunter2")

    assert source.read(7, 9) == DATA[7:16]
    assert server.requests[-1] == "/data.bin?signature=hunter2"
    assert source.name == "data.bin"
    assert "hunter2" not in source.path + repr(source)


def test_no_secret_is_in_the_traceback_or_log_of_a_failed_connection(server, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}/a.pt?signature=hunter2"
        with pytest.raises(CheckpointError, match="refused") as raised:
            locate_remote(url)

    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_urls_that_differ_only_in_their_query_have_different_paths():
    assert without_secrets("https://host/get?id=1") != without_secrets("https://host/get?id=2")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a.pt", "https://host/a.pt"),
        ("sftp://me:p@ss@host/a@b.pt", "sftp://host/a@b.pt"),
        ("abfs://container@account/a.pt", "abfs://container@account/a.pt"),
        ("hf://org/repo@v1/a.pt", "hf://org/repo@v1/a.pt"),
    ],
)
def test_only_the_login_is_dropped_from_a_url(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("hf://org/repo.v2/", ("model", "org/repo.v2", None, "")),
        ("hf://org/repo@v1/unet/a@b.bin", ("model", "org/repo", "v1", "unet/a@b.bin")),
        ("hf://datasets/org/repo@refs/pr/1/a.pt", ("dataset", "org/repo", "refs/pr/1", "a.pt")),
        ("https://hf.co/org/repo.git", ("model", "org/repo", None, "")),
        ("https://huggingface.co/org/repo?library=peft#use", ("model", "org/repo", None, "")),
        ("https://huggingface.co/org/repo/tree/refs%2Fpr%2F1", ("model", "org/repo", "refs/pr/1", "")),
        ("https://huggingface.co/spaces/org/repo/blob/main/a%20b.pt", ("space", "org/repo", "main", "a b.pt")),
        ("https://huggingface.co/org/repo/resolve/main/a.pt?download=true", ("model", "org/repo", "main", "a.pt")),
    ],
)
def test_hub_addresses_as_people_paste_them(url, address):
    assert parse_address(url) == Address(*address)


@pytest.mark.parametrize("url", ["hf://gpt2", "nonsense://bucket/a.pt", "file:///tmp/a.pt"])
def test_a_url_that_cannot_work_is_wrong_usage(url):
    assert failure_of(lambda: locate_remote(url)).code == "usage"
