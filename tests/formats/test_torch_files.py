import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch

from ckpt_doctor import convert, scan
from ckpt_doctor.core.tensors.dtypes import BY_SAFETENSORS_CODE
from tests.support.conversions import assert_identical, converted, error_codes, refusal_of, saved
from tests.support.crafted import Calls
from tests.support.faults import rezip

MATRIX = torch.arange(24.0).reshape(4, 6)
COMPLEX = torch.complex(MATRIX, MATRIX + 1)
VIEWS = {
    "whole": MATRIX,
    "tied": MATRIX,
    "transposed": MATRIX.T,
    "offset": MATRIX[2:],
    "stepped": MATRIX[:, ::2],
    "expanded": MATRIX[0].expand(3, 6),
    "scalar": MATRIX[1, 2],
    "empty": MATRIX[:0],
    "channels_last": torch.arange(120.0).reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "conjugated": COMPLEX.conj(),
    "negated": torch.complex(MATRIX, MATRIX + 1).conj().imag,
    "parameter": torch.nn.Parameter(MATRIX + 1),
}


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_views_convert_to_their_values(tmp_path, protocol, is_zip):
    path = saved(tmp_path, VIEWS, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)

    assert_identical(converted(path), VIEWS)


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_of_tensors_or_arrays_converts(tmp_path, protocol):
    arrays = {"c": np.arange(6.0).reshape(2, 3), "fortran": np.asfortranarray(np.arange(6).reshape(2, 3))}
    (tmp_path / "tensors.pkl").write_bytes(pickle.dumps(VIEWS, protocol))
    (tmp_path / "arrays.pkl").write_bytes(pickle.dumps(arrays | {"big": arrays["c"].astype(">f8")}, protocol))

    assert_identical(converted(tmp_path / "tensors.pkl"), VIEWS)
    expected = {name: torch.from_numpy(array) for name, array in (arrays | {"big": arrays["c"]}).items()}
    assert_identical(converted(tmp_path / "arrays.pkl"), expected)


def test_every_dtype_of_safetensors_converts(tmp_path):
    noise = torch.randint(0, 2, (4, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {dtype.name: noise.clone().view(getattr(torch, dtype.name)) for dtype in BY_SAFETENSORS_CODE.values()}

    assert_identical(converted(saved(tmp_path, tensors)), tensors)


def test_subclasses_and_tensors_with_attributes_convert(tmp_path):
    tagged = MATRIX.clone()
    tagged.note = "x"

    found = converted(saved(tmp_path, {"sub": MATRIX.as_subclass(Subclass), "tagged": tagged}))

    assert_identical(found, {"sub": MATRIX, "tagged": MATRIX})


def rewritten(path, change):
    members = [change(name, zipfile.ZipFile(path).read(name)) for name in zipfile.ZipFile(path).namelist()]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members:
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(data)
    return path


def test_cuda_storages_convert_without_a_gpu(tmp_path):
    path = rewritten(saved(tmp_path, VIEWS), lambda name, data: (name, data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0")))

    assert b"cuda:0" in path.read_bytes()
    assert_identical(converted(path), torch.load(path, map_location="cpu"))


def test_a_big_endian_file_reads_as_torch_reads_it(tmp_path):
    path = rewritten(saved(tmp_path, VIEWS), lambda name, data: (name, b"big" if name.endswith("byteorder") else data))

    assert not torch.equal(torch.load(path)["whole"], MATRIX)
    assert_identical(converted(path), torch.load(path))


def test_a_file_zipped_again_with_deflate_converts(tmp_path):
    large = torch.rand(1500, 1100)
    tensors = VIEWS | {"large": large[3:], "large transposed": large.T}
    rezip(saved(tmp_path, tensors), zipfile.ZIP_DEFLATED)

    assert_identical(converted(tmp_path / "in.pt"), tensors)


@pytest.mark.parametrize("rename", [lambda name: f"outer/{name}", lambda name: name.partition("/")[2]])
def test_a_file_zipped_at_the_wrong_level_converts_though_torch_refuses_it(tmp_path, rename):
    path = rewritten(saved(tmp_path, VIEWS), lambda name, data: (rename(name), data))

    with pytest.raises(RuntimeError):
        torch.load(path)
    assert scan(path).files[0].verdict == "needs-rewrite"
    assert_identical(converted(path), VIEWS)


def test_a_tensor_past_four_gigabytes_is_found(tmp_path):
    with torch.serialization.skip_data():
        path = saved(tmp_path, {"hole": torch.empty(4_400_000_000, dtype=torch.uint8), "last": torch.empty(3)})
    member = zipfile.ZipFile(path).getinfo("in/data/1")
    with path.open("r+b") as file:
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        file.write(struct.pack("<3f", 1, 2, 3))

    assert member.header_offset > 1 << 32
    assert torch.load(path, mmap=True)["last"].tolist() == [1, 2, 3]
    assert converted(path, key="last")["last"].tolist() == [1, 2, 3]


def test_a_file_whose_data_was_skipped_is_hollow_and_one_without_crcs_is_not(tmp_path):
    with torch.serialization.skip_data():
        hollow = saved(tmp_path, {"a": MATRIX + 1, "b": MATRIX + 2}, "hollow.pt")
    torch.serialization.set_crc32_options(False)
    try:
        unchecked = saved(tmp_path, VIEWS)
    finally:
        torch.serialization.set_crc32_options(True)

    assert refusal_of(hollow).code == "hollow-weights"
    assert_identical(converted(unchecked), VIEWS)


OLD_PARAMETERS = {
    "tensor, then flags": Calls(torch.nn.Parameter, MATRIX, state=(True, False, None)),
    "frozen": Calls(torch.nn.Parameter, MATRIX.T, state=(False, False, {})),
    "all in the state": Calls(torch.nn.Parameter, state=(MATRIX, None, None, True, False)),
    "the state replaces the tensor": Calls(torch.nn.Parameter, MATRIX, state=(MATRIX + 1, None, None, True, False)),
    "variable": Calls(torch.autograd.Variable, MATRIX, state=(True, False, None)),
    "bare variable": Calls(torch.autograd.Variable, MATRIX),
}


@pytest.mark.parametrize("name", OLD_PARAMETERS)
def test_parameters_as_the_first_releases_pickled_them_read_as_torch_reads_them(tmp_path, name):
    path = saved(tmp_path, {"a.weight": OLD_PARAMETERS[name]}, _use_new_zipfile_serialization=False)
    right = torch.load(path, weights_only=False)

    assert_identical(converted(path), right)
    rewritten = torch.load(convert(path, to="torch", output=tmp_path / "out.pt").path)["a.weight"]
    assert type(rewritten) is type(right["a.weight"])
    assert rewritten.requires_grad == right["a.weight"].requires_grad


def test_a_torchscript_archive_gives_its_state_dict(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU())
    torch.jit.script(model).save(tmp_path / "scripted.pt")

    report = scan(tmp_path / "scripted.pt", torch="2.13")

    assert (report.files[0].format, report.files[0].verdict, report.errors) == ("torchscript", "needs-rewrite", [])
    assert_identical(converted(tmp_path / "scripted.pt"), model.state_dict())


def test_the_tar_format_reads_as_torch_reads_it(tmp_path):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "20" if value is MATRIX else None

    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    main = io.BytesIO()
    Pickler(main, 2).dump({"w": MATRIX})
    storage = dumps(1, (10, "cpu", torch.FloatStorage)) + struct.pack("<q", 24) + MATRIX.numpy().tobytes()
    members = {
        "sys_info": dumps({}),
        "pickle": main.getvalue(),
        "tensors": dumps(1, (20, 11, torch.FloatTensor)) + struct.pack("<i4x5q", 2, 2, 3, 1, 6, 1),
        "storages": storage + dumps([(11, 10, 4, 20)]),
    }
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))

    assert_identical(converted(tmp_path / "old.pth"), torch.load(tmp_path / "old.pth", weights_only=False))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_cut_anywhere_is_refused(tmp_path, is_zip):
    whole = saved(tmp_path, {"a": MATRIX, "b": MATRIX + 1}, _use_new_zipfile_serialization=is_zip).read_bytes()

    for length in range(4, len(whole), 7):
        (tmp_path / "in.pt").write_bytes(whole[:length])
        assert "truncated" in error_codes(tmp_path / "in.pt"), length
        assert refusal_of(tmp_path / "in.pt").code == "truncated"


def test_an_overwritten_member_header_is_corrupt(tmp_path):
    path = saved(tmp_path, {"a": MATRIX, "b": MATRIX + 1})
    with path.open("r+b") as file:
        file.seek(zipfile.ZipFile(path).getinfo("in/data/1").header_offset)
        file.write(bytes(30))

    with pytest.raises(RuntimeError, match="corrupted"):
        torch.load(path)
    assert error_codes(path) == [refusal_of(path).code] == ["corrupt"]


def test_a_failed_save_is_named(tmp_path):
    with pytest.raises((pickle.PicklingError, AttributeError)):
        torch.save({"f": lambda: 0}, tmp_path / "in.pt")

    assert "torch.save failed" in refusal_of(tmp_path / "in.pt").message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (bytes(2000), "zeros"),
        (b"Entry not found", "Entry not found"),
    ],
)
def test_what_is_no_checkpoint_is_named(tmp_path, content, words):
    (tmp_path / "model.pt").write_bytes(content)

    (finding,) = scan(tmp_path, torch="2.13").findings

    assert finding.code == "not-a-checkpoint"
    assert words in finding.message
