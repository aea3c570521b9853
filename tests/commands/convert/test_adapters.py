"""A LoRA whose checkpoint has only the trained weights, as Trainer's ZeRO shards do."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckpt_doctor import convert, diff
from tests.support.conversions import assert_identical, refusal_of
from tests.support.trainer_runs import tiny_llama

ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def frozen_a(tmp_path_factory):
    import peft

    folder = tmp_path_factory.mktemp("frozen-a")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_llama(), config)
    model.save_pretrained(folder)
    torch.save({name: p for name, p in model.named_parameters() if "lora_B" in name}, folder / "pytorch_model.bin")
    return folder


@pytest.fixture
def trained(frozen_a, tmp_path):
    return shutil.copytree(frozen_a, tmp_path / "run") / "pytorch_model.bin"


def test_a_frozen_factor_is_taken_from_the_adapter_file_beside_it(trained, tmp_path):
    result = convert(trained, output=tmp_path / "out")

    assert_identical(load_file(tmp_path / "out" / ADAPTER), load_file(trained.with_name(ADAPTER)))
    assert any(str(trained.with_name(ADAPTER)) in note for note in result.notes)
    assert diff(trained, tmp_path / "out").same


def test_that_file_is_an_input_which_force_does_not_replace(trained):
    assert "inputs" in refusal_of(trained, output=trained.with_name(ADAPTER), force=True).message


@pytest.mark.parametrize("damage", ["gone", "hollow", "cut"])
def test_without_it_the_adapter_is_refused_unless_a_part_is_asked_for(trained, tmp_path, damage):
    file = trained.with_name(ADAPTER)
    names, content = list(load_file(file)), file.read_bytes()
    file.unlink()
    if damage == "hollow":
        save_file({name: torch.zeros(0) for name in names}, file)
    elif damage == "cut":
        file.write_bytes(content[: 8 + int.from_bytes(content[:8], "little") + 4])

    finding = refusal_of(trained)
    convert(trained, output=tmp_path / "part", trainable_only=True)

    assert (finding.code, "lora_A" in finding.message) == ("partial-weights", True)
    assert load_file(tmp_path / "part" / ADAPTER).keys() == {name for name in names if "lora_B" in name}
