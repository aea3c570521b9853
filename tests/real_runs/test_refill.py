"""A weights file is refilled from the shards of a real DeepSpeed run, and must equal what the live model held."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckpt_doctor import repair
from tests.support.conversions import assert_identical
from tests.support.deepspeed_runs import Awkward, start_engine, take_steps
from tests.support.ranks import run_ranks
from tests.support.trainer_runs import tiny_llama

ADAPTER = "adapter_model.safetensors"


def save_mixed_model(folder):
    """A bf16 run with a router's bias and a quantizer's scale in fp32."""
    model = Awkward()
    engine = start_engine(model, zero=2)
    model.blocks[0].register_buffer("e_score_correction_bias", torch.rand(4))
    model.blocks[0].up.register_buffer("weight_scale_inv", torch.rand(2, 2))
    take_steps(engine, 1)
    engine.save_checkpoint(folder)
    save_file(
        {name: t.clone() for name, t in model.state_dict().items()}, folder / "model.safetensors", {"format": "pt"}
    )


def save_lora_with_frozen_a(folder):
    """As Trainer saves it: the shards have no frozen weight."""
    import peft

    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    engine = start_engine(model, zero=2)
    tokens = torch.arange(10).reshape(2, 5)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    model.save_pretrained(folder)


def save_both(top):
    save_mixed_model(top / "mixed")
    save_lora_with_frozen_a(top / "lora")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    top = tmp_path_factory.mktemp("saves")
    run_ranks(1, save_both, top)
    return top


def tensors_of(path):
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def test_what_the_run_kept_in_fp32_is_not_rounded(saves, tmp_path):
    path = shutil.copytree(saves / "mixed", tmp_path / "run") / "model.safetensors"
    saved = tensors_of(path)
    assert {torch.float32, torch.bfloat16} <= {tensor.dtype for tensor in saved.values()}
    os.truncate(path, 100)

    assert not repair(path.parent, in_place=True).errors

    assert_identical(load_file(path), saved)


def test_a_frozen_factor_that_survives_in_the_old_adapter_is_kept(saves, tmp_path):
    path = shutil.copytree(saves / "lora", tmp_path / "run") / ADAPTER
    saved = tensors_of(path)
    os.truncate(path, path.stat().st_size - 1)  # The last tensor is a lora_B.

    assert not repair(path.parent, in_place=True).errors

    assert_identical(load_file(path), saved)


def test_an_adapter_is_not_refilled_without_its_frozen_factor(saves, tmp_path):
    path = shutil.copytree(saves / "lora", tmp_path / "run") / ADAPTER
    save_file({}, path, {"format": "pt"})

    report = repair(path.parent, in_place=True, allow_lossy=True)

    assert (report.cures, [finding.code for finding in report.errors]) == ([], ["hollow-weights"])
    assert "lora_A" in report.remarks[0]
