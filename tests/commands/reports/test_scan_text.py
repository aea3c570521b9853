"""What the text reports say first, and that the command that they end in works."""

import shlex
import zlib

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from ckpt_doctor import convert
from ckpt_doctor.cli.main import main
from tests.support.cases import copy_of, target
from tests.support.conversions import saved

WEIGHTS = {"a.weight": torch.ones(2)}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


def run(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def offered(*paths):
    lines = run("scan", *paths).stdout.splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("  ckpt-doctor convert")]


def test_the_command_for_several_sets_of_weights_works(tmp_path):
    (cure,) = offered(saved(tmp_path, {"G": WEIGHTS, "D": dict(WEIGHTS)}))

    assert run(*cure).exit_code == 0


def without_a_rank(tmp_path):
    folder = copy_of("hf-zero3-w8-llama", tmp_path)
    (lost,) = folder.rglob("*rank_6_*optim_states.pt")
    lost.unlink()
    return folder, lost.name


def test_a_missing_file_is_named_once(tmp_path):
    folder, name = without_a_rank(tmp_path)

    assert run("scan", folder).stdout.count(name) == 1


def test_a_plan_that_cures_no_error_says_so_first(tmp_path):
    folder, _ = without_a_rank(tmp_path)

    plan = run("repair", folder)

    assert plan.stdout.startswith("Cannot be repaired")
    assert "rng_state" in plan.stdout
    assert run("repair", folder, "--in-place").exit_code == 1


def test_the_advice_to_revoke_a_token_survives_beside_other_repairs(tmp_path):
    moved = copy_of("hf-plain-llama", tmp_path).parent.rename(tmp_path / "moved")

    report = run("scan", moved).stdout

    assert "moved-best-checkpoint" in report
    assert "Revoke the token" in report


def test_the_command_for_two_nodes_works(tmp_path):
    first, second = copy_of("fsdp2-per-rank-w3", tmp_path), tmp_path / "node1"
    second.mkdir()
    for path in list(first.glob("*_2.pt")):
        path.rename(second / path.name)

    (cure,) = offered(first, second)

    assert run(*cure).exit_code == 0


def test_no_conversion_is_offered_for_what_is_safetensors_already(tmp_path):
    convert(target("zero2-w2-bf16"), output=tmp_path / "hub", max_shard_size="1KB")

    assert offered(tmp_path / "hub") == []
    assert run("scan", tmp_path / "hub").stdout.startswith("Intact, and nothing in it is pickled.")
    saved(tmp_path / "hub", WEIGHTS, "pytorch_model.bin")
    assert offered(tmp_path / "hub") == []


def test_the_verdict_is_not_complete_for_a_part_or_for_nan(tmp_path):
    shard = tmp_path / "model-00001-of-00002.safetensors"
    save_file({"w": torch.tensor([float("nan")])}, shard)

    assert run("scan", shard).stdout.startswith("Only part of the model is here.")
    assert run("scan", shard, "--deep").stdout.startswith("Some values are NaN or infinite.")


def test_one_foreign_file_does_not_make_the_folder_unreadable(tmp_path):
    saved(tmp_path, WEIGHTS)
    (tmp_path / "features.pkl").write_bytes(zlib.compress(b"anything"))

    report = run("scan", tmp_path).stdout

    assert report.startswith("Damaged: a file is no checkpoint.")
    assert "zlib data" in report


def test_convert_prints_the_same_finding_of_many_ranks_once(tmp_path):
    checkpoint = copy_of("hf-zero3-w8-llama", tmp_path)
    for path in checkpoint.glob("*/zero_pp_rank_[1-7]_*model_states.pt"):
        path.write_bytes(b"")

    done = run("convert", checkpoint)

    assert (done.exit_code, done.stderr.count("the file is empty")) == (0, 1)
    assert "zero_pp_rank_{1..7}_mp_rank_00_model_states.pt" in done.stderr
