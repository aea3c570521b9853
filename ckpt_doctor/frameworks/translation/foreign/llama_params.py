"""Meta's `params.json` as a config of transformers."""

from collections.abc import Mapping
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, refusal, warning
from ckpt_doctor.core.tensors.recipes import Shape
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.translation.foreign.decoders import CLASSES, Decoder
from ckpt_doctor.frameworks.translation.foreign.family import OWN_CONFIG
from ckpt_doctor.frameworks.translation.steps import Config

Params = Mapping[str, Any]

_FIELDS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_OTHER_KNOWN = ("vocab_size", "multiple_of", "ffn_dim_multiplier", "max_batch_size", "max_seq_len", "use_scaled_rope")
"""These show in the shapes, do not change the model, or are read by themselves."""
_DEFAULTS = {"norm_eps": 1e-5, "rope_theta": 10000.0}
_LLAMA_3_THETA = 500000.0
_UNSCALED_LENGTH = 8192
_SMALL_LLAMAS = ((2048, 16), (3072, 28))
"""The width and depth of Llama 3.2 1B and 3B. They scale the rotary by 32, which their params.json does not say."""


def config_from_params(
    params: Params, shapes: Mapping[str, Shape], path: str
) -> tuple[Config, list[str], list[Finding]]:
    """The config, with remarks and warnings on what had to be assumed."""
    # Meta writes -1, null or false for a feature that is off.
    if unknown := [key for key in params if key not in (*_FIELDS, *_OTHER_KNOWN) and params[key] not in (-1, None, 0)]:
        message = f"its params.json sets {listed(unknown)}, for which there is no rule, and which may change the model"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, OWN_CONFIG)
    config: dict[str, Any] = {"architectures": [CLASSES["llama"]], "model_type": "llama", **_fields(params, path)}
    config |= {
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "hidden_act": "silu",
        "intermediate_size": _rows(shapes, "layers.0.feed_forward.w1.weight", path),
        "vocab_size": _rows(shapes, "tok_embeddings.weight", path),
        "tie_word_embeddings": False,
        "max_position_embeddings": _context_length(params, config["rope_theta"]),
    }
    if params.get("vocab_size") not in (None, -1, config["vocab_size"]):
        said = str(params["vocab_size"])[:20]
        message = f"params.json has a vocab_size of {said}, but the embedding has {config['vocab_size']:,} rows"
        raise refusal(Code.MODEL_MISMATCH, path, message, "put this model's own params.json beside it")
    remarks = [
        f"config.json was made from params.json, which has no tokenizer, token ids or context length; the length was "
        f"taken to be {config['max_position_embeddings']:,}. --config with the model's Hugging Face folder gives them"
    ]
    findings = []
    if params.get("use_scaled_rope"):
        is_small = (config["hidden_size"], config["num_hidden_layers"]) in _SMALL_LLAMAS
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": 32.0 if is_small else 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": _UNSCALED_LENGTH,
        }
        if is_small:
            message = (
                "params.json does not say by how much the rotary is scaled. It has the sizes of Llama 3.2, "
                "so the factor is that model's 32, and not the 8 of Meta's reference code"
            )
            findings.append(warning(Code.MODEL_MISMATCH, path, message, f"if it was trained with 8, {OWN_CONFIG}"))
    return config, remarks, findings


def require_agreement(config: Config, params: Params, path: str) -> None:
    """Refuse a config that contradicts params.json. Other heads or rotary settings would change no shape."""
    given = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, **Decoder.of(config, path).fields}
    rotary = config.get("rope_parameters") or config.get("rope_scaling")
    rotary = rotary if isinstance(rotary, dict) else {}
    given["rope_theta"] = rotary.get("rope_theta", given["rope_theta"])
    given["rope_type"] = rotary.get("rope_type", rotary.get("type", "default"))
    rope_type = "llama3" if params.get("use_scaled_rope") else "default"
    recorded = {"model_type": "llama", **_fields(params, path), "rope_type": rope_type}
    for field, value in recorded.items():
        if given.get(field) != value:
            message = f"the config's {field} is {str(given.get(field))[:80]}, but params.json makes it {value}"
            raise refusal(Code.MODEL_MISMATCH, path, message, f"{OWN_CONFIG}, or correct params.json")


def _fields(params: Params, path: str) -> dict[str, Any]:
    """The settings under transformers' names, with the defaults of Meta's reference code."""
    said = {key: value for key, value in params.items() if value is not None}
    filled = {**_DEFAULTS, "n_kv_heads": said.get("n_heads"), **said}
    for key in _FIELDS:
        value = filled.get(key)
        is_number = type(value) is int or (type(value) is float and key in _DEFAULTS)
        if not is_number or not 0 < filled[key] < 1 << 63:
            message = f"its params.json does not give {key} as a number above 0"
            raise refusal(Code.BAD_CONFIG, path, message, "put this model's own params.json beside it")
    return {field: float(filled[key]) if key in _DEFAULTS else filled[key] for key, field in _FIELDS.items()}


def _rows(shapes: Mapping[str, Shape], name: str, path: str) -> int:
    if len(shapes.get(name, ())) != 2:
        raise refusal(Code.MODEL_MISMATCH, path, f"it has no matrix {name}, as Meta's Llamas do", OWN_CONFIG)
    return shapes[name][0]


def _context_length(params: Params, theta: float) -> int:
    """That of the published Llama with such a rotary. It does not change what the model computes."""
    if params.get("use_scaled_rope"):
        return 131072
    return _UNSCALED_LENGTH if theta >= _LLAMA_3_THETA else 4096
