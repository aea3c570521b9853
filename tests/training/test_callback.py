import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from ckpt_doctor import DoctorCallback, latest
from tests.support.live_weights import assert_same_weights
from tests.support.ranks import RankFailed, run_ranks
from tests.support.trainer_runs import diverging_at, make_trainer, train


def _state(folder):
    return json.loads((folder / "trainer_state.json").read_text())


def _column(history, key):
    return [entry[key] for entry in history if key in entry]


@pytest.mark.parametrize("setup", [{}, {"ranks": 2, "zero": 2}], ids=["plain", "zero2"])
def test_the_run_that_crashes_on_a_tensor_finishes_and_resumes(tmp_path, setup):
    healthy = train(tmp_path / "healthy", **setup)
    options = {"tensor_from_step": 3, "save_state": True, **setup}
    with pytest.raises(RankFailed, match="Tensor is not JSON serializable"):
        train(tmp_path / "crashed", **options)

    options["callbacks"] = [DoctorCallback()]
    train(tmp_path / "out", log=tmp_path / "log", **options)
    resumed = train(tmp_path / "resumed", resume=tmp_path / "out/checkpoint-4", **options)

    assert "error[" not in (tmp_path / "log").read_text()
    for folder in ("out", "out/checkpoint-8", "resumed"):
        history = _state(tmp_path / folder)["log_history"]
        assert _column(history, "loss") == _column(healthy.history, "loss")
        assert _column(history, "grad_norm") == pytest.approx(_column(healthy.history, "grad_norm"))
    assert resumed.first_step == 4
    assert_same_weights(resumed.weights, healthy.weights)


class Untidy(TrainerCallback, ExportableState):
    """Puts tensors where no event of an earlier callback sees them."""

    def state(self):
        return {"args": {}, "attributes": {"average": torch.tensor(0.5)}}

    def on_log(self, args, state, control, **kwargs):
        state.log_history[-1]["with_graph"] = torch.ones((), requires_grad=True) * 2
        state.best_metric = np.float32(0.25)

    def on_train_end(self, args, state, control, **kwargs):
        state.num_input_tokens_seen = torch.tensor([3, 4])


def test_what_later_callbacks_add_is_cleaned_too(tmp_path):
    train(tmp_path, max_steps=4, save_state=True, callbacks=[DoctorCallback(), Untidy()])

    state = _state(tmp_path)
    assert _column(state["log_history"], "with_graph") == [2.0] * 5
    assert state["stateful_callbacks"]["Untidy"]["attributes"] == {"average": 0.5}
    assert (state["best_metric"], state["num_input_tokens_seen"]) == (0.25, 7)


class FullDisk(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        if state.global_step == 4 and args.process_index == 1:
            (shard,) = Path(args.output_dir).glob("checkpoint-4/*/*rank_1_*optim_states.pt")
            shard.write_bytes(shard.read_bytes()[:5000])


def _errors_found(output):
    doctor = DoctorCallback()
    make_trainer(output, zero=2, callbacks=[FullDisk(), doctor]).train()
    return {(finding.code, finding.path) for finding in doctor.findings if finding.severity == "error"}


def test_a_damaged_save_is_reported_by_the_saver_and_training_goes_on(tmp_path):
    first, second = run_ranks(2, _errors_found, str(tmp_path / "out"), log=tmp_path / "log")

    shard = tmp_path / "out/checkpoint-4/global_step4/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    assert (first, second) == ({("truncated", str(shard))}, set())
    assert f"error[truncated]: {shard}" in (tmp_path / "log").read_text()
    assert _state(tmp_path / "out/checkpoint-8")["global_step"] == 8


def _diverge(output, stop, **options):
    doctor = DoctorCallback(stop_on_divergence=stop)
    trainer = make_trainer(output, callbacks=[diverging_at(5), doctor], save_total_limit=1, **options)
    trainer.train()
    return trainer.state.global_step, [finding.message for finding in doctor.findings if finding.path == output]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(None, {"save_steps": 1}), pytest.param(2, {"save_steps": 1, "zero": 3}, marks=pytest.mark.slow)],
    ids=["plain", "zero3"],
)
def test_a_diverged_run_stops_before_its_last_good_checkpoint_is_deleted(tmp_path, ranks, options):
    results = run_ranks(ranks, _diverge, str(tmp_path), True, **options)

    assert {step for step, _ in results} == {5}
    assert results[0][1] == ["the weights became NaN or infinite at step 5, so the run stops without saving"]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]
    assert latest(tmp_path, deep=True).step == 4


def test_a_diverged_run_is_warned_of_once_and_goes_on(tmp_path):
    [(step, messages)] = run_ranks(None, _diverge, str(tmp_path), False)

    assert (step, messages) == (8, ["the weights became NaN or infinite at step 5"])
