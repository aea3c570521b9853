import argparse
import collections
import datetime
import enum
import os
import pathlib
import zipfile

import numpy as np
import omegaconf
import pytest
import torch

from ckpt_doctor import convert
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.converters.stream.run import write_outputs
from ckpt_doctor.converters.writers.torch.file import TorchFile
from ckpt_doctor.converters.writers.torch.zip import TorchZip
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.sources import InMemory, LocalFile
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.views import whole_storage
from ckpt_doctor.loaders.formats.detection import FileCache
from tests.support.crafted import Calls
from tests.support.idioms import NAMES, save_idiom
from tests.support.real_torch import loads
from tests.support.trees import TORCH_TREES, assert_same_tree, load_restricted, torch_tree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rewrite(path, release="2.13"):
    root = FileCache().load(LocalFile.at(str(path))).root
    file = TorchFile("out.pt", root, choose_release(release)[0], str(path))
    write_outputs([file], path.parent)
    return path.parent / "out.pt", file.changes


@pytest.fixture
def through(tmp_path):
    def run(tree, release="2.13", **options):
        torch.save(tree, tmp_path / "in.pt", **options)
        output, changes = rewrite(tmp_path / "in.pt", release)
        return load_restricted(output), changes

    return run


@pytest.mark.parametrize("idiom", NAMES)
def test_every_idiom_loads_afterwards_using_only_what_the_release_allows(tmp_path, idiom):
    path = save_idiom(idiom, tmp_path)
    for release in ("2.4", "2.13"):
        output, changes = rewrite(path, release)

        assert torch.equal(load_restricted(output)["weight"], torch.arange(6.0).view(2, 3))
        named = FileCache().load(LocalFile.at(str(output))).pickles[0].globals.values()
        assert set(map(str, named)) <= choose_release(release)[0].defaults
    if loads(path):
        assert not changes
        assert_same_tree(load_restricted(output), load_restricted(path))
    elif idiom not in ("empty_bytes", "protocol_4"):
        assert changes


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", TORCH_TREES)
def test_tensors_of_every_kind_come_out_as_torch_reads_the_input(tmp_path, name, mmap):
    torch.save(torch_tree(name), tmp_path / "in.pt")

    output, changes = rewrite(tmp_path / "in.pt")

    assert_same_tree(load_restricted(output, mmap=mmap), torch.load(tmp_path / "in.pt", weights_only=False))
    assert not changes
    assert zipfile.ZipFile(output).testzip() is None


@pytest.mark.parametrize("legacy", [False, True])
def test_the_data_is_aligned_the_crcs_are_right_and_the_bytes_repeat(tmp_path, legacy):
    torch.save([torch.arange(n) for n in range(1, 14)], tmp_path / "in.pt", _use_new_zipfile_serialization=not legacy)

    output, _ = rewrite(tmp_path / "in.pt")
    first = output.read_bytes()

    assert [tensor.data_ptr() % 64 for tensor in load_restricted(output, mmap=True)] == [0] * 13
    assert zipfile.ZipFile(output).testzip() is None
    assert rewrite(tmp_path / "in.pt")[0].read_bytes() == first


def test_a_deflated_big_endian_input_becomes_stored_and_little_endian(tmp_path):
    torch.save(tree := torch_tree("views"), tmp_path / "little.pt")
    with zipfile.ZipFile(tmp_path / "little.pt") as old, zipfile.ZipFile(tmp_path / "big.pt", "w", 8) as new:
        for name in old.namelist():
            data = old.read(name)
            data = np.frombuffer(data, "f4").byteswap().tobytes() if "/data/" in name else data
            new.writestr(name, b"big" if name.endswith("byteorder") else data)
    assert_same_tree(load_restricted(tmp_path / "big.pt"), tree)

    output, _ = rewrite(tmp_path / "big.pt")

    assert_same_tree(load_restricted(output, mmap=True), tree)
    assert zipfile.ZipFile(output).testzip() is None


def test_sizes_and_offsets_past_4_gib(tmp_path):
    torch.save([torch.zeros(1), torch.arange(3.0)], tmp_path / "in.pt")
    small = whole_storage(Storage.holding(np.arange(3, dtype="f4").tobytes(), "in"))
    huge = whole_storage(Storage(InMemory("in", b""), 0, 2**32 + 8, crc=1))
    with zipfile.ZipFile(tmp_path / "in.pt") as old:
        file = TorchZip("out.pt", old.read("in/data.pkl"), {"huge": huge, "0": small, "1": small})
    with open(tmp_path / "out.pt", "wb") as out:  # The huge member stays a hole.
        out.truncate(file.size)
        for placement in list(file.placements())[1:]:
            os.pwrite(out.fileno(), np.arange(3, dtype="f4").tobytes(), placement.offset)

    file.finish(tmp_path / "out.pt")

    assert zipfile.ZipFile(tmp_path / "out.pt").getinfo("archive/data/huge").file_size == 2**32 + 8
    reader = torch._C.PyTorchFileReader(str(tmp_path / "out.pt"))
    assert reader.get_record("data/1") == np.arange(3, dtype="f4").tobytes()


def test_a_changed_byte_is_refused_with_the_tensors_name(tmp_path):
    torch.save({"model": {"w": torch.full((64,), 7, dtype=torch.uint8)}}, path := tmp_path / "in.pt")
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\7" * 63 + b"\6"))

    with pytest.raises(CheckpointError, match=r"model\.w") as raised:
        rewrite(path)

    assert raised.value.finding.code == "checksum-mismatch"


def test_a_dtype_that_the_release_lacks_is_refused_by_name(through):
    with pytest.raises(CheckpointError, match=r"(?s)a\.ids has dtype uint16, which torch 2\.5 .*--torch 2\.6"):
        through({"a": {"ids": torch.ones(2, dtype=torch.uint16)}}, "2.5")


def test_a_whole_module_becomes_its_state_dict_and_no_tensor_is_lost(through):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[1].register_buffer("cache", torch.arange(2.0), persistent=False)

    loaded, [change] = through(model)

    assert list(loaded) == list(model.state_dict())
    assert all(torch.equal(loaded[name], value) for name, value in model.state_dict().items())
    assert loaded["0.weight"] is loaded["2.weight"] and not loaded["0.weight"].requires_grad
    assert_same_tree(loaded.other_tensors, {"1.cache": torch.arange(2.0)})
    assert "Sequential became its state_dict" in change


class Colour(enum.Enum):
    RED = 1


class Tagged(torch.Tensor):
    def __getstate__(self):
        return {"tag": "a", "data": 5}


class Config(dict):
    pass


def test_objects_become_the_data_that_they_hold(through):
    args = argparse.Namespace(out=pathlib.Path("/runs/a"), colour=Colour.RED, best=np.float32(0.5), act=torch.relu)
    args.again = args
    config = Config(lr=0.1)
    config.source = "file"
    names = np.array([["a", "b"]], order="F")
    tree = [args, config, omegaconf.OmegaConf.create({"a": {"b": [1, None]}}), names, np.array([{"x": 1}, None])]

    (args, config, *rest), changes = through(tree)

    assert args.pop("again") is args
    assert args == {"out": "/runs/a", "colour": 1, "best": 0.5, "act": "torch._C._VariableFunctionsClass.relu"}
    assert (config, config.source) == ({"lr": 0.1}, "file")
    assert rest == [{"a": {"b": [1, None]}}, [["a", "b"]], [{"x": 1}, None]]
    assert "0.out: pathlib.PosixPath became a string" in changes


def test_numpy_arrays_keep_their_values_in_any_order_of_bytes_and_axes(through):
    base = np.arange(6).reshape(2, 3)
    arrays = [base.astype(">f4"), np.asfortranarray(base), base.astype("u2"), np.array(3.0), base[:0]]

    for release in ("2.4", "2.13"):
        loaded, _ = through(arrays, release)
        assert [np.asarray(each).tolist() for each in loaded] == [each.tolist() for each in arrays]


def test_numpy_draws_the_same_numbers_from_a_rewritten_state(through):
    source, restored = np.random.RandomState(3), np.random.RandomState(4)
    source.normal()

    restored.set_state(through(source.get_state())[0])

    assert restored.normal(size=700).tolist() == source.normal(size=700).tolist()


def test_no_entry_is_lost_when_keys_change(through):
    tree = {Colour.RED: "enum", 1: "int", frozenset({2}): "set", (2,): "tuple", pathlib.Path("a"): "path"}

    loaded, changes = through(tree | {(frozenset({3}),): "nested", frozenset({4}): "alone"})

    assert list(loaded.values()) == [*tree.values(), "nested", "alone"]
    assert (loaded[1], loaded[2,], loaded["a"], loaded[4,]) == ("int", "tuple", "path", "alone")
    assert any("a key that is a frozenset became a tuple" in change for change in changes)


def test_a_subclass_keeps_its_values_whatever_its_attributes_are_called(through):
    loaded, changes = through({"w": torch.arange(3.0).as_subclass(Tagged)})

    assert type(loaded["w"]) is torch.Tensor and loaded["w"].tolist() == [0, 1, 2]
    assert vars(loaded["w"]) == {"tag": "a", "saved_data": 5}
    assert "Tagged became a plain tensor" in changes[0]


def test_older_and_newer_releases_get_what_they_accept(through):
    assert through([{1}, 2j, b"\xff"], "2.4")[0] == [[1], (0.0, 2.0), "\xff"]
    assert through([{1}, 2j, b"\xff"], "2.5")[0] == [[1], (0.0, 2.0), b"\xff"]
    assert through(torch_tree("nested"), "2.15")[0]["args"][0].tolist() == [1, 1, 0, 1, 2]


def test_a_call_that_would_run_code_becomes_data(through, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    assert through([Payload()])[0] == [str(tmp_path / "marker")]
    assert not (tmp_path / "marker").exists()


def test_shared_references_are_not_expanded(through):
    tree = collections.OrderedDict()
    for _ in range(60):
        tree = (argparse.Namespace(a=tree, b=tree),) * 2

    loaded, _ = through(tree)

    assert loaded[0] is loaded[1] and loaded[0]["a"] is loaded[0]["b"]


def test_dates_and_times_become_iso_strings(tmp_path):
    zone = datetime.timezone(datetime.timedelta(hours=-5))
    moments = [datetime.date(2020, 1, 2), datetime.time(3, 4), datetime.datetime(2020, 1, 2, 3, tzinfo=zone)]
    torch.save([*moments, Calls(datetime.date, b"bad")], tmp_path / "in.pt")

    convert(tmp_path / "in.pt", to="torch", torch="2.13")

    assert torch.load(tmp_path / "in.weights.pt") == [*(moment.isoformat() for moment in moments), b"bad"]


def written_for(tree, tmp_path, release="2.13"):
    torch.save(tree, tmp_path / "in.pt")
    root = FileCache().load(LocalFile.at(str(tmp_path / "in.pt"))).root
    return TorchFile("out.pt", root, choose_release(release)[0], "in.pt")


@pytest.mark.parametrize("legacy", [False, True])
def test_numpy_scalars_and_rng_states_change_without_loss(tmp_path, legacy):
    saved, resumed = np.random.RandomState(3), np.random.RandomState(4)
    scalars = [np.float32(0.1), np.int64(7), np.bool_(True), np.str_("adam")]
    file = written_for({"rng": saved.get_state(legacy=legacy), "scalars": scalars}, tmp_path)

    write_outputs([file], tmp_path)

    loaded = load_restricted(tmp_path / "out.pt")
    resumed.set_state(loaded["rng"])
    assert (resumed.random(), loaded["scalars"]) == (saved.random(), scalars)
    assert file.changes
    assert not file.losses


LOSSY = {
    "class": torch.nn.GELU,
    "array": np.arange(3),
    "object": argparse.Namespace(lr=1),
    "frozenset": frozenset({1}),
    "long double": np.longdouble(1),
    "date": np.datetime64("2020-01-01"),
    "bytes": b"\xff",
    "key": {pathlib.PurePosixPath("a"): 1},
}


@pytest.mark.parametrize("name", LOSSY)
def test_a_change_that_the_loading_program_would_notice_is_a_loss(tmp_path, name):
    file = written_for({"step": np.int64(7), "odd": LOSSY[name]}, tmp_path, "2.4")

    assert file.losses == file.changes[1:]
    assert file.losses[0].startswith("odd")
