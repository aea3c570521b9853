"""Meta's slices and torchtitan's names, made from models of transformers with random numbers of heads and ranks.

Which way the rotary rows are ordered is proven by the bundled cases, against the logits of the real producers.
"""

import json
import random
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoConfig

from ckpt_doctor import convert, scan
from ckpt_doctor.frameworks.translation.foreign.llama_params import config_from_params
from tests.support.conversions import assert_identical, converted, refusal_of
from tests.support.live_weights import read_weights
from tests.support.scenarios.autotp import random_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def _model(seed, model_type="llama", ranks=2, **fields):
    rng = random.Random(seed)
    groups, head = ranks * rng.randint(1, 2), rng.choice([2, 4, 6])
    heads = groups * rng.randint(1, 3)
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head,
        "hidden_size": heads * head if model_type == "llama" else 10,
        "intermediate_size": ranks * rng.randint(3, 5),
        "vocab_size": ranks * rng.randint(5, 9),
        "rms_norm_eps": 1e-5,
    }
    return random_model(model_type, rng.randrange(1000), **sizes | fields)


def _native(model):
    native = {}
    for name, tensor in model.state_dict().items():
        if model.config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = tensor.view(-1, 2, model.config.head_dim // 2, tensor.shape[1])
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        native[name] = tensor
    return native


def _save_slices(folder, model, ranks, *, is_llama_2=False, extra=(), **params):
    folder.mkdir()
    config = model.config
    sizes = {"dim": config.hidden_size, "n_layers": 2, "n_heads": config.num_attention_heads, "norm_eps": 1e-5}
    sizes |= {"n_kv_heads": config.num_key_value_heads, "vocab_size": -1 if is_llama_2 else config.vocab_size}
    (folder / "params.json").write_text(json.dumps(sizes | params))
    for rank in range(ranks):
        content = {"rope.freqs": torch.ones(2), **dict(extra)} if is_llama_2 else dict(extra)
        for name, tensor in _native(model).items():
            axis = int(".wo." in name or ".w2." in name or (is_llama_2 and name.startswith("tok_")))
            content[name] = tensor if "norm" in name else tensor.chunk(ranks, axis)[rank].clone()
        torch.save(content, folder / f"consolidated.{rank:02}.pth")
    return folder


def _save_titan(folder, model, *, release="0.2", extra=()):
    native, groups = _native(model), model.config.num_key_value_heads
    for layer in range(2 if release == "0.4" else 0):
        blocks = [native.pop(f"layers.{layer}.attention.w{x}.weight").unflatten(0, (groups, -1)) for x in "qkv"]
        native[f"layers.{layer}.attention.qkv_linear.wqkv.weight"] = torch.cat(blocks, 1).flatten(0, 1)
        both = [native.pop(f"layers.{layer}.feed_forward.w{n}.weight") for n in "13"]
        native[f"layers.{layer}.feed_forward.w13.weight"] = torch.stack(both)
    if release != "0.2":
        native = {re.sub(r"attention\.(w[qkv])\.", r"attention.qkv_linear.\1.", name): t for name, t in native.items()}
        native["lm_head.weight"] = native.pop("output.weight")
    state = {"train_state": {"step": 5}, "optimizer": {"state": {"norm.weight": {"exp_avg": torch.ones(3)}}}}
    dcp.save(native | state | dict(extra), checkpoint_id=folder / "step-5", no_dist=True)
    model.config.save_pretrained(folder / "base")
    return folder / "step-5"


def _as_hf(path, **options):
    output = path.parent / "hf"
    report = convert(path, to="hf", output=output, **options)
    return read_weights(output), AutoConfig.from_pretrained(output), report


@pytest.mark.parametrize(("seed", "ranks"), list(enumerate([1, 1, 2, 3, 8])))
def test_metas_slices_become_the_model(tmp_path, seed, ranks):
    model = _model(seed, ranks=ranks)
    folder = _save_slices(tmp_path / "in", model, ranks, is_llama_2=seed % 2, rope_theta=1234.0)

    weights, config, report = _as_hf(folder)

    assert_identical(weights, model.state_dict())
    assert report.findings == []
    assert (config.rope_parameters["rope_theta"], config.rms_norm_eps) == (1234.0, 1e-5)
    for field in ("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "intermediate_size"):
        assert getattr(config, field) == getattr(model.config, field)
    assert [each.kind for each in scan(folder).checkpoints] == ["torch" if ranks == 1 else "llama-slices"]


def test_any_slice_stands_for_all_and_keeps_metas_names_unless_asked(tmp_path):
    model = _model(0)
    folder = _save_slices(tmp_path / "in", model, 2)

    assert_identical(converted(folder / "consolidated.01.pth"), _native(model))
    assert "--to hf" in convert(folder, to="safetensors", dry_run=True).findings[0].help


@pytest.mark.parametrize("has_params", [True, False])
@pytest.mark.parametrize("is_llama_2", [True, False])
@pytest.mark.parametrize("kept", [0, 3])
def test_one_slice_alone_never_passes_as_the_model(tmp_path, kept, is_llama_2, has_params):
    source = _save_slices(tmp_path / "in", _model(1, ranks=4), 4, is_llama_2=is_llama_2)
    (folder := tmp_path / "alone").mkdir()
    file = shutil.copy(source / f"consolidated.0{kept}.pth", folder)
    if has_params:
        shutil.copy(source / "params.json", folder)
    renamed = shutil.copy(file, tmp_path / "model.pt")

    for path in (folder, folder / f"consolidated.0{kept}.pth"):
        assert "4 slices" in refusal_of(path).message
        assert [finding.code for finding in scan(path).errors] == ["missing-file"]
    assert "one slice" in refusal_of(renamed).message


def test_a_slice_that_was_saved_anew_gets_a_warning(tmp_path):
    folder = _save_slices(tmp_path / "in", _model(1), 2)
    torch.save(torch.load(folder / "consolidated.00.pth"), tmp_path / "model.pt")

    assert [finding.code for finding in scan(tmp_path / "model.pt").findings] == ["partial-weights"]


def test_swapped_slices_and_one_of_another_run_are_refused(tmp_path):
    folder = _save_slices(tmp_path / "in", _model(0), 2)
    other = _model(0)
    torch.nn.init.normal_(other.model.norm.weight)
    theirs = _save_slices(tmp_path / "other", other, 2)
    first, second = sorted(folder.glob("*.pth"))
    original = first.read_bytes()

    first.write_bytes(second.read_bytes())
    second.write_bytes(original)
    assert "another rank's file" in refusal_of(folder).message
    first.write_bytes(original)
    shutil.copy(theirs / second.name, second)
    assert "its norm.weight differs" in refusal_of(folder).message


def test_a_slice_that_no_rule_matches_is_refused_by_name(tmp_path):
    folder = _save_slices(tmp_path / "in", _model(0), 2, extra={"vision.proj.weight": torch.randn(2, 2)})

    assert "vision.proj.weight" in refusal_of(folder).message


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"sliding_window": 4096}, "sliding_window"),
        ({"use_qk_norm": True}, "use_qk_norm"),
        ({"n_layers": 3}, "model.layers.2"),
        ({"n_kv_heads": 1}, "wk.weight"),
        ({"vocab_size": 1000}, "vocab_size"),
        ({"n_heads": "many"}, "n_heads"),
    ],
)
def test_params_that_do_not_describe_a_plain_llama_are_refused_by_name(tmp_path, params, words):
    assert words in refusal_of(_save_slices(tmp_path / "in", _model(0), 2, **params), to="hf").message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "rope_type"),
        ({"rms_norm_eps": 1e-6}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}, "num_attention_heads"),
        ({"model_type": "qwen3"}, "model_type"),
    ],
)
def test_a_config_that_contradicts_params_in_no_shape_is_refused(tmp_path, fields, words):
    model = _model(0, num_attention_heads=4, num_key_value_heads=2, head_dim=4, hidden_size=16)
    folder = _save_slices(tmp_path / "in", model, 2)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(model.config.to_dict()))
    assert_identical(_as_hf(folder, config=config)[0], model.state_dict())
    config.write_text(json.dumps(model.config.to_dict() | fields))

    assert words in refusal_of(folder, to="hf", config=config).message


def test_a_model_with_the_sizes_of_llama_3_2_gets_its_rotary_factor():
    params = {"dim": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "use_scaled_rope": True}
    shapes = {"tok_embeddings.weight": (128256, 2048), "layers.0.feed_forward.w1.weight": (8192, 2048)}

    config, _, (warning,) = config_from_params(params, shapes, "")

    assert config["rope_scaling"]["factor"] == 32
    assert "32" in warning.message


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
@pytest.mark.parametrize(("release", "is_tied"), [("0.2", True), ("0.3", False), ("0.4", True)])
def test_torchtitans_names_become_the_model(tmp_path, model_type, is_tied, release):
    model = _model(f"{is_tied}{release}", model_type, tie_word_embeddings=is_tied)
    path = _save_titan(tmp_path, model, release=release, extra={"freqs_cis": torch.ones(4, 2, dtype=torch.cfloat)})
    model.save_pretrained(tmp_path / "saved")

    weights, _, report = _as_hf(path, config=tmp_path / "base")

    assert_identical(weights, read_weights(tmp_path / "saved"))
    assert report.findings == []


@pytest.mark.parametrize(
    ("model_type", "fields", "extra", "words"),
    [
        ("llama", {"model_type": "mistral"}, {}, "rotary"),
        ("llama", {"model_type": "qwen3"}, {}, "q_norm"),
        ("qwen3", {"model_type": "llama"}, {}, "q_norm"),
        ("llama", {"intermediate_size": 99}, {}, "w1.weight"),
        ("qwen3", {}, {"layers.0.moe.experts.w1": torch.ones(2, 2, 2)}, "moe.experts.w1"),
    ],
)
def test_torchtitans_names_are_refused_with_a_config_that_does_not_fit(tmp_path, model_type, fields, extra, words):
    path = _save_titan(tmp_path, _model(0, model_type), extra=extra)
    config = tmp_path / "base" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))

    assert words in refusal_of(path, to="hf", config=config).message
    assert "--config" in refusal_of(path, to="hf").help
