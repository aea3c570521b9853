"""What `--merge-into` refuses by name, leaving nothing behind and the base as it was."""

import json
import os
import shutil
import zipfile

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ckpt_doctor import convert
from tests.support.cases import contents
from tests.support.conversions import refusal_of
from tests.support.faults import flip
from tests.support.loras import llama, saved_base, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUERY = "model.layers.0.self_attn.q_proj"
SAVED_QUERY = f"base_model.model.{QUERY}"


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    kind = saved_base(folder / "base")
    with_lora(kind.from_pretrained(folder / "base")).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def folder(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "copy")


def refusal(folder, **options):
    return refusal_of(folder / "adapter", **{"merge_into": folder / "base", **options})


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(path, changes):
    """None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lambda: peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
        (lambda: peft.IA3Config(), "IA3"),
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (lambda: peft.LoraConfig(r=2, init_lora_weights="pissa_niter_2"), "pissa"),
        (lambda: peft.LoraConfig(r=2, init_lora_weights="olora"), "olora"),
        (lambda: peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (lambda: peft.LoraConfig(layer_replication=[(0, 1), (0, 1)]), "layer_replication"),
    ],
)
def test_an_adapter_that_is_no_plain_addition(folder, config, named):
    peft.get_peft_model(llama(), config()).save_pretrained(folder / "adapter")
    finding = refusal(folder)
    assert (finding.code, named in finding.message) == ("unsupported-adapter", True)


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({"r": 4}, "model-mismatch", "rank 3"),
        ({"use_dora": True}, "partial-weights", "lora_magnitude_vector"),
        ({"lora_alpha": "16"}, "bad-config", "lora_alpha"),
        ({"lora_alpha": float("nan")}, "bad-config", "lora_alpha"),
        ({"alpha_pattern": {"q_proj(": 1}}, "bad-config", "alpha_pattern"),
        ({"alpha_pattern": {"(.*.*)*x": 1}}, "unsupported-adapter", "alpha_pattern"),
        ({"modules_to_save": "norm"}, "bad-config", "modules_to_save"),
    ],
    ids=str,
)
def test_a_config_that_does_not_go_with_the_adapter(folder, changes, code, named):
    change_json(folder / "adapter/adapter_config.json", **changes)
    finding = refusal(folder)
    assert (finding.code, named in finding.message) == (code, True)


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({f"{SAVED_QUERY}.lora_B.weight": None}, "partial-weights", f"{QUERY}.lora_B"),
        ({f"{SAVED_QUERY}.lora_B.weight": torch.ones(17, 3)}, "model-mismatch", f"{QUERY}.weight has shape [16, 16]"),
        ({f"{SAVED_QUERY}.lora_B.bias": torch.ones(16)}, "model-mismatch", "bias"),
        ({f"{SAVED_QUERY}.lora_E": torch.ones(3, 1)}, "model-mismatch", "lora_E"),
        ({"base_model.model.v_head.weight": torch.ones(1, 16)}, "model-mismatch", "v_head.weight"),
        ({"base_model.model.model.norm.weight": torch.ones(17)}, "model-mismatch", "model.norm.weight"),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(44, 16)}, "model-mismatch", "lm_head.weight"),
    ],
)
def test_an_adapter_tensor_that_finds_no_place(folder, changes, code, named):
    change_tensors(folder / "adapter/adapter_model.safetensors", changes)
    finding = refusal(folder)
    assert (finding.code, named in finding.message) == (code, True)


def test_a_base_with_fewer_layers(folder):
    saved_base(folder / "base", lambda: llama(num_hidden_layers=1))
    finding = refusal(folder)
    assert (finding.code, "layers.1.self_attn.q_proj" in finding.message) == ("model-mismatch", True)


def test_a_base_whose_config_says_that_it_is_quantized(folder):
    change_json(folder / "base/config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    finding = refusal(folder)
    assert (finding.code, "gptq" in finding.message) == ("unsupported-adapter", True)


@pytest.mark.parametrize("flag", ["keep", "bf16"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_base_whose_weights_are_codes(folder, dtype, flag):
    change_tensors(folder / "base/model.safetensors", {f"{QUERY}.weight": torch.ones(16, 16).to(dtype)})
    finding = refusal(folder, dtype=flag)
    assert (finding.code, QUERY in finding.message) == ("unsupported-adapter", True)


def test_an_encoder_decoder_whose_ties_the_adapter_broke(folder):
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    kind = saved_base(folder / "base", lambda: transformers.T5ForConditionalGeneration(config))
    with_lora(kind.from_pretrained(folder / "base"), target_modules=["lm_head"]).save_pretrained(folder / "adapter")
    finding = refusal(folder)
    assert (finding.code, "lm_head" in finding.message) == ("unsupported-adapter", True)


def test_the_two_paths_the_wrong_way_round(folder):
    assert "adapter_config.json" in refusal_of(folder / "base", merge_into=folder / "adapter").message
    assert "no base model" in refusal(folder, merge_into=folder / "adapter").message


def test_a_cut_base(folder):
    os.truncate(folder / "base/model.safetensors", 9000)
    assert refusal(folder).code == "truncated"


@pytest.mark.parametrize(("side", "stem"), [("adapter", "adapter_model"), ("base", "pytorch_model")])
def test_a_flipped_bit_in_what_is_only_read_for_the_sum(folder, side, stem):
    [old] = (folder / side).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(old).items()}
    old.unlink()
    path = folder / side / f"{stem}.bin"
    torch.save(dict(sorted(tensors.items(), key=lambda item: QUERY not in item[0])), path)
    flip(path, zipfile.ZipFile(path).getinfo(f"{stem}/data/0"))
    assert refusal(folder).code == "checksum-mismatch"


def test_a_sum_too_large_for_fp16(folder):
    change_json(folder / "adapter/adapter_config.json", lora_alpha=1e9)
    assert refusal(folder, dtype="fp16").code == "overflow"


@pytest.mark.parametrize("output", ["base", "adapter", "link"])
def test_force_never_touches_the_base_or_the_adapter(folder, output):
    (folder / "link").symlink_to("base")
    before = contents(folder / "base"), contents(folder / "adapter")
    assert refusal(folder, output=folder / output, force=True).code == "output-exists"
    assert (contents(folder / "base"), contents(folder / "adapter")) == before


@pytest.mark.parametrize("options", [{"exclude": "lm_head*"}, {"to": "torch"}, {"merge_into": ""}], ids=str)
def test_flags_that_make_no_sense_in_a_merge(folder, options):
    assert refusal(folder, **options).code == "usage"


def test_another_base_and_an_unknown_setting_are_pointed_out(folder):
    change_json(folder / "adapter/adapter_config.json", base_model_name_or_path="org/base-chat", use_future=True)

    result = convert(folder / "adapter", merge_into=folder / "base", output=folder / "out")

    assert ["org/base-chat" in note for note in result.notes] == [True]
    assert ["use_future" in finding.message for finding in result.findings] == [True]
