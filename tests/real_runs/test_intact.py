"""Checkpoints that the real frameworks have just saved, against the models that saved them."""

import shutil

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from ckpt_doctor import scan
from tests.support.live_weights import assert_same_weights
from tests.support.scenarios.catalog import ADAPTERS, FSDP, MODEL_PARALLEL, WHOLE_MODELS, ZERO
from tests.support.trainer_runs import tiny_llama

_NO_DAMAGE = {"needs-allowlist", "needs-rewrite", "tokens-not-counted"}
# The scenario for accelerate saves the model and the optimizer, but no random states.
_SAVED_IN_PART = {"exclude-frozen-tie": "partial-weights", "w2-accelerate": "missing-resume-state"}


def _codes(paths):
    return {finding.code for finding in scan(paths, deep=True).findings} - _NO_DAMAGE


@pytest.mark.parametrize("name", ZERO | MODEL_PARALLEL | FSDP)
def test_the_output_is_the_live_model(saved, converted, name):
    path, live = saved(name)
    assert_same_weights(converted(path), live)
    assert _codes(path) == {code for part, code in _SAVED_IN_PART.items() if part in name}


@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_from_pretrained_opens_a_converted_trainer_checkpoint(saved, converted, tmp_path, name):
    path, live = saved(name)
    assert_same_weights(converted(path), live)
    assert not _codes(path)

    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)

    assert not any(report.values())
    assert_same_weights(model.state_dict(), live)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_opens_a_converted_adapter(saved, converted, tmp_path, name):
    path, live = saved(name)
    assert_same_weights(converted(path), live)
    assert not scan(path).errors

    model = PeftModel.from_pretrained(tiny_llama(tied="tied" in name, seed=1), tmp_path / "out")

    loaded = get_peft_model_state_dict(model)
    assert_same_weights({key: loaded[key] for key in live}, {key: value.float() for key, value in live.items()})


@pytest.mark.parametrize("name", ["zero1-w5-everything", "moe-zero2-w4-mixed-ep", "pipeline-zero1-w4"])
def test_the_16_bit_copy_outlives_a_lost_rank(copied, converted, assert_refused, name):
    path, live = copied(name)
    (lost,) = path.glob("*/*rank_1_mp_rank_00_optim_states.pt")
    lost.unlink()
    assert "--weights module" in assert_refused(path, "missing-file", lost).help

    copy = converted(path, weights="module")

    assert {tensor.dtype for key, tensor in copy.items() if key.endswith("weight")} == {torch.bfloat16}
    assert_same_weights(copy, {key: value.to(copy[key].dtype) for key, value in live.items()})


@pytest.mark.parametrize(
    ("name", "second_node"),
    [
        ("zero3-w5-subgroups", "*/*rank_[34]_mp_*"),
        ("zero1-w5-everything", "*/*rank_[34]_mp_*"),
        ("pipeline-zero1-w4", "*/*mp_rank_01*"),
        ("dcp-fsdp2-w5-threads", "__[34]_*"),
        ("dcp-fsdp2-w3-no-collectives", "__2*"),
        ("rank-files-fsdp2-w5", "*rank_[34].pt"),
    ],
)
def test_the_folders_of_two_nodes_are_one_checkpoint(copied, converted, assert_refused, tmp_path, name, second_node):
    first, live = copied(name)
    second = tmp_path / "second"
    for file in list(first.glob(second_node)):
        (second / file.relative_to(first)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, second / file.relative_to(first))
    assert_refused(first, "missing-file")

    assert_same_weights(converted([second, first]), live)
    assert not scan([second, first]).errors
