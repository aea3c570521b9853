"""A config.json made from Megatron's args, or one that was given and is held against them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, refusal, warning
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.translation.foreign.decoders import CLASSES, Decoder
from ckpt_doctor.frameworks.translation.foreign.megatron_settings import NEEDED, shown
from ckpt_doctor.frameworks.translation.foreign.megatron_vocabulary import recorded_tokens
from ckpt_doctor.frameworks.translation.steps import Config
from ckpt_doctor.loaders.layouts.megatron.args import Args, size_of

_GIVE_CONFIG = "give --config the base model's config.json, its folder or its hf:// path"
_SOURCES = {
    "hidden_size": ("hidden_size",),
    "num_hidden_layers": ("num_layers",),
    "num_attention_heads": ("num_attention_heads",),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_hidden_size",),
    "rms_norm_eps": ("layernorm_epsilon", "norm_epsilon"),
    "rope_theta": ("rotary_base",),
}
"""Each field of the config, with the arguments that have held it."""
_LLAMA3_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
"""Megatron has no arguments for these."""
_DEFAULT_FACTOR = 8.0
_NEW_IN_0_21 = "tensor_parallel_num_weight_shards"
"""The args do not record the release, but 0.18 has no such argument."""


class Described(NamedTuple):
    config: Config
    remarks: Sequence[str] = ()
    findings: Sequence[Finding] = ()


def config_from_args(args: Args, rows: int | None, path: str) -> Described:
    """`rows` are those of the embedding. The fields are spelled so that transformers 4 and 5 both read them."""
    if not args:
        message = (
            "it has no args to make config.json from: only the model was saved, as verl, NeMo and Megatron-Bridge "
            "do, or common.pt is missing"
        )
        raise refusal(Code.MISSING_FILE, path, message, _GIVE_CONFIG)
    model_type = _model_type(args)
    fields = _recorded(args, model_type)
    positions, vocabulary = size_of(args, "max_position_embeddings"), recorded_tokens(args)
    lacking = [sources[0] for field, sources in _SOURCES.items() if field not in fields]
    needed = (*NEEDED, "group_query_attention", "untie_embeddings_and_output_weights", "max_position_embeddings")
    lacking += [name for name in needed if name not in args]
    if lacking:
        message = f"its args lack {listed(lacking)}, so config.json cannot be made from them"
        raise refusal(Code.MISSING_FILE, path, message, _GIVE_CONFIG)
    _require_fitting_experts(args, model_type, path)
    config = {
        "architectures": [CLASSES[model_type]],
        "model_type": model_type,
        "hidden_act": "silu",
        "max_position_embeddings": positions,
        "vocab_size": vocabulary or rows,
        # Left out, these would get Llama's values, and generation would stop at an arbitrary token.
        "bos_token_id": None,
        "eos_token_id": None,
        **fields,
        "rope_theta": float(fields["rope_theta"]),
    }
    if model_type.endswith("_moe"):
        config.setdefault("norm_topk_prob", True)  # Megatron's default, and not that of transformers.
    if model_type in ("mistral", "mixtral"):
        config["sliding_window"] = None
    remarks = [
        f"made config.json from Megatron's args, as a {model_type} model. They have no token ids: --config adds them"
    ]
    if vocabulary is None:
        remarks.append("the args do not give the tokenizer's size, so any padding is kept: --config cuts it off")
    return Described(config, remarks, _check_factor(args, path))


def checked_config(given: Config, args: Args, path: str) -> Described:
    """Refuse a config that contradicts the args. The shapes do not tell heads from groups, nor any constant."""
    decoder = Decoder.of(given, path)
    if given.get("hidden_act", "silu") not in ("silu", "swish") and args.get("swiglu"):
        raise _contradiction([f"hidden_act is {shown(given['hidden_act'])}, but the run had swiglu"], path)
    said = {**decoder.fields, **_constants(decoder)}
    if _may_have_ignored_factor(args) and (said["rope_scaling"] or {}).get("factor") == _DEFAULT_FACTOR:
        args = {**args, "rope_scaling_factor": _DEFAULT_FACTOR}
    recorded = _recorded(args, decoder.model_type)
    if decoder.experts and decoder.model_type != "mixtral":
        # The shapes tell which layers are dense, and a model without any has no use for their width.
        recorded = {
            field: recorded[field] for field in recorded if field not in ("mlp_only_layers", "intermediate_size")
        }
    differences = [
        _difference(field, said.get(field), value)
        for field, value in recorded.items()
        if not _agree(said.get(field), value)
    ]
    if decoder.size("vocab_size") < (tokens := recorded_tokens(args) or 0):
        differences.append(f"vocab_size is {decoder.size('vocab_size')}, but the run had {tokens}")
    if differences:
        raise _contradiction(differences, path)
    _require_fitting_experts(args, decoder.model_type, path)
    if not args:
        return Described(given, ["it has no args, so only the shapes could be held against the config"])
    return Described(given, findings=[*_check_window(decoder, args, path), *_check_factor(args, path)])


def _model_type(args: Args) -> str:
    """Megatron records none. A Mistral without a window is a Llama."""
    dense = "qwen3" if args.get("qk_layernorm") else "qwen2" if args.get("add_qkv_bias") else "llama"
    if args.get("num_experts"):
        return "mixtral" if dense == "llama" else f"{dense}_moe"
    if dense == "llama" and (size_of(args, "hidden_size") or 0) % (size_of(args, "num_attention_heads") or 1):
        return "mistral"  # Llama's config rejects heads that do not divide the hidden size, even with a head_dim.
    return dense


def _recorded(args: Args, model_type: str) -> dict[str, Any]:
    """The fields of the config that the args settle. Other trainers' args have only some of Megatron's."""
    fields: dict[str, Any] = {field: _number(args, *sources) for field, sources in _SOURCES.items()}
    if "group_query_attention" in args:
        groups = "num_query_groups" if args["group_query_attention"] else "num_attention_heads"
        fields["num_key_value_heads"] = _number(args, groups)
    if "untie_embeddings_and_output_weights" in args:
        fields["tie_word_embeddings"] = not args["untie_embeddings_and_output_weights"]
    if args.get("num_experts"):
        fields |= _expert_fields(args, model_type)
    fields = {field: value for field, value in fields.items() if value is not None}
    if args.get("use_rope_scaling"):
        factor = _number(args, "rope_scaling_factor") or _DEFAULT_FACTOR
        fields["rope_scaling"] = {"rope_type": "llama3", "factor": float(factor), **_LLAMA3_SCALING}
    elif "use_rope_scaling" in args:
        fields["rope_scaling"] = None
    return fields


def _expert_fields(args: Args, model_type: str) -> dict[str, Any]:
    experts, width = _number(args, "num_experts"), _number(args, "moe_ffn_hidden_size", "ffn_hidden_size")
    fields: dict[str, Any] = {"num_experts_per_tok": _number(args, "moe_router_topk")}
    if model_type == "mixtral":
        return fields | {"num_local_experts": experts, "intermediate_size": width}
    fields |= {"num_experts": experts, "moe_intermediate_size": width, "mlp_only_layers": _dense_layers(args)}
    if "moe_router_pre_softmax" in args:
        fields["norm_topk_prob"] = not args["moe_router_pre_softmax"]
    if model_type == "qwen2_moe":
        fields["shared_expert_intermediate_size"] = _number(args, "moe_shared_expert_intermediate_size")
    return fields


def _dense_layers(args: Args) -> list[int]:
    match args.get("moe_layer_freq"):
        case int(every) if every > 1:
            return [layer for layer in range(min(size_of(args, "num_layers") or 0, 1 << 16)) if layer % every]
        case [*pattern]:
            return [layer for layer, has_experts in enumerate(pattern) if not has_experts]
    return []


def _require_fitting_experts(args: Args, model_type: str, path: str) -> None:
    """Refuse a mixture of experts that lies between the three of transformers."""
    has_shared = bool(args.get("moe_shared_expert_intermediate_size"))
    if model_type == "mixtral" and args.get("moe_router_pre_softmax"):
        odd = "with moe_router_pre_softmax, but Mixtral takes the softmax of the chosen experts only"
    elif model_type == "mixtral" and _dense_layers(args):
        odd = "with a moe_layer_freq that leaves layers dense, but Mixtral has experts in all"
    elif model_type == "qwen2_moe" and "swiglu" in args and not has_shared:
        odd = "without moe_shared_expert_intermediate_size, but Qwen2-MoE has a shared expert"
    elif model_type == "qwen2_moe" and args.get("moe_shared_expert_gate") is False:
        odd = "without moe_shared_expert_gate, but Qwen2-MoE gates its shared expert"
    else:
        return
    help = "--to safetensors writes the tensors under Megatron's names"
    raise refusal(Code.UNSUPPORTED_LAYOUT, path, f"it was trained {odd}", help)


def _number(args: Args, *names: str) -> int | float | None:
    """The first of these arguments that is a number above 0."""
    values = (args.get(name) for name in names)
    return next((each for each in values if type(each) in (int, float) and each and 0 < each < 1e18), None)


def _may_have_ignored_factor(args: Args) -> bool:
    """Megatron-LM's pretrain_gpt.py long took --rope-scaling-factor without passing it to the model."""
    has_own_factor = _number(args, "rope_scaling_factor") not in (None, _DEFAULT_FACTOR)
    return bool(args.get("use_rope_scaling")) and has_own_factor and _NEW_IN_0_21 not in args


def _check_factor(args: Args, path: str) -> list[Finding]:
    if not _may_have_ignored_factor(args):
        return []
    message = (
        f"the config scales the rotary by {shown(args['rope_scaling_factor'])}, as the args say, but the "
        "pretrain_gpt.py of older Megatron releases ignores that argument and scales by 8"
    )
    help = (
        "unless the run's script passes rope_scaling_factor to GPTModel, "
        "set the factor of rope_scaling to 8.0 in the output's config.json"
    )
    return [warning(Code.MODEL_MISMATCH, path, message, help)]


def _constants(decoder: Decoder) -> dict[str, Any]:
    """The fields that no shape shows, as transformers reads them, in the spelling of `_recorded`."""
    config, is_mixtral = decoder.fields, decoder.model_type == "mixtral"
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = dict(rope) if isinstance(rope, dict) else {}
    theta = rope.pop("rope_theta", None) or config.get("rope_theta", 1e6 if is_mixtral else 1e4)
    rope["rope_type"] = rope.get("rope_type", rope.pop("type", "default"))
    return {
        "rope_theta": theta,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5 if is_mixtral else 1e-6),
        "tie_word_embeddings": decoder.is_tied,
        "norm_topk_prob": bool(config.get("norm_topk_prob")),
        "num_local_experts": config["num_experts"],
    }


def _agree(said: Any, recorded: Any) -> bool:
    if isinstance(said, float) and isinstance(recorded, float):
        return math.isclose(said, recorded, rel_tol=1e-6)
    return bool(said == recorded)


def _difference(field: str, said: Any, recorded: Any) -> str:
    if isinstance(said, dict) and isinstance(recorded, dict):
        key = next((key for key in recorded | said if said.get(key) != recorded.get(key)), "rope_type")
        field, said, recorded = f"{field}.{shown(key)}", said.get(key), recorded.get(key)
    return f"{field} is {_shown(said)}, but the run had {_shown(recorded)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return f"{shown(value.get('rope_type'))} with factor {shown(value.get('factor'))}"
    return "none" if value is None else shown(value)


def _contradiction(differences: list[str], path: str) -> Exception:
    message = f"the config contradicts Megatron's args: {'; '.join(differences[:4])}"
    help = "correct those fields in a copy of the config, or leave out --config to have one made from the args"
    return refusal(Code.MODEL_MISMATCH, path, message, help)


def _check_window(decoder: Decoder, args: Args, path: str) -> list[Finding]:
    """Warn if the config limits attention to fewer tokens than the run attended to."""
    config, length = decoder.fields, size_of(args, "seq_length") or 0
    is_used = decoder.model_type in ("mistral", "mixtral") or config.get("use_sliding_window")
    window = config.get("sliding_window", 4096 if decoder.model_type == "mistral" else None)
    if not is_used or type(window) is not int or window >= length or "window_size" in args:
        return []
    message = f"the config has a sliding_window of {window:,}, but the run attended to all {length:,} tokens"
    return [warning(Code.MODEL_MISMATCH, path, message, 'set "sliding_window": null in the output\'s config.json')]
