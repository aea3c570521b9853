import argparse
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ckpt_doctor import CheckpointError, convert, load
from tests.support.cases import FIXTURES, contents, copy_of, target
from tests.support.trainer_runs import tiny_llama
from tests.support.trees import PLAIN_TREES, TORCH_TREES, assert_same_tree, load_restricted, torch_tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def archive(path, folder, **options):
    convert(path, to="safetensors", with_state=True, output=folder / "archive", **options)
    return folder / "archive"


def archive_tree(tree, folder, **options):
    torch.save(tree, folder / "in.pt")
    return archive(folder / "in.pt", folder, **options)


def state_bytes(output):
    return sum(t.nbytes for path in (output / "state").rglob("*.safetensors") for t in load_file(path).values())


def as_state(value):
    """Beside an optimizer's keys, nothing is taken for weights."""
    return {"param_groups": [], "state": value}


@pytest.mark.parametrize("name", TORCH_TREES)
def test_tensors_of_every_kind_come_back_by_load_and_as_a_torch_file(tmp_path, name):
    output = archive_tree(as_state(torch_tree(name)), tmp_path)
    convert(output, to="torch", output=tmp_path / "back")

    original = torch.load(tmp_path / "in.pt", weights_only=False)
    assert_same_tree(load(output), original)
    assert_same_tree(load_restricted(tmp_path / "back" / "in.pt"), original)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(tree=PLAIN_TREES)
def test_any_plain_tree_comes_back_exactly(tmp_path_factory, tree):
    folder = tmp_path_factory.mktemp("tree")
    assert_same_tree(load(archive_tree(as_state(tree), folder)), torch.load(folder / "in.pt", weights_only=False))


def test_numpy_huge_ints_and_objects_come_back_and_the_files_are_strict_json_or_safetensors(tmp_path):
    grid = np.arange(6).reshape(2, 3)
    arrays = [grid, grid, np.asfortranarray(grid), grid[:0], np.array(["a", "bc"]), np.array([[1], None], object)]
    scalars = [np.float32(0.1), np.datetime64("2024-01-02"), np.str_("a"), 1 << 20000, frozenset({1}), float("-inf")]
    tree = [arrays, scalars, np.random.RandomState(0).get_state()]
    args = argparse.Namespace(lr=0.1)
    args.again = args

    output = archive_tree(as_state([tree, args]), tmp_path)

    loaded, stand_in = load(output)["state"]
    assert_same_tree(loaded, tree)
    assert (stand_in.lr, stand_in.again, stand_in._pickled.name) == (0.1, stand_in, "argparse.Namespace")
    for path in (output / "state").iterdir():
        assert load_file(path) if path.suffix != ".json" else json.loads(path.read_text(), parse_constant=pytest.fail)


def test_nesting_deeper_than_json_can_parse(tmp_path):
    (tmp_path / "deep.pkl").write_bytes(b"\x80\x02K\x07" + b"\x85" * 1500 + b".")

    value, depth = load(archive(tmp_path / "deep.pkl", tmp_path)), 0
    while type(value) is tuple:
        value, depth = value[0], depth + 1

    assert (value, depth) == (7, 1500)


def test_an_optimizer_takes_a_bit_identical_next_step(tmp_path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3, 4)).square().sum().backward()
        optimizer.step()

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, amsgrad=True)
    step(model, optimizer)
    output = archive_tree({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path)
    convert(output, to="torch", output=tmp_path / "back")
    step(model, optimizer)

    for state in (load(output), load_restricted(tmp_path / "back" / "in.pt")):
        again = torch.nn.Linear(4, 4)
        resumed = torch.optim.AdamW(again.parameters())
        again.load_state_dict(state["model"])
        resumed.load_state_dict(state["optimizer"])
        step(again, resumed)
        assert_same_tree(again.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("options", "stored"),
    [({}, 8 * 4), ({"max_shard_size": "100"}, 8 * 4), ({"dtype": "bf16"}, 100 * 4), ({"include": ["b"]}, 60 * 4)],
)
def test_weights_are_stored_again_only_where_the_output_differs(tmp_path, options, stored):
    flat = torch.arange(100.0) / 7
    tree = {"model": {"a.weight": flat[3:53], "overlap": flat[40:55], "b": flat[60:], "tied": flat[60:]}, "all": [flat]}

    output = archive_tree(tree, tmp_path, key="model", **options)

    assert state_bytes(output) == stored
    assert_same_tree(load(output), tree)


@pytest.mark.parametrize("case", ["hf-plain-llama", "hf-zero2-w2-qwen2", "hf-zero3-w3-lora", "zero3-w3-bf16-subgroups"])
def test_each_file_of_a_checkpoint_comes_back_under_its_name(tmp_path, case):
    source = target(case)
    output = archive(source, tmp_path)
    convert(output, to="torch", output=tmp_path / "back")

    state = load(output)
    assert contents(tmp_path / "back").keys() == contents(source).keys()
    for name in contents(source):
        if name.endswith(".safetensors"):
            assert_same_tree(
                dict(sorted(load_file(tmp_path / "back" / name).items())),
                dict(sorted(load_file(source / name).items())),
            )
        elif name in ("config.json", "latest"):
            assert (tmp_path / "back" / name).read_bytes() == (source / name).read_bytes()
        elif name.endswith("_optim_states.pt"):
            original = torch.load(source / name, weights_only=False)["optimizer_state_dict"]
            for copy in (state[name], load_restricted(tmp_path / "back" / name)):
                for key in original.keys() & {"base_optimizer_state", "optimizer_state_dict", "fp32_flat_groups"}:
                    assert_same_tree(copy["optimizer_state_dict"][key], original[key])
        elif name.endswith((".pt", ".pth")) and "global_step" not in name:
            assert_same_tree(state[name], torch.load(source / name, weights_only=False))
    assert not any(path.suffix in (".pt", ".pth", ".bin") for path in output.rglob("*"))


def test_hub_shards_come_back_with_their_index(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model", max_shard_size="2KB")

    output = archive(tmp_path / "model", tmp_path)
    convert(output, to="torch", output=tmp_path / "back")

    assert state_bytes(output) == 0
    assert contents(tmp_path / "back") == contents(tmp_path / "model")


def test_zero_masters_are_not_stored_beside_the_merged_weights(tmp_path):
    whole = archive(target("zero3-w2-bf16"), tmp_path / "whole")
    halved = archive(target("zero3-w2-bf16"), tmp_path / "halved", dtype="bf16")

    assert state_bytes(halved) - state_bytes(whole) > 0.8 * (whole / "model.safetensors").stat().st_size - 2000


def test_a_distributed_checkpoint_comes_back_as_torch_joins_it(tmp_path):
    dcp_to_torch_save(target("dcp-fsdp2-w3"), tmp_path / "joined.pt")

    state = load(archive(target("dcp-fsdp2-w3"), tmp_path))

    torch.testing.assert_close(_tensors(state), _tensors(torch.load(tmp_path / "joined.pt")), rtol=0, atol=0)


@pytest.mark.parametrize("metadata", [{"format": "mlx"}, {"author": "me"}, None])
def test_a_safetensors_file_gets_its_own_metadata_back(tmp_path, metadata):
    save_file({"fc.weight": torch.ones(2)}, tmp_path / "weights.safetensors", metadata)

    convert(archive(tmp_path / "weights.safetensors", tmp_path), to="torch", output=tmp_path / "back")

    assert safe_open(tmp_path / "back" / "weights.safetensors", "pt").metadata() == metadata


def test_the_meta_file_of_a_sharded_lightning_checkpoint_comes_back(tmp_path):
    meta = {"global_step": 4, "hyper_parameters": {"width": 2}}
    dcp.save({"state_dict": {"fc.weight": torch.ones(2)}}, checkpoint_id=tmp_path / "last.ckpt", no_dist=True)
    torch.save(meta, tmp_path / "last.ckpt" / "meta.pt")

    convert(archive(tmp_path / "last.ckpt", tmp_path), to="torch", output=tmp_path / "back")

    assert torch.load(tmp_path / "back" / "meta.pt") == meta


def test_every_file_of_the_folder_is_kept_or_named(tmp_path):
    source = copy_of("hf-zero2-w2-qwen2", tmp_path)
    torch.save({"decay": 0.9}, source / "ema.pt")
    (source / "cut.pt").write_bytes((source / "ema.pt").read_bytes()[:200])
    (source / "logs").mkdir()
    for name in ("notes.txt", "global_step4/plan.yaml"):
        (source / name).write_text("mine")

    result = convert(source, with_state=True, output=tmp_path / "out")

    assert load(tmp_path / "out")["ema.pt"] == {"decay": 0.9}
    assert sorted(result.left_out) == ["cut.pt", "global_step4/plan.yaml", "logs/", "notes.txt"]


def test_a_checkpoint_file_is_kept_whatever_its_name_or_subfolder(tmp_path):
    source = copy_of("hf-plain-llama", tmp_path)
    for name in ("ema.bin", "data_state"):
        torch.save({"decay": 0.9}, source / name)
    (source / "extra.pkl").write_bytes(pickle.dumps({"decay": 0.9}))
    (source / "ema").mkdir()
    save_file({"weight": torch.ones(2)}, source / "ema" / "model.safetensors")

    result = convert(source, with_state=True, output=tmp_path / "out")

    state = load(tmp_path / "out")
    assert [state[name] for name in ("ema.bin", "data_state", "extra.pkl")] == [{"decay": 0.9}] * 3
    assert state["ema/model.safetensors"]["weight"].tolist() == [1, 1]
    assert result.left_out == []


def test_restoring_never_writes_over_the_archive(tmp_path):
    output = archive(target("hf-plain-llama"), tmp_path)
    before = contents(output)

    with pytest.raises(CheckpointError, match="one of the inputs"):
        convert(output, to="torch", output=output, force=True)

    assert contents(output) == before


def _tensors(tree):
    return {str(path): leaf for path, leaf in torch.utils._pytree.tree_leaves_with_path(tree) if torch.is_tensor(leaf)}


def test_a_secret_is_redacted_and_the_summary_says_so(tmp_path):
    token = "hf_" + "a" * 34
    torch.save(as_state([argparse.Namespace(hub_token=token, pad_token="padding!"), token]), tmp_path / "in.pt")

    result = convert(tmp_path / "in.pt", to="safetensors", with_state=True, output=tmp_path / "out")

    assert token.encode() not in b"".join(contents(tmp_path / "out").values())
    assert vars(load(tmp_path / "out")["state"][0]) == {"hub_token": "<redacted>", "pad_token": "padding!"}
    assert "2 secrets redacted" in str(result)


def test_a_damaged_state_file_refuses_the_conversion(tmp_path):
    source = copy_of("hf-plain-llama", tmp_path)
    (source / "optimizer.pt").write_bytes((source / "optimizer.pt").read_bytes()[:30_000])

    with pytest.raises(CheckpointError, match=r"optimizer\.pt"):
        archive(source, tmp_path)

    assert not (tmp_path / "archive").exists()


def test_weights_edited_since_are_noticed(tmp_path):
    output = archive_tree({"model": {"weight": torch.ones(4)}, "step": 1}, tmp_path)
    save_file({"weight": torch.zeros(4)}, output / "model.safetensors")

    for read in (load, lambda path: convert(path, to="torch", output=tmp_path / "back")):
        with pytest.raises(CheckpointError, match=r"model\.safetensors") as raised:
            read(output)
        assert raised.value.finding.code == "checksum-mismatch"


def version_1_tree():
    """What tests/fixtures/state-format-1 was made from. Never regenerate it: it stands for files that users keep."""
    weight, ring = torch.arange(6.0).view(2, 3), []
    ring.append((ring,))
    keys = {1: {2}, (3, "a"): frozenset({b"\xff"}), None: [1 << 70, float("nan"), 1j, bytearray(b"a"), "long " * 50]}
    tensors = [weight.T, torch.tensor([1j]).conj(), torch.eye(2).to_sparse(), torch.nn.Parameter(torch.ones(1))]
    arrays = [np.arange(3, dtype="i2"), np.float32(0.5), np.array([None, 1])]
    rest = [keys, ring, tensors, arrays, torch.Size([2]), torch.bfloat16, torch.device("cpu")]
    return {"model": {"weight": weight, "tied": weight}, "optimizer": rest}


def test_format_version_1_still_opens():
    assert_same_tree(load(FIXTURES / "state-format-1"), version_1_tree())


@pytest.mark.parametrize(
    ("name", "old", "new", "code"),
    [
        ("manifest.json", '"format_version": 1', '"format_version": 2', "unsupported-layout"),
        ("manifest.json", '"texts": {}', '"texts": {"../outside": ""}', "corrupt"),
        ("manifest.json", '"in.pt"', '"other.pt"', "missing-file"),
        ("in.pt.tree.json", '"tensor": "weight"', '"tensor": "gone"', "missing-file"),
        ("in.pt.tree.json", '"start": 0', '"start": 4', "missing-file"),
        ("in.pt.tree.json", '"offset": 0', '"offset": 9', "corrupt"),
        ("in.pt.tree.json", '{"ref": 1}', '{"ref": -1}', "corrupt"),
        ("in.pt.tree.json", '"type": "set"', '"type": "module"', "corrupt"),
        ("in.pt.tree.json", '"objects": [', '"objects": [[', "corrupt"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(tmp_path, name, old, new, code):
    path = shutil.copytree(FIXTURES / "state-format-1", tmp_path / "copy") / "state" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))

    with pytest.raises(CheckpointError) as raised:
        convert(tmp_path / "copy", to="torch", output=tmp_path / "back")

    assert raised.value.finding.code == code


def test_an_archive_is_not_archived_again_without_its_state(tmp_path):
    first = archive(target("hf-plain-llama"), tmp_path)

    with pytest.raises(CheckpointError, match="already an output of --with-state"):
        convert(first, with_state=True, output=tmp_path / "second")

    assert not (tmp_path / "second").exists()
