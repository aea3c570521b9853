"""A path may lead into an archive, and every command then reads what the real library would."""

import gzip
import json
import os
import pickle
import shutil
import zipfile

import joblib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save
from torch.testing import assert_close

import ckpt_doctor
from ckpt_doctor import CheckpointError, convert, scan
from tests.support.carriers import (
    CONTAINERS,
    WritesMarker,
    agent_of,
    members_of,
    tar_of,
    torch_bytes,
    write_case,
    zip_of,
)
from tests.support.cases import target
from tests.support.program import doctor

MATRIX = torch.arange(60_000.0).view(200, 300)
WEIGHTS = {"a.weight": MATRIX, "b.weight": MATRIX.T, "b.bias": torch.ones(3, dtype=torch.bfloat16)}
MEMBERS = {"asr.nemo": "model.pt", "model.tar.gz": "code/model.pt"}


def assert_converts_to(path, expected, tmp_path):
    convert(path, "safetensors", tmp_path / "out.safetensors", force=True)
    assert_close(load_file(tmp_path / "out.safetensors"), dict(expected), rtol=0, atol=0)


def refusal_of(command, *arguments, **options):
    with pytest.raises(CheckpointError) as refused:
        command(*arguments, **options)
    return refused.value.finding


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_command_reads_a_member(tmp_path, name):
    (tmp_path / name).write_bytes(CONTAINERS[name]("model.pt", torch_bytes(WEIGHTS)))
    (tmp_path / "plain.pt").write_bytes(torch_bytes(WEIGHTS))
    member = tmp_path / name / ("packed" if name.startswith("packed") else MEMBERS.get(name, "model.pt"))

    for path in (member, tmp_path / name):
        report = scan(path, torch="2.13", deep=True)
        assert [(file.path, file.verdict, file.risk_only) for file in report.files] == [(str(member), "loads", False)]
        assert report.findings == []
        assert ckpt_doctor.allowlist(path).complete
        assert_converts_to(path, WEIGHTS, tmp_path)
    assert_close(ckpt_doctor.load(member), WEIGHTS)


def test_show_diff_and_the_default_output_of_a_member_two_deep(tmp_path):
    inner = zip_of({"policy.pth": torch_bytes(WEIGHTS)})
    write_case(tmp_path, {"a.tar.gz": tar_of({"ppo.zip": inner}, "gz")})
    member = tmp_path / "a.tar.gz/ppo.zip/policy.pth"

    assert convert(member).path == str(tmp_path / "policy.safetensors")
    assert doctor("diff", member, tmp_path / "policy.safetensors").returncode == 0
    assert {each["name"] for each in json.loads(doctor("show", member, "--json").stdout)["tensors"]} == WEIGHTS.keys()
    assert "once it is unpacked" in doctor("scan", member, "--torch", "2.13").stdout


def test_a_packed_deepspeed_run_converts_like_the_folder(tmp_path):
    archive = shutil.make_archive(tmp_path / "run", "gztar", target("zero2-w2-bf16"))
    convert(target("zero2-w2-bf16"), "safetensors", tmp_path / "expected.safetensors")

    assert_converts_to(archive, load_file(tmp_path / "expected.safetensors"), tmp_path)


def test_an_archive_is_never_replaced_by_its_own_member(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(before := gzip.compress(torch_bytes(WEIGHTS)))

    assert refusal_of(convert, tmp_path / "model.safetensors/model.safetensors", force=True).code == "output-exists"
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_members_and_backups_are_no_candidates_and_raise_no_damage(tmp_path):
    other = torch_bytes({"a.weight": torch.zeros(9000), "hub_token": "hf_" + "a" * 34})
    aside = {"old.zip": zip_of({"model.pt": other}), "model.pt.bak": other[:9000], "model.pt.1.bak": other[:90]}
    aside |= {".old/model.pt": other, "model.pt.2.bak": other[:120] + bytes(9000), "model.pt.3.bak": b""}
    run = write_case(tmp_path / "run", {"model.pt": torch_bytes(WEIGHTS)} | aside)

    report = scan(run, torch="2.13", strict=True)

    assert report.findings == []
    assert [each.path for each in report.checkpoints] == [str(run / "model.pt")]
    assert [file.path for file in report.files if file.risk_only] == [str(run / "old.zip/model.pt")]
    assert ckpt_doctor.repair(run).cures == []
    assert_converts_to(run, WEIGHTS, tmp_path)
    assert [finding.code for finding in scan(run / "model.pt.bak").errors][:1] == ["truncated"]


def test_an_agent_that_path_names_has_its_settings_judged(tmp_path):
    write_case(tmp_path, {"ppo.zip": agent_of({"policy_class": pickle.dumps(WritesMarker(tmp_path / "marker"))})})

    (finding,) = scan(tmp_path / "ppo.zip").errors

    assert (finding.code, finding.path) == ("dangerous-global", f"{tmp_path}/ppo.zip/data/policy_class")


def test_convert_says_to_name_the_archive_that_is_all_a_folder_holds(tmp_path):
    write_case(tmp_path, {"asr.nemo": tar_of({"model.pt": torch_bytes(WEIGHTS)})})

    assert "give the archive" in " ".join(doctor("convert", tmp_path).stderr.split())


def test_wrong_paths_into_archives_say_what_is_there(tmp_path):
    write_case(tmp_path, {"a.zip": zip_of({"policy.pth": torch_bytes(WEIGHTS)}), "a.txt": b"words"})

    assert "policy.pth" in refusal_of(convert, tmp_path / "a.zip/model.pth").help
    assert "no archive" in refusal_of(convert, tmp_path / "a.txt/model.pth").message
    assert "unpack" in refusal_of(ckpt_doctor.repair, tmp_path / "a.zip/policy.pth", in_place=True).help
    assert "not a run" in refusal_of(ckpt_doctor.latest, tmp_path / "a.zip").message


@pytest.mark.parametrize("name", ["model.safetensors.gz", "model.zip"])
def test_a_changed_byte_in_a_compressed_member_is_never_converted(tmp_path, name):
    data = save({"w": torch.frombuffer(bytearray(os.urandom(90_000)), dtype=torch.uint8)})
    packed = bytearray(gzip.compress(data) if name.endswith("gz") else zip_of({"model.safetensors": data}))
    packed[50_000] ^= 1
    (tmp_path / name).write_bytes(packed)

    assert refusal_of(convert, tmp_path / name, output=tmp_path / "out").code in ("corrupt", "checksum-mismatch")


def test_what_is_named_like_a_torch_file_has_to_be_one(tmp_path):
    (tmp_path / "model.pt").write_bytes(gzip.compress(torch_bytes(WEIGHTS)))

    assert [finding.code for finding in scan(tmp_path).errors] == ["not-a-checkpoint"]


def test_an_unzipped_torch_file_is_read_whole(tmp_path):
    folder = write_case(tmp_path / "unpacked", members_of(torch_bytes(WEIGHTS)))

    assert [finding.code for finding in scan(folder, torch="2.13", deep=True).findings] == ["needs-rewrite"]
    assert ckpt_doctor.repair(folder).cures == []
    for path in (folder, folder / "archive", folder / "archive/data.pkl"):
        assert_converts_to(path, WEIGHTS, tmp_path)
    convert(folder / "archive/data.pkl", "torch", tmp_path / "again.pt")
    assert_close(torch.load(tmp_path / "again.pt"), WEIGHTS)
    (folder / "archive/data/0").unlink()
    assert "data/0" in scan(folder).errors[0].message


def test_an_exported_program_gives_its_weights_and_not_its_sample_inputs(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).to(torch.bfloat16).eval()
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    torch.export.save(torch.export.export(model, (torch.ones(2, 3, dtype=torch.bfloat16),)), tmp_path / "model.pt2")

    for path in (tmp_path, tmp_path / "model.pt2"):
        report = scan(path, torch="2.13", deep=True)
        assert report.findings == []
        assert any("sample_inputs" in file.path for file in report.files)
    assert_converts_to(tmp_path / "model.pt2", torch.export.load(tmp_path / "model.pt2").state_dict, tmp_path)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_numpy_files_give_their_arrays(tmp_path, write):
    arrays = {"w": MATRIX.numpy(), "f": np.asfortranarray(MATRIX.numpy()), "big": np.arange(5, dtype=">i4")}
    arrays |= {"scalar": np.float64(2), "empty": np.zeros((0, 3), "f4")}
    write(tmp_path / "a.npz", **arrays)
    np.save(tmp_path / "a.npy", arrays["f"])

    assert scan([tmp_path / "a.npz", tmp_path / "a.npy"], deep=True).findings == []
    expected = {name: torch.tensor(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()}
    assert_converts_to(tmp_path / "a.npz", expected, tmp_path)
    assert_close(ckpt_doctor.load(tmp_path / "a.npy"), MATRIX)
    os.truncate(tmp_path / "a.npy", 1000)
    assert [finding.code for finding in scan(tmp_path / "a.npy").errors] == ["truncated"]


@pytest.mark.parametrize("compress", [0, 3, ("gzip", 1), ("bz2", 1), ("xz", 1)], ids=str)
@pytest.mark.parametrize("protocol", [2, pickle.DEFAULT_PROTOCOL, 5])
def test_a_joblib_file_reads_as_joblib_reads_it(tmp_path, compress, protocol):
    value = {"f": np.asfortranarray(MATRIX.numpy()), "text": np.array(["a", "bc"]), "none": np.zeros(0), "n": 3}
    value |= {"objects": np.array([1, "a"], object), "days": np.arange(2).astype("M8[D]"), "last": np.arange(3)}
    joblib.dump(value | {"records": np.zeros(2, "i4,f8"), "after": "end"}, tmp_path / "a.pkl", compress, protocol)

    loaded = ckpt_doctor.load(tmp_path / "a.pkl")

    assert scan(tmp_path).errors == []
    assert loaded["after"] == "end"
    for name, expected in value.items():
        np.testing.assert_array_equal(loaded[name], expected, strict=True)


@pytest.mark.parametrize("seed", range(5))
def test_members_are_those_that_zipfile_reads(tmp_path, seed):
    chance = np.random.default_rng(seed)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number, method in enumerate(chance.choice([0, 8, 12, 14], 6)):
            tensor = torch.tensor(chance.integers(0, 4, chance.integers(1, 50_000)))
            with archive.open(zipfile.ZipInfo(f"é/{number}.pt"), "w", force_zip64=True) as member:
                member.write(torch_bytes(tensor))
            archive.writestr(f"{number}.pt", torch_bytes(tensor), int(method))

    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        expected = {name: torch.load(archive.open(name)) for name in archive.namelist()}
    assert_close(ckpt_doctor.load(tmp_path / "a.zip"), expected)
