"""Distributed checkpoints with many chunks, whose metadata and items take the fast ways. torch reads them too."""

import io
import os
import pickle
import pickletools
import random
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.testing import assert_close

from ckpt_doctor import CheckpointError, convert, scan
from tests.support.many_ranks import write_many_ranks
from tests.support.program import doctor
from tests.support.servers import serving


def random_weights(seed, ranks, count=6):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [(ranks * choose.randint(1, 2), *choose.choice([(), (3,), (300,), (2, 1, 2)])) for _ in range(count)]
    return {f"layers.{n}.weight": torch.randn(shape, generator=generator) for n, shape in enumerate(shapes)}


def codes(report):
    return {finding.code for finding in report.errors}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("seed", range(5))
def test_the_weights_are_those_that_torch_loads(tmp_path, seed):
    ranks = random.Random(seed).randint(2, 40)
    weights = random_weights(seed, ranks)
    folder = write_many_ranks(tmp_path / "dcp", weights, ranks, with_moments=True)
    loaded = {"model": {name: torch.empty_like(tensor) for name, tensor in weights.items()}}
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)

    convert(folder, output=tmp_path / "out.safetensors")

    assert_close(load_file(tmp_path / "out.safetensors"), loaded["model"], rtol=0, atol=0)
    assert codes(scan(folder, deep=True)) == set()


def test_chunks_count_against_their_own_limit_only(tmp_path):
    folder = write_many_ranks(tmp_path, dict.fromkeys(map(str, range(200)), torch.ones(20, 3)), 20)

    assert codes(scan(folder, limits={"opcodes": 40_000, "nodes": 10_000})) == set()
    (refused,) = scan(folder, limits={"chunks": 3000}).errors
    assert (refused.code, "--limit chunks=" in refused.help) == ("over-limit", True)


def test_a_changed_value_in_a_late_chunk_fails_its_crc(tmp_path):
    weights = {"weight": torch.arange(64.0).reshape(16, 4)}
    data = write_many_ranks(tmp_path / "dcp", weights, 8) / "__7_0.distcp"
    data.write_bytes(data.read_bytes().replace(weights["weight"][15].numpy().tobytes(), bytes(16)))

    with pytest.raises(CheckpointError) as raised:
        convert(tmp_path / "dcp", output=tmp_path / "out.safetensors")

    assert (raised.value.finding.code, raised.value.finding.path) == ("checksum-mismatch", str(data))


def test_a_late_chunk_of_the_same_length_and_another_shape_is_refused(tmp_path):
    folder = write_many_ranks(tmp_path / "dcp", {"weight": torch.rand(16, 4)}, 8)
    other = write_many_ranks(tmp_path / "other", {"weight": torch.rand(32, 2)}, 8)
    assert (folder / "__7_0.distcp").stat().st_size == (other / "__7_0.distcp").stat().st_size
    os.replace(other / "__7_0.distcp", folder / "__7_0.distcp")

    assert codes(scan(folder)) == {"mixed-shards"}


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("is_called", [True, False])
def test_a_late_chunk_hides_no_global(tmp_path, is_called):
    folder = write_many_ranks(tmp_path / "dcp", random_weights(0, 8), 8)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    chunk = metadata.state_dict_metadata["model.layers.5.weight"].chunks[-1]
    assert type(chunk) is ChunkStorageMetadata
    chunk.extra = MakesAFolder(tmp_path / "marker") if is_called else getattr
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    assert "dangerous-global" in codes(scan(folder))
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("opcodes", [b"2)R0", b"}\x8c\x01acos\nsystem\nsb"], ids=["called", "filled again"])
def test_a_late_object_that_is_misused_is_judged_as_in_any_pickle(tmp_path, opcodes):
    folder = write_many_ranks(tmp_path / "dcp", random_weights(0, 8), 8)
    data = (folder / ".metadata").read_bytes()
    behind = [position + 1 for opcode, _, position in pickletools.genops(data) if opcode.name == "BUILD"][-4]
    for file in (folder / ".metadata", tmp_path / "plain.pkl"):
        file.write_bytes(data[:behind] + opcodes + data[behind:])

    found, plain = ({each.message for each in scan(path).errors} for path in (folder, tmp_path / "plain.pkl"))

    assert found >= plain != set()


def test_a_late_chunk_hides_no_pickle_behind_its_values(tmp_path):
    folder = write_many_ranks(tmp_path, {"weight": torch.rand(8, 4)}, 2)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        with zipfile.ZipFile(folder / place.relative_path) as saved, zipfile.ZipFile(item := io.BytesIO(), "w") as new:
            new.writestr(zipfile.ZipInfo("archive/data.pkl.txt"), "")
            for name in ("data/0", "data.pkl", "version"):
                new.writestr(zipfile.ZipInfo(f"archive/{name}"), saved.read(f"archive/{name}"))
        (folder / place.relative_path).write_bytes(item.getvalue())
        place.length = len(item.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert codes(scan(folder)) == set()
    late = folder / "__1_0.distcp"

    late.write_bytes(late.read_bytes().replace(b"collections\nOrderedDict", b"subprocess\ncheck_output"))

    assert "dangerous-global" in codes(scan(folder))


def test_a_remote_scan_makes_requests_by_file_and_a_convert_checks_each_chunk(tmp_path):
    weights = {f"layers.{n}.weight": torch.rand(4, 70_000) for n in range(12)}
    folder = write_many_ranks(tmp_path / "repo", weights, 4)
    with serving(folder) as server:
        # The Hub's library reads its endpoint once, so only a new process is sure to ask this server.
        env = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}

        assert doctor("scan", "hf://org/repo", env=env).returncode == 0
        assert 4 < len([path for path in server.requests if "signature" in path]) <= 3 * 4 + 1

        doctor("convert", "hf://org/repo", "-o", tmp_path / "out.safetensors", env=env)
        assert_close(load_file(tmp_path / "out.safetensors"), weights, rtol=0, atol=0)

        with open(folder / "__2_0.distcp", "r+b") as file:
            file.write(bytes(100))
        refused = doctor("convert", "hf://org/repo", "-o", tmp_path / "other.safetensors", env=env)
        assert "no item starts at byte 0" in refused.stderr
