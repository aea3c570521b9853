"""What --dtype must leave alone."""

import pytest
import torch
from safetensors.torch import load_file

from ckpt_doctor import convert
from tests.support.cases import copy_of
from tests.support.conversions import assert_identical, converted, saved

FINE = torch.linspace(0.1, 0.2, 4)
HALF = FINE.half()
BYTES = torch.ones(4, 4, dtype=torch.uint8)
WORDS = torch.ones(4, 4, dtype=torch.int32)
FLOAT8 = torch.ones(4, 4).to(torch.float8_e4m3fn)
QUANTIZED_LAYERS = {
    "bitsandbytes-4": {
        "weight": BYTES,
        "weight.absmax": FINE,
        "weight.quant_map": FINE,
        "weight.nested_absmax": FINE,
        "weight.nested_quant_map": FINE,
    },
    "bitsandbytes-4-stored-as-floats": {"weight": torch.full((4, 1), 0.1), "weight.absmax": FINE},
    "bitsandbytes-8": {"weight": BYTES.char(), "SCB": FINE},
    "fp8": {"weight": FLOAT8, "weight_scale_inv": FINE, "input_scale": FINE},
    "fp8-experts": {"gate_up_proj": FLOAT8, "gate_up_proj_scale_inv": FINE},
    "fp8-cache": {"k_scale": FINE, "v_scale": FINE},
    "gptq-and-awq": {"qweight": WORDS, "qzeros": WORDS, "scales": HALF},
    "compressed-tensors": {"weight_packed": WORDS, "weight_scale": HALF, "weight_global_scale": FINE},
    "mxfp4": {"down_proj_blocks": BYTES, "down_proj_scales": BYTES.view(torch.float8_e8m0fnu)},
    "hqq": {"W_q": BYTES, "scale": HALF, "zero": HALF},
    "aqlm": {"codes": WORDS.short(), "codebooks": HALF, "scales": HALF},
    "quanto": {"weight._data._data": BYTES, "weight._scale": HALF, "weight._shift": HALF},
    "marlin": {"B": WORDS, "s": HALF},
    "exl3": {"trellis": WORDS.short(), "suh": HALF, "svh": HALF},
    "smoothquant": {"weight": BYTES.char(), "a": FINE, "b": FINE},
    "quantizer-module": {"weight": FLOAT8, "weight_quantizer.scale": FINE},
    "awq-activation": {"act.scales": HALF},
    "fake-quantization": {"weight_fake_quant.scale": FINE},
    "mlx": {"weight": WORDS, "scales": HALF, "biases": HALF},
}


@pytest.mark.parametrize("scheme", QUANTIZED_LAYERS)
def test_a_quantized_layer_is_left_alone_and_named_while_the_rest_is_cast(tmp_path, scheme):
    layer = {f"fc.{name}": tensor.clone() for name, tensor in QUANTIZED_LAYERS[scheme].items()}
    rest = {"fc.bias": FINE.clone(), "norm.scale": FINE.clone()}
    path = saved(tmp_path, layer | rest)

    (note,) = convert(path, dtype="bf16", dry_run=True).notes

    assert_identical(converted(path, dtype="bf16"), layer | {name: FINE.bfloat16() for name in rest})
    assert [name for name, tensor in layer.items() if tensor.is_floating_point() and name not in note] == []


def test_a_scale_beside_a_table_of_indices_is_an_ordinary_weight(tmp_path):
    path = saved(tmp_path, {"attn.relative_position_index": WORDS.long(), "attn.logit_scale": FINE})

    assert converted(path, dtype="bf16")["attn.logit_scale"].dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_integers_in_a_block_of_ordinary_layers_are_no_codes(tmp_path, dtype):
    block = torch.nn.ModuleDict({"attn": torch.nn.MultiheadAttention(4, 1), "rnn": torch.nn.LSTM(4, 4)})
    block.register_buffer("tril", torch.ones(4, 4, dtype=dtype))
    block.pos = torch.nn.Parameter(torch.rand(4, 4))
    path = saved(tmp_path, block.state_dict(prefix="block."))

    assert_identical(converted(path, dtype="bf16"), block.bfloat16().state_dict(prefix="block."))


def test_float8_without_scales_is_widened_with_a_note(tmp_path):
    path = saved(tmp_path, {"weight": FLOAT8})

    assert_identical(converted(path, dtype="bf16"), {"weight": FLOAT8.bfloat16()})
    assert "no scale" in convert(path, dtype="bf16", dry_run=True).notes[0]


def test_what_a_16_bit_model_keeps_in_fp32_stays_so_under_any_name_and_selection(tmp_path):
    experts = torch.ones(8, 8, dtype=torch.bfloat16)
    path = saved(tmp_path, {"mlp.experts": experts, "mlp.router": FINE})

    assert_identical(converted(path, dtype="fp16"), {"mlp.experts": experts.half(), "mlp.router": FINE})
    assert_identical(converted(path, dtype="fp16", strip_prefix="mlp", include="router"), {"router": FINE})
    assert converted(path, dtype="fp32")["mlp.experts"].dtype == torch.float32
    assert "mlp.router" in convert(path, dtype="fp16", dry_run=True).notes[0]


def test_of_an_fp32_model_only_the_routing_bias_stays(tmp_path):
    path = saved(tmp_path, {"gate.weight": FINE, "gate.e_score_correction_bias": FINE + 9})

    expected = {"gate.weight": FINE.bfloat16(), "gate.e_score_correction_bias": FINE + 9}
    assert_identical(converted(path, dtype="bf16"), expected)


@pytest.mark.parametrize("case", ["zero2-w2-bf16", "zero3-w2-bf16"])
def test_a_zero_master_is_rounded_only_if_the_run_held_it_in_16_bits(tmp_path, case):
    run = copy_of(case, tmp_path)
    for path in run.rglob("*model_states.pt"):
        states = torch.load(path, weights_only=False)
        shapes = {name: shape for group in states["param_shapes"] for name, shape in group.items()}
        router = min((name for name in shapes if name in states["module"]), key=lambda name: shapes[name].numel())
        states["module"][router] = states["module"][router].float()
        torch.save(states, path)
    masters = load_file(convert(run, output=tmp_path / "masters.safetensors").path)

    written = load_file(convert(run, output=tmp_path / "cast.safetensors", dtype="bf16").path)

    assert torch.equal(written[router], masters[router])
    assert {written[name].dtype for name in shapes.keys() & written.keys() - {router}} == {torch.bfloat16}
