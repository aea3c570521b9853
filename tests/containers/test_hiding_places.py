"""A pickle that would write a marker fails the gate wherever it is put, and is never run."""

import contextlib
import gzip
import io
import lzma
import pickle
import struct
import tarfile
import zlib
from functools import partial

import cloudpickle
import joblib
import numpy as np
import pytest
import torch
from safetensors.torch import save

import ckpt_doctor
from ckpt_doctor import CheckpointError, scan
from tests.support.carriers import (
    PAYLOADS,
    WritesMarker,
    agent_of,
    matrix,
    members_of,
    tar_of,
    torch_bytes,
    write_case,
    written,
    zip_of,
)
from tests.support.cases import copy_of
from tests.support.program import doctor

CLEAN = {"model.safetensors": save({"w": torch.ones(2)}, {"format": "pt"})}


def errors_beside_clean_weights(folder, files):
    return {finding.code for finding in scan(write_case(folder, CLEAN | files), torch="2.13").errors}


def test_every_case_of_the_matrix_fails_the_gate_and_none_is_run(tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    cases = [files for group in matrix(marker).values() for files in group]

    (tmp_path / "cases").mkdir()
    monkeypatch.chdir(tmp_path / "cases")

    for number, files in enumerate(cases):
        folder = tmp_path / "cases" / str(number)
        assert "dangerous-global" in errors_beside_clean_weights(folder, files), (number, list(files))
        named = folder / next(iter(files))
        if "unzipped" not in named.parts:
            assert scan(named, torch="2.13").errors, (number, named)
        if number % 7 == 0:
            for command in (ckpt_doctor.allowlist, ckpt_doctor.load, ckpt_doctor.repair, ckpt_doctor.convert):
                with contextlib.suppress(CheckpointError):
                    command(named)

    assert len(cases) > 400
    assert not marker.exists()
    assert {path.name for path in tmp_path.iterdir()} == {"cases"}


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("model.pt", lambda path: torch.load(path, weights_only=False)),
        ("protocol0.bin", lambda path: pickle.loads(path.read_bytes())),
        ("labels.npy", lambda path: np.load(path, allow_pickle=True)),
        ("in_array.joblib", joblib.load),
        ("compressed.pkl", joblib.load),
    ],
)
def test_the_real_loader_does_write_the_marker(tmp_path, name, load):
    (tmp_path / name).write_bytes(PAYLOADS[name](WritesMarker(tmp_path / "marker")))

    load(tmp_path / name)

    assert (tmp_path / "marker").exists()


def padded_npy(data):
    header = b"{'descr': '\\x7cO', 'fortran_order': False, 'shape': (1,), }" + b" " * 3000 + b"\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + data


def twice_the_same_name(data):
    with pytest.warns(UserWarning, match="Duplicate"):
        return zip_of([("a.pkl", data), ("a.pkl", pickle.dumps(1))])


def of_unknown_type(data):
    entry = tarfile.TarInfo("a")
    entry.size, entry.type = len(data), b"Z"
    return entry.tobuf() + data.ljust(2048, b"\0")


TRICKS = {
    "after a long string": ("a.txt", lambda data: b"V" + b"x" * 300_000 + b"\n0" + data),
    "after counted bytes": ("a.txt", lambda data: b"T" + struct.pack("<I", 300_000) + bytes(300_000) + b"0" + data),
    "after many opcodes": ("a.txt", lambda data: b"N0" * 5000 + data),
    "after a harmless pickle": ("a.txt", lambda data: b"N." + data),
    "after a number that only C reads": ("a.txt", lambda data: b"I010\n0" + data),
    "after many opcodes and such a number": ("a.txt", lambda data: b"N0" * 5000 + b"I010\n0" + data),
    "without its last opcode": ("a.txt", lambda data: data[:-1]),
    "posing as GGUF": ("a.gguf", lambda data: b"GGUF\3\0\0\0\0" + b"0" + data),
    "posing as safetensors": ("a.txt", lambda data: b"U\x08\0\0\0\0\0\0{}0" + data),
    "behind an unusual npy header": ("a.npy", padded_npy),
    "in a zip behind other bytes": ("a.zip", lambda data: b"#!/bin/sh\n" + zip_of({"a": data})),
    "hidden by a member of the same name": ("a.zip", twice_the_same_name),
    "in a second tar": ("a.tar", lambda data: tar_of({"a": b"words"}) + tar_of({"b": data})),
    "in a tar member of unknown type": ("a.tar", of_unknown_type),
    "in a tar that is cut": ("a.tar", lambda data: tar_of({"a": data, "b": bytes(9000)})[:5000]),
    "in a tar that starts like a zlib stream": ("a.tar", lambda data: tar_of({"x^": data}, "", tarfile.GNU_FORMAT)),
    "in a second gzip stream": ("a.gz", lambda data: gzip.compress(data[:3]) + gzip.compress(data[3:])),
    "in LZMA with a small dictionary": (
        "a.joblib",
        lambda data: lzma.compress(data, lzma.FORMAT_ALONE, filters=[{"id": lzma.FILTER_LZMA1, "dict_size": 4096}]),
    ),
    "under the name of safetensors": ("a.safetensors", lambda data: b"\x80\x04\x95" + bytes(8) + data),
    "posing as safetensors, with a protocol": ("a.bin", lambda data: b"\x80\x02U\x06\0\0\0\0{}0" + data),
    "in an agent that was unzipped": ("data", lambda data: members_of(agent_of({"policy_class": data}))["data"]),
    "behind a function of an agent": (
        "a.zip",
        lambda data: agent_of({"lr_schedule": cloudpickle.dumps(lambda: 1, 2)[:-1] + b"0" + data}),
    ),
    "in a zlib stream that is cut": ("a.joblib", lambda data: zlib.compress(data + bytes(999))[:-6]),
    "beside a torch file's members": ("a.zip", lambda data: zip_of({"a/data.pkl": pickle.dumps(1), "b": data})),
}


@pytest.mark.parametrize("trick", TRICKS)
def test_a_disguise_does_not_pass(tmp_path, trick):
    name, disguise = TRICKS[trick]
    data = disguise(pickle.dumps(WritesMarker(tmp_path / "marker"), 0))

    assert errors_beside_clean_weights(tmp_path, {name: data}) & {"dangerous-global", "undetermined"}


def save_legacy(file, value):
    torch.save(value, file, _use_new_zipfile_serialization=False)


WRITERS = {
    "numbers": (lambda file, _: np.save(file, np.arange(300)), np.load),
    "text": (lambda file, _: np.save(file, np.array(["one", "three"])), np.load),
    "objects": (lambda file, value: np.save(file, np.array([value], object)), partial(np.load, allow_pickle=True)),
    "pickle": (lambda file, value: pickle.dump(value, file), pickle.load),
    "legacy": (lambda file, value: save_legacy(file, [torch.ones(3), value]), partial(torch.load, weights_only=False)),
}


@pytest.mark.parametrize(
    "kinds",
    [
        "numbers text objects",
        "numbers pickle",
        "objects objects",
        "pickle numbers objects",
        "legacy pickle",
        "legacy legacy objects",
    ],
)
def test_the_last_of_several_saves_to_one_handle_is_judged(tmp_path, kinds):
    *firsts, last = kinds = kinds.split()
    buffer, marker = io.BytesIO(), tmp_path / "marker"
    for kind in firsts:
        WRITERS[kind][0](buffer, 1)
    harmless = buffer.getvalue()
    WRITERS[last][0](buffer, WritesMarker(marker))

    name = "a.npy" if harmless.startswith(b"\x93") else "a.pkl"
    files = {name: buffer.getvalue()}
    assert errors_beside_clean_weights(tmp_path / "plain", files) == {"dangerous-global"}
    assert errors_beside_clean_weights(tmp_path / "packed", {"a.zip": zip_of(files)}) == {"dangerous-global"}
    assert "dangerous-global" in {finding.code for finding in scan(tmp_path / "plain" / name).errors}
    assert errors_beside_clean_weights(tmp_path / "harmless", {name: harmless}) == set()
    assert not marker.exists()
    with (tmp_path / "plain" / name).open("rb") as file:
        for kind in kinds:
            WRITERS[kind][1](file)
    assert marker.exists()


@pytest.mark.parametrize("write", [torch_bytes, pickle.dumps])
def test_a_data_file_that_no_metadata_names_is_judged(tmp_path, write):
    folder = copy_of("dcp-fsdp2-w3", tmp_path)
    (metadata,) = folder.rglob(".metadata")
    metadata.with_name("other.distcp").write_bytes(write(WritesMarker(tmp_path / "marker")))

    assert [finding.code for finding in scan(folder).errors] == ["dangerous-global"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscripts_debug_tables_are_listed_only_if_they_hold_a_risk(tmp_path):
    members = members_of(written(lambda file: torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), file)))
    table = next(name for name in members if name.endswith(".debug_pkl"))
    write_case(tmp_path, {"a.pt": zip_of(members)})
    write_case(tmp_path, {"b.pt": zip_of(members | {table: pickle.dumps(WritesMarker(tmp_path / "marker"))})})

    report = scan(tmp_path)

    assert [file.path.removeprefix(f"{tmp_path}/") for file in report.files] == ["a.pt", "b.pt", f"b.pt/{table}"]
    assert [finding.path for finding in report.errors] == [f"{tmp_path}/b.pt/{table}"]


def test_opcodes_that_joblib_takes_for_an_array_are_judged_too(tmp_path):
    """`pickle.load` knows nothing of joblib's arrays, and runs their bytes."""
    code = b"0" + pickle.dumps(WritesMarker(tmp_path / "marker"), 0)

    class Unseekable(io.BytesIO):
        """joblib puts no padding before an array then."""

        def tell(self):
            raise io.UnsupportedOperation

    buffer = Unseekable()
    joblib.numpy_pickle.NumpyPickler(buffer, protocol=2).dump(np.frombuffer(code, "u1"))

    assert "dangerous-global" in errors_beside_clean_weights(tmp_path, {"a.joblib": buffer.getvalue()})
    pickle.loads(buffer.getvalue())
    assert (tmp_path / "marker").exists()


def test_the_report_names_the_member(tmp_path):
    inner = zip_of({"policy.pth": torch_bytes(WritesMarker(tmp_path / "marker"))})
    write_case(tmp_path, CLEAN | {"model.tar.gz": tar_of({"./agents/ppo.zip": inner}, "gz")})

    done = doctor("scan", tmp_path, "--torch", "2.13")

    assert done.returncode == 1
    assert done.stdout.startswith("Dangerous")
    assert "model.tar.gz/agents/ppo.zip/policy.pth" in done.stdout
