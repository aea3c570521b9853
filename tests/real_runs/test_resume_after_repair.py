"""The real Trainer crashes, is repaired, and must then train on as if it never had."""

import json
import shutil
import zipfile

import pytest

from ckpt_doctor import latest, repair, scan
from tests.support.live_weights import assert_same_weights
from tests.support.program import doctor
from tests.support.ranks import RankFailed
from tests.support.trainer_runs import train

SETUPS = {"plain": {}, "zero2": {"ranks": 2, "zero": 2}, "zero3": {"ranks": 2, "zero": 3}}


def crash(run, log, **options):
    with pytest.raises(RankFailed, match="not JSON serializable"):
        train(run, log=log, **options)


def state_of(folder):
    return json.loads((folder / "trainer_state.json").read_text())


def assert_same_history(rebuilt, true):
    """As far as four printed digits can tell. Times differ between runs."""
    assert [(entry["step"], sorted(entry)) for entry in rebuilt] == [(entry["step"], sorted(entry)) for entry in true]
    for ours, theirs in zip(rebuilt, true, strict=True):
        timeless = [key for key in theirs if not key.endswith(("runtime", "per_second"))]
        assert [ours[key] for key in timeless] == pytest.approx([theirs[key] for key in timeless], rel=1e-3)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_whose_first_save_crashed_ends_as_an_unbroken_one(tmp_path, setup):
    options, run = SETUPS[setup], tmp_path / "run"
    unbroken = train(tmp_path / "unbroken", **options)
    crash(run, tmp_path / "log", tensor_from_step=3, **options)
    assert latest(run).path is None

    assert doctor("repair", run, "--log", tmp_path / "log", "--in-place").returncode == 0
    resumed = train(run, resume=doctor("latest", run).stdout.strip(), **options)

    assert resumed.first_step == 4
    assert_same_weights(resumed.weights, unbroken.weights)
    assert [resumed.losses[step] for step in range(5, 9)] == [unbroken.losses[step] for step in range(5, 9)]
    assert_same_history(state_of(run / "checkpoint-8")["log_history"][:4], unbroken.history[:4])


@pytest.mark.parametrize("disable_tqdm", [False, True], ids=["bar", "no bar"])
def test_evaluations_tokens_and_the_best_checkpoint_come_back(tmp_path, disable_tqdm):
    from transformers import EarlyStoppingCallback

    options = {
        "max_steps": 18,
        "save_steps": 6,
        "logging_steps": 2,
        "logging_first_step": True,
        "eval_steps": 3,
        "eval_strategy": "steps",
        "load_best_model_at_end": True,
        "gradient_accumulation_steps": 3,
        "include_num_input_tokens_seen": "all",
        "disable_tqdm": disable_tqdm,
        "callbacks": [EarlyStoppingCallback(100)],
    }
    unbroken = train(tmp_path / "unbroken", **options)
    run = tmp_path / "run"
    crash(run, tmp_path / "log", tensor_from_step=8, **options)

    assert not repair(run, log=tmp_path / "log", in_place=True).errors

    rebuilt, true = state_of(run / "checkpoint-12"), state_of(tmp_path / "unbroken/checkpoint-12")
    assert rebuilt.keys() == true.keys()
    assert_same_history(rebuilt["log_history"], true["log_history"])
    for name in ("global_step", "num_input_tokens_seen", "best_global_step", "best_metric", "epoch", "max_steps"):
        assert rebuilt[name] == pytest.approx(true[name], rel=1e-3), name
    assert_same_weights(train(run, resume=True, **options).weights, unbroken.weights)


def test_an_evaluation_between_two_saves_can_be_the_best(tmp_path):
    # The loss falls, so the first evaluation stays the best.
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    train(tmp_path / "run", log=tmp_path / "log", max_steps=4, **options)
    folder = tmp_path / "run/checkpoint-4"
    true = state_of(folder)
    (folder / "trainer_state.json").unlink()

    repair(folder, log=tmp_path / "log", in_place=True)

    rebuilt = state_of(folder)
    assert rebuilt["best_global_step"] == true["best_global_step"] == 2
    assert rebuilt["best_model_checkpoint"] == true["best_model_checkpoint"]
    assert rebuilt["best_metric"] == pytest.approx(true["best_metric"], rel=1e-3)


def test_early_stopping_survives_a_crash_of_the_first_save_with_no_log(tmp_path):
    from transformers import EarlyStoppingCallback

    options = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    options["callbacks"] = [EarlyStoppingCallback(100)]
    crash(tmp_path / "run", None, tensor_from_step=1, **options)

    assert not repair(tmp_path / "run", output=tmp_path / "fixed").errors

    assert train(tmp_path / "fixed", resume=True, **options).first_step == 4
    assert state_of(tmp_path / "fixed/checkpoint-8")["global_step"] == 8


@pytest.mark.parametrize("disable_tqdm", [False, True], ids=["bar", "no bar"])
def test_the_closing_state_of_a_run_without_checkpoints_comes_from_the_log(tmp_path, disable_tqdm):
    options = {"save_strategy": "no", "save_state": True, "logging_steps": 2, "max_steps": 9}
    train(tmp_path / "unbroken", **options)
    crash(tmp_path / "run", tmp_path / "log", tensor_from_step=1, disable_tqdm=disable_tqdm, **options)

    done = doctor("repair", tmp_path / "run", "--log", tmp_path / "log", "--in-place")

    rebuilt, true = state_of(tmp_path / "run"), state_of(tmp_path / "unbroken")
    del true["log_history"][-1]["total_flos"]  # Trainer does not print it.
    assert (done.returncode, rebuilt["global_step"], rebuilt["logging_steps"], rebuilt.keys()) == (0, 9, 2, true.keys())
    assert_same_history(rebuilt["log_history"], true["log_history"])
    assert "no weights were saved" in done.stdout


def test_a_moved_run_gets_its_best_checkpoint_back(tmp_path):
    # The loss falls, so the first checkpoint stays the best.
    options = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}
    unbroken = train(tmp_path / "old", metric_for_best_model="loss", **options)
    shutil.rmtree(tmp_path / "old/checkpoint-8")
    run = (tmp_path / "old").rename(tmp_path / "new")
    assert "moved-best-checkpoint" in [finding.code for finding in scan(run).findings]

    report = repair(run, in_place=True)

    assert "moved-best-checkpoint" not in [finding.code for finding in report.findings]
    assert state_of(run / "checkpoint-4")["best_model_checkpoint"] == str(run / "checkpoint-4")
    assert_same_weights(train(run, resume=True, metric_for_best_model="loss", **options).weights, unbroken.weights)


def test_a_rank_without_its_zip_directory_resumes(tmp_path):
    unbroken = train(tmp_path / "run", ranks=2, zero=2)
    shutil.rmtree(tmp_path / "run/checkpoint-8")
    [rank] = tmp_path.glob("run/checkpoint-4/global_step4/*rank_1_*optim_states.pt")
    with zipfile.ZipFile(rank) as archive:
        rank.write_bytes(rank.read_bytes()[: archive.start_dir])

    assert not repair(tmp_path / "run", in_place=True).errors

    assert_same_weights(train(tmp_path / "run", resume=True, ranks=2, zero=2).weights, unbroken.weights)
