"""Every file is examined or listed as skipped, and the headline claims nothing of what was not read."""

import os
import pickle
import pickletools
import random
import venv
import zlib

import cloudpickle
import numpy as np
import pytest
import torch
from safetensors.torch import save

import ckpt_doctor
from ckpt_doctor import scan
from ckpt_doctor.pickles import skimming
from tests.support.carriers import WritesMarker, agent_of, tar_of, torch_bytes, write_case, written, zip_of
from tests.support.cases import copy_of
from tests.support.program import doctor

CLEAN = {"model.safetensors": save({"w": torch.ones(2)}, {"format": "pt"})}
ONNX = b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x9a\x01\n"
OTHER_FORMATS = {
    "model.onnx": (ONNX, "ONNX"),
    "model.gguf": (b"GGUF\3\0\0\0" + bytes(40), "GGUF"),
    "tf_model.h5": (b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5"),
    "easy-install.pth": (b"# comment\n/opt/my project/src\n./lib\n", "Python path file"),
}


@pytest.fixture
def dangerous(tmp_path):
    return torch_bytes(WritesMarker(tmp_path / "marker"))


def skipped_in(report, folder):
    return {os.path.relpath(each.path, folder): each for each in report.skipped}


def codes(report):
    return [(finding.code, str(finding.severity)) for finding in report.findings]


def test_every_file_is_accounted_for(tmp_path):
    files = {"README.md": b"words", "empty": b"", "a.npy": written(lambda file: np.save(file, np.ones(2)))}
    files |= {"docs.zip": zip_of({"a.txt": b"words"}), "none.tar": tar_of({"empty": b""}), "x.pt.bak": torch_bytes(1)}
    write_case(tmp_path, CLEAN | files | {f"images/{n}.jpg": b"\xff\xd8\xff" for n in range(100)})
    os.mkfifo(tmp_path / "pipe")
    os.symlink("nowhere", tmp_path / "link")

    report = scan(tmp_path, torch="2.13", strict=True)

    skipped = skipped_in(report, tmp_path)
    assert skipped.keys() == {
        "README.md",
        "empty",
        "a.npy",
        "docs.zip/a.txt",
        "none.tar",
        "images",
        "pipe",
        "link",
        "x.pt.bak",
    }
    assert skipped["images"].reason.startswith("100 files")
    assert [os.path.basename(file.path) for file in report.files] == ["model.safetensors"]
    assert "risk only" in skipped["x.pt.bak"].reason
    assert report.findings == []
    assert not any(each.could_run_code for each in report.skipped)


def test_only_git_real_environments_and_caches_are_passed_over(tmp_path, dangerous):
    venv.create(tmp_path / ".venv", symlinks=True)
    places = [".git", ".venv/lib", "__pycache__", "conda"]
    write_case(tmp_path, CLEAN | {f"{place}/a.pt": dangerous for place in places} | {"conda/conda-meta/history": b""})

    report, strict = scan(tmp_path), scan(tmp_path, strict=True)

    assert report.errors == []
    assert {".git", ".venv", "__pycache__", "conda"} <= skipped_in(report, tmp_path).keys()
    assert sorted(each.path for each in strict.errors) == [f"{tmp_path}/{place}/a.pt" for place in places[1:]]
    text = doctor("scan", tmp_path).stdout
    assert "nothing in it is pickled" not in text
    assert "Not read: .git, .venv" in " ".join(text.split())
    write_case(tmp_path, {".venv/models/a.pt": dangerous})
    assert [each.path for each in scan(tmp_path).errors] == [f"{tmp_path}/.venv/models/a.pt"]


@pytest.mark.parametrize("link", [".git", "__pycache__", ".alias"])
@pytest.mark.parametrize("place", ["payload", ".payload"])
def test_a_link_that_is_passed_over_does_not_hide_its_target(tmp_path, dangerous, link, place):
    write_case(tmp_path, CLEAN | {f"{place}/a.zip": zip_of({"a.pt": dangerous})})
    (tmp_path / link).symlink_to(place)

    assert codes(scan(tmp_path)) == [("dangerous-global", "error")]


def encrypted_zip():
    data = bytearray(zip_of({"model.pt": b"secret words"}))
    data[data.index(b"PK\1\2") + 8] |= 1
    return bytes(data)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("model.7z", b"7z\xbc\xaf\x27\x1c" + bytes(40)),
        ("model.pt.zst", b"\x28\xb5\x2f\xfd" + bytes(40)),
        ("locked.zip", encrypted_zip()),
        ("cut.zip", zip_of({"model.pt": b"words"})[:-30]),
        ("cut.pt.gz", b"\x1f\x8b\x08" + bytes(7)),
        ("model.joblib", b"version https://git-lfs.github.com/spec/v1\n"),
        ("ppo.zip", agent_of({"lr_schedule": cloudpickle.dumps(lambda progress: progress)})),
        ("hook.pth", b"import sys; sys.flags\n"),
        ("old_mac.pth", b"./lib\rimport sys\r"),
        ("site-packages/late.pth", b"src\n" * 200 + b"import sys\n"),
        ("old.joblib", b"ZF" + b"12".ljust(19) + zlib.compress(pickle.dumps(1))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_run_code_and_was_not_examined_is_a_warning_or_with_strict_an_error(tmp_path, name, data):
    write_case(tmp_path, CLEAN | {name: data})

    report = scan(tmp_path)

    assert codes(report) == [("not-examined", "warning")]
    assert [each.path for each in report.skipped if each.could_run_code] == [report.findings[0].path]
    assert codes(scan(tmp_path, strict=True)) == [("not-examined", "error")]
    assert scan(tmp_path, strict=True, exclude=name).findings == []


def test_the_headline_admits_what_was_not_examined(tmp_path):
    write_case(tmp_path, CLEAN | {"model.7z": b"7z\xbc\xaf\x27\x1c"})

    assert doctor("scan", tmp_path).stdout.startswith("Cannot tell: 1 file that could run code was not examined.")
    assert doctor("scan", tmp_path, "--strict").returncode == 1
    assert "model.7z: excluded" in doctor("scan", tmp_path, "--strict", "--exclude", "*.7z", "-v").stdout


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "No fault found, but no checkpoint was read."),
        ({"a.pt": torch_bytes(1), "b.pt": torch_bytes(2)}, "OK: torch 2.13 loads every checkpoint that was read."),
        ({"a.zip": zip_of({"a.pt": torch_bytes(1)})}, "No fault found, and the pickles that were read name only"),
    ],
    ids=["nothing else", "checkpoints", "members"],
)
def test_the_headline_claims_nothing_of_an_excluded_file(tmp_path, dangerous, files, words):
    write_case(tmp_path, files | {"old.pt": dangerous})

    done = doctor("scan", tmp_path, "--exclude", "old.pt" if files else "*", "--torch", "2.13")

    assert done.stdout.startswith(words)


def test_a_torch_package_is_not_taken_for_a_failed_save(tmp_path):
    with torch.package.PackageExporter(tmp_path / "model.pt") as package:
        package.save_pickle("model", "model.pkl", {"w": 1})

    (finding,) = scan(tmp_path).errors

    assert finding.code == "not-a-checkpoint"
    assert "torch.package" in finding.message


def test_a_long_log_of_appended_pickles_is_read_to_its_end(tmp_path):
    log = b"".join(pickle.dumps({"step": step}) for step in range(1500))
    write_case(tmp_path, {"a.pkl": log, "b.pkl": log + pickle.dumps(WritesMarker(tmp_path / "marker"))})

    assert [(each.code, each.path) for each in scan(tmp_path).errors] == [("dangerous-global", f"{tmp_path}/b.pkl")]


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_another_format_is_named_for_what_it_is(tmp_path, name):
    data, title = OTHER_FORMATS[name]
    write_case(tmp_path, CLEAN | {name: data})

    report, (alone,) = scan(tmp_path), scan(tmp_path / name).findings

    assert report.findings == []
    assert title in skipped_in(report, tmp_path)[name].reason
    assert title in alone.message
    assert "download" not in alone.help


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"<!DOCTYPE html><p>Sign in", ["web page"]),
        (b"<pad> <unk> the of and", []),
        (bytes(9000), ["zeros"]),
        (bytes(1000) + b"\1" * 8000, []),
    ],
    ids=["page", "tokens", "zeros", "numbers"],
)
def test_a_failed_download_under_a_weights_name_is_reported(tmp_path, data, words):
    write_case(tmp_path, CLEAN | {"ip-adapter.bin": data, "index.html": data})

    errors = scan(tmp_path).errors

    assert len(errors) == len(words)
    assert all(word in each.message for word, each in zip(words, errors, strict=True))


@pytest.mark.parametrize("glob", ["old", "old/", "old/*", "**/old/**", "./runs/old", "*.pt", "runs/*/a.pt", "{}/runs"])
def test_an_excluded_path_is_listed_and_not_judged(tmp_path, dangerous, glob):
    write_case(tmp_path, CLEAN | {"runs/old/a.pt": dangerous})

    report = scan(tmp_path, exclude=glob.format(tmp_path))

    assert report.findings == []
    assert [each.reason for each in report.skipped] == ["excluded with --exclude"]
    assert scan(tmp_path, exclude=["new", "*.bin", tmp_path.name]).errors


def test_a_member_a_named_file_and_one_file_of_a_save_can_be_excluded(tmp_path, dangerous):
    write_case(tmp_path / "a", CLEAN | {"a.zip": zip_of({"old/a.pt": dangerous})})
    save = copy_of("hf-zero3-w3-lora", tmp_path)
    for path in save.rglob("training_args.bin"):
        path.write_bytes(dangerous)

    assert scan(tmp_path / "a", exclude="a.zip/old").findings == []
    assert scan(path, exclude="*.bin").findings == []
    assert scan(save).errors
    assert scan(save, exclude=["training_args.bin", "*rank_1*", "adapter_model.*"]).errors == []


def test_text_and_raw_numbers_are_not_taken_for_pickles(tmp_path):
    chance = random.Random(0)
    words = [
        "cat",
        "dog",
        "car",
        "ibis",
        "owl",
        "The",
        "Road",
        "I",
        "(a)",
        "Very",
        "bus",
        "tree",
        "1",
        ".",
        "No",
        "x^2",
    ]
    files = {f"noise/{n}": chance.randbytes(chance.randrange(1, 900)) for n in range(2000)}
    files |= {f"text/{n}": chance.choice(["\n", " "]).join(chance.sample(words, 9)).encode() for n in range(2000)}
    write_case(tmp_path, CLEAN | files)

    assert scan(tmp_path, strict=True).findings == []


def test_the_skimmer_knows_the_size_of_every_argument():
    counted = {pickletools.TAKEN_FROM_ARGUMENT1: 1, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
    for opcode in pickletools.opcodes:
        byte, size = ord(opcode.code), opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            assert skimming.LINE_COUNTS[byte] == (2 if opcode.arg.name.endswith("pair") else 1)
        elif size < 0:
            assert skimming.LENGTH_SIZES[byte] == counted.get(size, 4)
        else:
            assert skimming.ARGUMENT_SIZES[byte] == size


def test_only_scan_opens_a_dataset_and_it_finds_what_hides_there(tmp_path, monkeypatch):
    run = tmp_path / "run"
    run.mkdir()
    copy_of("hf-zero3-w3-lora", tmp_path).rename(run / "checkpoint-4")
    write_case(run, {f"data/{n}{suffix}": b"words" for n in range(100) for suffix in (".jpg", ".json", ".bin", "")})
    write_case(run, {f"data/{n}.npy": written(lambda file: np.save(file, np.ones(2))) for n in range(9)})
    np.save(run / "data/7.npy", np.array([WritesMarker(tmp_path / "marker")]))
    (run / "data/7.bin").write_bytes(pickle.dumps(WritesMarker(tmp_path / "marker")))
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *a, **k: opened.append(str(path)) or real_open(path, *a, **k))

    ckpt_doctor.latest(run)
    ckpt_doctor.convert(run, output=tmp_path / "out")

    assert opened
    assert [path for path in opened if "/data/" in path] == []
    found = {each.path for each in scan(run).errors if each.code == "dangerous-global"}
    assert found == {str(run / "data/7.bin"), str(run / "data/7.npy")}
