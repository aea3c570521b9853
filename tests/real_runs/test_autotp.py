"""Real AutoTP runs and the universal checkpoints of real runs, against what DeepSpeed itself joins."""

import shutil
from functools import cache

import pytest
import torch

from ckpt_doctor import CheckpointError, convert, diff, save_model, scan
from tests.support.conversions import assert_identical, converted, refusal_of
from tests.support.deepspeed_runs import start_engine
from tests.support.live_weights import read_weights
from tests.support.ranks import run_ranks
from tests.support.scenarios.autotp import random_model, save_autotp, to_universal

_FROZEN_TIE = {"frozen": ["layers.0", "embed"], "tie_word_embeddings": True}
RUNS = {
    "zero1-tp3-biases": (3, {"tp": 3, "zero": 1, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}),
    "zero2-tp2-frozen-tie": (2, {"tp": 2, "zero": 2, "num_key_value_heads": 3, **_FROZEN_TIE}),
    "zero3-tp2-dp2-frozen-tie": (4, {"tp": 2, "zero": 3, "num_key_value_heads": 3, **_FROZEN_TIE}),
    "zero1-tp4-empty-slices": (4, {"tp": 4, "zero": 1, "num_attention_heads": 4, "num_key_value_heads": 2}),
    "zero0-tp2-qwen3": (2, {"tp": 2, "zero": 0, "dtype": "fp32", "model_type": "qwen3", "num_key_value_heads": 2}),
    "zero2-tp2-fused": (2, {"tp": 2, "zero": 2, "model_type": "phi3", "preset": "phi3", "steps": 0}),
    "zero1-tp2-shared-keys": (2, {"tp": 2, "zero": 1, "model_type": "gpt_bigcode", "steps": 0}),
}


@pytest.fixture(scope="module")
def run_once(tmp_path_factory):
    @cache
    def run(name):
        ranks, options = RUNS[name]
        folder = tmp_path_factory.mktemp(name)
        return folder, run_ranks(ranks, save_autotp, folder, **options)[0]

    return run


@pytest.fixture
def run(run_once, tmp_path):
    return lambda name: (shutil.copytree(run_once(name)[0], tmp_path / "run"), run_once(name)[1])


def _assert_gives(path, live):
    weights = converted(path)
    assert_identical({name: tensor.to(live[name].dtype) for name, tensor in weights.items()}, live)
    assert {finding.code for finding in scan(path, deep=True).findings} <= {"needs-allowlist"}
    return weights


@pytest.mark.parametrize("name", RUNS)
def test_the_slices_give_the_live_model(run, name):
    path, live = run(name)

    _assert_gives(path, live)
    if "zero3" not in name:
        assert_identical(converted(path, weights="module"), live)


@pytest.mark.parametrize("name", list(RUNS)[:3])
def test_the_universal_checkpoint_has_the_same_masters(run, tmp_path, name):
    path, live = run(name)
    universal = to_universal(path / "global_step1", path / "global_step1_universal")

    weights = _assert_gives(universal, live)

    assert diff(path, universal).same
    for file in universal.glob("zero/*/exp_avg.pt"):
        assert torch.equal(
            weights[file.parent.name], torch.load(file.with_name("fp32.pt"), weights_only=False)["param"]
        )
    shutil.rmtree(path / "global_step1")
    convert(path, to="hf", output=tmp_path / "hf")
    assert_identical(
        read_weights(tmp_path / "hf"), {n: t for n, t in live.items() if "tie" not in name or "head" not in n}
    )


def _edit_record(path, **entries):
    for file in path.glob("*/*model_states.pt"):
        state = torch.load(file, weights_only=False)
        del state["universal_checkpoint_info"]["affine_map"]
        state["universal_checkpoint_info"] |= entries
        torch.save(state, file)


def test_without_a_map_the_advice_leads_to_the_model(run, tmp_path):
    path, live = run("zero1-tp3-biases")
    _edit_record(path)

    assert "ds_to_universal.py" in refusal_of(path).help
    _assert_gives(to_universal(path / "global_step1", tmp_path / "joined" / "universal"), live)


def test_copies_that_ds_to_universal_took_for_slices_are_refused(run, tmp_path):
    path, _ = run("zero1-tp3-biases")
    _edit_record(path, tp_replicated_parameter_patterns=[])

    refusal = refusal_of(to_universal(path / "global_step1", tmp_path / "joined" / "universal"))

    assert "copies of model.embed_tokens.weight" in refusal.message


def test_the_moments_of_slices_are_checked(run):
    path, _ = run("zero1-tp3-biases")
    (file,) = path.glob("*/*mp_rank_02_optim_states.pt")
    state = torch.load(file, weights_only=False)
    state["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"].fill_(torch.nan)
    torch.save(state, file)

    (finding,) = [finding for finding in scan(path, deep=True).findings if finding.code == "non-finite"]
    assert "exp_avg" in finding.message


def test_a_whole_tensor_rank_of_another_run_is_refused_by_a_replica(run, tmp_path):
    path, _ = run("zero2-tp2-frozen-tie")
    ranks, options = RUNS["zero2-tp2-frozen-tie"]
    run_ranks(ranks, save_autotp, tmp_path / "other", seed=1, **options)
    for file in tmp_path.glob("other/*/*mp_rank_01*"):
        shutil.copy(file, path / "global_step1")

    assert "layernorm.weight differs" in refusal_of(path).message


@pytest.mark.parametrize("name", ["zero0-tp2-qwen3", "zero3-tp2-dp2-frozen-tie"])
def test_one_tensor_rank_never_passes_as_the_model(run, tmp_path, name):
    path, _ = run(name)
    for file in path.glob("*/*mp_rank_01*"):
        file.unlink()

    assert "mp_rank_01" in refusal_of(path).message
    assert "slice" in refusal_of(shutil.copy(min(path.glob("*/*model_states.pt")), tmp_path / "renamed.pt")).message


def _save_by_hand(folder):
    engine = start_engine(random_model("llama"), zero=1, groups=None, tensor_parallel={"autotp_size": 2})
    with pytest.raises(CheckpointError, match="tensor, pipeline or expert parallelism"):
        save_model(engine, folder)


def test_save_model_does_not_save_a_slice(tmp_path):
    run_ranks(2, _save_by_hand, tmp_path)


@pytest.mark.parametrize(
    ("name", "weight"), [("trainer-zero1-w3", "*.up_proj.weight"), ("zero3-w3-fp16-skipped-step", "*.up.weight")]
)
def test_a_universal_checkpoint_without_slices_gives_the_live_model(saved, tmp_path, name, weight):
    path, live = saved(name)
    (tag,) = path.glob("global_step*")
    universal = to_universal(tag, tmp_path / "run" / "universal")

    assert_identical(converted(universal.parent), live)
    assert refusal_of(min(universal.glob("zero/*/fp32.pt"))).help.command.endswith(str(universal))
    first, *_, second = sorted(universal.glob(f"zero/{weight}/fp32.pt"))
    shutil.copy(first, second)
    assert refusal_of(universal).code == "mixed-shards"


def test_a_pipelines_universal_checkpoint_gives_its_trained_weights_and_says_so(saved, tmp_path):
    path, live = saved("pipeline-zero1-w2-one-stage")
    universal = to_universal(*path.glob("global_step*"), tmp_path / "run" / "universal")

    report = convert(universal, output=tmp_path / "out")

    weights = read_weights(tmp_path / "out")
    assert [finding.code for finding in report.findings] == ["partial-weights"]
    assert torch.equal(weights["tied_modules.embed.weight"], live["0.weight"])
    untied = {name: tensor for name, tensor in weights.items() if not name.startswith("tied_modules.")}
    assert_identical(untied, {name: tensor for name, tensor in live.items() if name[0] in "678"})
