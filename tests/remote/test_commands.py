"""The commands on a web server, a Hub and an S3 store, all on loopback."""

import functools
import json
import mmap
import os
import subprocess
import sys
import zipfile
import zlib

import boto3
import fsspec
import pytest
import torch
from moto.server import ThreadedMotoServer
from safetensors.torch import load_file

from ckpt_doctor import CheckpointError, convert, diff, scan
from ckpt_doctor.backends.remote import locate_remote
from tests.support.cases import FIXTURES, expected, hashes, target
from tests.support.program import doctor
from tests.support.servers import serving

SHARDED = "hf-zero3-w8-llama"
TOKEN = "hf_" + "x" * 34


def large_file(path):
    """The 1.9 GB Llama of the benchmarks with all weights zero, as holes that take no room on disk."""
    hidden, inner, vocabulary = 2048, 5504, 17321
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"} | {"input_layernorm": (hidden,)}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(8) for name, shape in layer.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, hidden))
    with torch.serialization.skip_data():
        torch.save({f"{name}.weight": torch.empty(shape) for name, shape in shapes.items()}, path)
    crc_of_zeros = functools.cache(lambda size: zlib.crc32(bytes(size)).to_bytes(4, "little"))
    with zipfile.ZipFile(path) as archive, path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        for member in (member for member in archive.infolist() if "/data/" in member.filename):
            crc = data.find(member.filename.encode(), archive.start_dir) - 30  # In the directory, before the name.
            data[crc : crc + 4] = crc_of_zeros(member.file_size)
    return sum(torch.Size(shape).numel() for shape in shapes.values())


def test_a_scan_of_two_gigabytes_takes_a_few_small_requests(tmp_path):
    parameters = large_file(tmp_path / "pytorch_model.bin")

    with serving(tmp_path) as server:
        report = scan(f"{server.url}/pytorch_model.bin")

    [checkpoint] = report.checkpoints
    assert not report.findings
    assert (checkpoint.parameters, checkpoint.bytes // 10**8) == (parameters, 19)
    assert len(server.requests) <= 10
    assert server.sent < 2_000_000


def test_a_conversion_fetches_each_byte_about_once(tmp_path):
    weights = {"a.weight": torch.rand(2500, 2000), "b.weight": torch.rand(900, 700), "b.bias": torch.rand(7)}
    torch.save(weights, tmp_path / "in.pt")

    with serving(tmp_path) as server:
        convert(f"{server.url}/in.pt", to="safetensors", output=tmp_path / "out.safetensors")

    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), weights, rtol=0, atol=0)
    assert server.sent < 1.1 * (tmp_path / "in.pt").stat().st_size
    assert len(server.requests) < 15


def test_a_transposed_tensor_takes_no_request_per_row(tmp_path):
    torch.save(weights := {"weight": torch.rand(1500, 1400).T}, tmp_path / "in.pt")

    with serving(tmp_path) as server:
        convert(f"{server.url}/in.pt", to="safetensors", output=tmp_path / "out.safetensors")
        assert diff(f"{server.url}/in.pt", tmp_path / "out.safetensors").same

    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), weights, rtol=0, atol=0)
    assert len(server.requests) < 30


def test_a_file_that_changes_during_a_conversion_leaves_no_output(tmp_path):
    torch.save({"weight": torch.rand(1000, 1000)}, tmp_path / "in.pt")

    with serving(tmp_path) as server, pytest.raises(CheckpointError) as raised:
        server.before = lambda _: os.utime(tmp_path / "in.pt", (1, 1)) if len(server.requests) > 3 else None
        convert(f"{server.url}/in.pt", to="safetensors", output=tmp_path / "out")

    assert raised.value.finding.code == "input-changed"
    assert os.listdir(tmp_path) == ["in.pt"]


@pytest.mark.parametrize("name", ["epoch=1-step=6.ckpt", "absent.ckpt"])
@pytest.mark.parametrize("verb", ["scan", "scan --json", "allowlist", "show", "convert --to safetensors", "latest"])
def test_no_command_prints_a_credential(tmp_path, verb, name):
    with serving(FIXTURES / "lightning-namespace/input") as server:
        done = doctor(*verb.split(), f"{server.url.replace('//', '//me:hunter2@')}/{name}?sig=hunter2", cwd=tmp_path)

    assert done.stdout + done.stderr
    assert "hunter2" not in done.stdout + done.stderr + "".join(os.listdir(tmp_path))


def test_without_the_extra_the_message_says_how_to_install_it():
    program = "import sys; sys.modules['fsspec'] = None; from ckpt_doctor.cli.main import main; main()"

    done = subprocess.run([sys.executable, "-c", program, "show", "s3://b/a.pt"], capture_output=True, text=True)

    assert done.returncode == 1
    assert "pip install '.[remote]'" in done.stderr


@pytest.fixture
def hub(tmp_path):
    """A private repository, and a way to run the program with the real Hub client pointed at it."""
    with serving(target(SHARDED).parent) as server:
        server.authorization = f"Bearer {TOKEN}"
        home = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        yield lambda *args, token=TOKEN: doctor(*args, env={**os.environ, **home, "HF_TOKEN": token})


def test_a_folder_on_the_hub_converts_to_the_live_weights(hub, tmp_path):
    done = hub("convert", "hf://org/repo@refs/pr/1/checkpoint-4", "--to", "safetensors", "-o", tmp_path / "out")

    assert done.returncode == 0, done.stderr
    assert hashes(tmp_path / "out") == expected(SHARDED)["weights"]
    assert (tmp_path / "out/config.json").exists()


def test_a_pasted_link_is_read_through_the_hub_client(hub):
    done = hub("show", "https://huggingface.co/org/repo/blob/main/checkpoint-4/trainer_state.json", "--json")

    report = json.loads(done.stdout)
    assert (report["path"], report["trainer"]["step"]) == ("hf://org/repo@main/checkpoint-4/trainer_state.json", 4)


@pytest.mark.parametrize(
    ("url", "token", "code"),
    [
        ("hf://org/repo", TOKEN + "y", "access-denied"),
        ("hf://org/repo@v9", TOKEN, "missing-file"),
        ("hf://org/repo/absent.pt", TOKEN, "missing-file"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, url, token, code):
    done = hub("show", url, token=token)

    assert (done.returncode, f"error[{code}]" in done.stderr, TOKEN in done.stderr) == (1, True, False)


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        client = boto3.client("s3", endpoint_url=settings["AWS_ENDPOINT_URL"])
        client.create_bucket(Bucket="runs")
        client.put_object(Bucket="runs", Key="my run/", Body=b"")  # As the AWS console marks a folder.
        for path in filter(os.path.isfile, target(SHARDED).rglob("*")):
            client.upload_file(str(path), "runs", f"my run/{path.relative_to(target(SHARDED).parent)}")
        yield client
        fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.stop()


def test_a_folder_on_s3_is_scanned_converted_and_compared(bucket, tmp_path):
    convert("s3://runs/my run/checkpoint-4/", to="safetensors", output=tmp_path / "out")

    assert hashes(tmp_path / "out") == expected(SHARDED)["weights"]
    assert diff("s3://runs/my run", tmp_path / "out").same
    remote, local = scan("s3://runs/my run"), scan(target(SHARDED))
    assert [(file.verdict, file.needs) for file in remote.files] == [(file.verdict, file.needs) for file in local.files]


def test_an_object_that_is_replaced_on_s3_is_noticed(bucket):
    bucket.put_object(Bucket="runs", Key="a.pt", Body=b"old")
    folder, source = locate_remote("s3://runs/a.pt")
    bucket.put_object(Bucket="runs", Key="a.pt", Body=b"new")

    assert (folder.path, folder.parent, list(folder.files)) == ("s3://runs", None, ["a.pt"])
    with pytest.raises(CheckpointError, match="changed"):
        source.read(0, 3)


@pytest.mark.parametrize("url", ["s3://runs/absent.pt", "s3://absent"])
def test_what_is_not_on_s3_is_missing(bucket, url):
    with pytest.raises(CheckpointError) as raised:
        locate_remote(url)

    assert raised.value.finding.code == "missing-file"


def test_a_store_that_forbids_access_says_so(tmp_path):
    with serving(tmp_path) as server:
        server.before = lambda _: 403
        login = {"AWS_ENDPOINT_URL": server.url, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        done = doctor("show", "s3://runs/a.pt", env={**os.environ, **login})

    assert (done.returncode, "error[access-denied]" in done.stderr) == (1, True)


def test_repair_does_not_repeat_the_signature_of_a_log():
    case = FIXTURES / "hf-crash-tensor-plain"
    with serving(case) as server:
        done = doctor("repair", case / "input", "--log", f"{server.url}/train.log?signature=hunter2")

    assert "train.log?redacted" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr


def test_a_password_with_a_slash_is_refused_unseen(tmp_path):
    with serving(tmp_path) as server:
        done = doctor("show", server.url.replace("://", "://127.0.0.1:hunter/two@") + "/model.pt")

    assert (done.returncode, server.requests) == (2, [])
    assert "%2F" in done.stderr
    assert "hunter" not in done.stderr


def test_a_store_needs_neither_requests_nor_the_hubs_client(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "in.pt")
    program = """
import sys
sys.modules.update(requests=None, urllib3=None, huggingface_hub=None)
import fsspec, ckpt_doctor
fsspec.filesystem("memory").put("in.pt", "memory://run/in.pt")
ckpt_doctor.convert("memory://run/in.pt", output="out.safetensors")
"""

    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)

    assert load_file(tmp_path / "out.safetensors")["w"].tolist() == [1, 1, 1]
