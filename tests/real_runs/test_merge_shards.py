"""A LoRA that Trainer saved under ZeRO is merged from its shards."""

import peft
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from ckpt_doctor import convert
from tests.support.trainer_runs import tiny_llama


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["lora-zero2-every-kind", "lora-zero3-dora-gathered", "lora-zero2-tied-head"])
def test_the_shards_merge_as_peft_merges_the_adapter_beside_them(saved, tmp_path, name):
    checkpoint, _ = saved(name)
    base = tiny_llama(tied="tied" in name).bfloat16().float()
    base.save_pretrained(tmp_path / "base")

    result = convert(checkpoint, merge_into=tmp_path / "base", output=tmp_path / "out", weights="master")

    assert "global_step" in result.source
    peft.PeftModel.from_pretrained(base, checkpoint).merge_and_unload().save_pretrained(tmp_path / "peft")
    expected = load_file(tmp_path / "peft/model.safetensors")
    assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=1e-5, atol=1e-6)
