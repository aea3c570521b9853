"""`--to lightning` makes one file of a real run's shards, and the real `load_from_checkpoint` opens it."""

import shutil

import pytest
import torch

from ckpt_doctor import convert
from tests.support.conversions import refusal_of, saved
from tests.support.lightning_runs import INPUT, STRATEGIES, Module, train_each
from tests.support.program import doctor
from tests.support.ranks import run_ranks


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    outputs = run_ranks(2, train_each, folder)[0]
    return lambda strategy: (folder / strategy / "last.ckpt", outputs[strategy])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_load_from_checkpoint_gives_the_model_that_was_trained(run_of, tmp_path, monkeypatch, strategy):
    path, live_output = run_of(strategy)
    monkeypatch.chdir(tmp_path)

    result = convert(path, to="lightning")

    assert (result.path, result.changes) == ("lightning-last.ckpt", [])
    module = Module.load_from_checkpoint(result.path, weights_only=True)
    assert (module.hparams.width, module.note) == (5, "kept")
    assert torch.equal(module(INPUT), live_output)
    content = torch.load(result.path)
    assert content["global_step"] == 2
    assert not {"module", "param_shapes", "frozen_param_fragments", "ds_config"} & content.keys()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_scan_advises_this_target(run_of, strategy):
    path = run_of(strategy)[0]

    assert f"ckpt-doctor convert {path} --to lightning\n" in doctor("scan", path).stdout


@pytest.mark.parametrize("harm", ["missing", "cut"])
def test_shards_without_a_whole_meta_file_are_refused(run_of, tmp_path, harm):
    path = shutil.copytree(run_of("fsdp2")[0], tmp_path / "last.ckpt")
    if harm == "missing":
        (path / "meta.pt").unlink()
    else:
        (path / "meta.pt").write_bytes((path / "meta.pt").read_bytes()[:300])

    finding = refusal_of(path, to="lightning", output=tmp_path / "one.ckpt")

    assert "meta.pt" in finding.path + finding.message


def test_force_does_not_replace_a_file_of_the_checkpoint(run_of, tmp_path):
    path = shutil.copytree(run_of("fsdp2")[0], tmp_path / "last.ckpt")
    assert refusal_of(path, to="lightning", output=path / "meta.pt", force=True).code == "output-exists"


def test_a_checkpoint_that_lightning_did_not_save_is_refused(tmp_path):
    path = saved(tmp_path, Module(5).state_dict())
    assert refusal_of(path, to="lightning", output=tmp_path / "one.ckpt").code == "not-a-checkpoint"
