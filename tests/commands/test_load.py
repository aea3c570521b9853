import argparse
import collections
import hashlib
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from ckpt_doctor import CheckpointError, load, open_checkpoint
from tests.support.cases import expected, target
from tests.support.idioms import NAMES, save_idiom
from tests.support.live_weights import assert_same_weights
from tests.support.real_torch import loads
from tests.support.trainer_runs import tiny_llama
from tests.support.trees import TORCH_TREES, assert_same_tree, torch_tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def saved(tmp_path):
    def save(tree):
        torch.save(tree, tmp_path / "in.pt")
        return tmp_path / "in.pt"

    return save


@pytest.mark.parametrize("name", TORCH_TREES)
def test_load_gives_what_torch_does(saved, name):
    path = saved(torch_tree(name))
    assert_same_tree(load(path), torch.load(path, weights_only=False))


@pytest.mark.parametrize("idiom", NAMES)
def test_every_idiom_loads(tmp_path, idiom):
    path = save_idiom(idiom, tmp_path)

    loaded, real = load(path), torch.load(path, weights_only=False)

    assert_same_tree(loaded["weight"], real["weight"])
    if loads(path) or idiom in ("numpy_rng", "numpy_scalar", "numpy_strings", "protocol_5", "huge_int", "frozenset"):
        assert_same_tree(loaded, real)


def test_objects_become_stand_ins_and_nothing_runs(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    tree = [argparse.Namespace(name="a"), collections.defaultdict(list, a=[1]), collections.deque([2]), Payload()]

    args, mapping, queue, call = load(saved(tree))

    assert (vars(args), mapping, queue) == ({"name": "a"}, {"a": [1]}, [2])
    assert call._pickled[:2] == ("posix.mkdir", (str(tmp_path / "marker"),))
    assert not (tmp_path / "marker").exists()


def test_a_sparse_index_out_of_range_is_refused(saved):
    forged = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    with pytest.raises(CheckpointError, match="torch cannot make"):
        load(saved(forged))
    assert load(saved(torch.eye(2).to_sparse())).to_dense().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("read", [load, lambda path: open_checkpoint(path)["w"]])
@pytest.mark.parametrize("view", [slice(None), slice(2, 4)])
def test_a_changed_byte_is_refused(saved, read, view):
    path = saved({"w": torch.full((64,), 7, dtype=torch.uint8)[view]})
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\7\7\6" + b"\7" * 61))

    with pytest.raises(CheckpointError, match="changed after saving"):
        read(path)


def test_a_cut_file_and_an_empty_folder_are_refused(saved, tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint file"):
        load(tmp_path)
    path = saved({"w": torch.ones(1000)})
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(CheckpointError, match="breaks off"):
        load(path)


def test_a_folder_gives_its_files_by_name_and_ranks_stay_apart():
    folder = target("hf-zero2-w2-qwen2")

    loaded = load(folder)

    assert loaded["trainer_state.json"]["global_step"] == 4
    assert_same_tree(loaded["rng_state_1.pth"], torch.load(folder / "rng_state_1.pth", weights_only=False))
    assert len([name for name in loaded if name.startswith("global_step4/")]) == 3


def test_hub_shards_are_joined(tmp_path):
    model = tiny_llama()
    model.save_pretrained(tmp_path, max_shard_size="2KB")

    assert list(load(tmp_path)) == ["model.safetensors"]
    assert_same_weights(load(tmp_path)["model.safetensors"], model.state_dict())
    assert_same_weights(load(tmp_path / "model.safetensors.index.json"), model.state_dict())


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("case", ["zero3-w3-bf16-subgroups", "zero1-w2-bf16-frozen", "dcp-fsdp2-w3", "hf-plain-llama"])
def test_open_checkpoint_gives_the_live_models_weights(case, framework):
    def digest(value):
        data = value if framework == "numpy" else value.reshape(-1).view(torch.uint8).numpy()
        return list(value.shape), hashlib.sha256(data.tobytes()).hexdigest()

    with open_checkpoint(target(case), framework=framework) as weights:
        found = {name: digest(value) for name, value in weights.items()}

    assert found == {name: (each["shape"], each["sha256"]) for name, each in expected(case)["weights"].items()}


def test_open_checkpoint_reads_only_what_is_asked_for(saved):
    tree = {"w": torch.arange(6.0).view(2, 3).T, "sparse": torch.eye(2).to_sparse()}
    weights = open_checkpoint(path := saved(tree))

    assert ("sparse" in weights, "other" in weights, len(weights)) == (True, False, 2)
    assert np.array_equal(weights["w"], tree["w"].numpy())
    assert open_checkpoint(path, framework="torch")["sparse"].is_sparse
    with pytest.raises(CheckpointError, match="numpy cannot hold"):
        weights["sparse"]


def test_a_zip_bomb_is_refused_before_it_is_inflated(saved, tmp_path):
    with zipfile.ZipFile(saved(torch.zeros(20_000_000))) as old, zipfile.ZipFile(tmp_path / "bomb.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))

    with pytest.raises(CheckpointError, match="expansion"):
        load(tmp_path / "bomb.pt")


def test_without_torch_numpy_works_and_load_says_what_is_missing(saved):
    script = """
import sys
sys.modules["torch"] = None
import ckpt_doctor
print(ckpt_doctor.open_checkpoint(sys.argv[1])["w"].astype("f4").tolist())
try:
    ckpt_doctor.load(sys.argv[1])
except ckpt_doctor.CheckpointError as failure:
    print(failure.finding.code)
"""
    path = saved({"w": torch.arange(2, dtype=torch.bfloat16)})
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["[0.0, 1.0]", "missing-package"]
