"""Megatron's settings that change what a model computes, and no shape. Its export would load, and be wrong."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.translation.steps import Config
from ckpt_doctor.loaders.layouts.megatron.args import Args

NEEDED = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"}
"""Megatron's defaults for these are GPT-2's, so args that lack them do not describe a Llama."""
_NEUTRAL = {**NEEDED, "rotary_percent": 1, "rotary_seq_len_interpolation_factor": 1, "softmax_type": "vanilla"}
_OFF = """
    layernorm_zero_centered_gamma apply_layernorm_1p apply_residual_connection_post_layernorm rotary_interleaved
    no_rope_freq mrope_section qk_l2_norm attention_output_gate multi_latent_attention
    experimental_attention_variant softmax_scale attn_logit_softcapping final_logit_softcapping use_mup squared_relu
    quick_geglu glu_linear_offset activation_func_clamp_value activation_func_tanh_clamp_scale
    activation_func_tanh_clamp_scale_linear enable_mhc_connections wide_residual_num_streams
"""
_NEUTRAL_WITH_EXPERTS = {"moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1}
_OFF_WITH_EXPERTS = """
    moe_router_num_groups moe_router_group_topk moe_router_topk_limited_devices moe_apply_probs_on_input
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size moe_shortcut_connection moe_num_hash_layers
    moe_router_force_load_balancing moe_router_force_biased
"""


def require_translatable(args: Args, given: Config | None, path: str) -> None:
    """Refuse, by name, each setting that the models of transformers do not have. `given` is the user's config."""
    neutral, off = dict(_NEUTRAL), _OFF.split()
    if args.get("num_experts"):
        neutral |= _NEUTRAL_WITH_EXPERTS
        off += _OFF_WITH_EXPERTS.split()
    odd = [name for name, value in neutral.items() if name in args and args[name] != value]
    odd += [name for name in off if args.get(name)]
    if args.get("num_experts") and args.get("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):
        odd.append("moe_router_load_balancing_type")
    help = "--to safetensors writes the tensors under Megatron's names; Megatron-Bridge exports further architectures"
    if args.get("window_size") and not _has_the_same_window(args, given or {}):
        odd.append("window_size")
        help = f"if it is a Mistral, give --config one whose sliding_window is the left size plus 1. Otherwise {help}"
    if odd:
        settings = listed((f"{name}={shown(args[name])}" for name in odd), 6)
        message = f"it was trained with {settings}, so as a Llama, Mistral or Qwen it would compute something else"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, help)


def shown(value: Value) -> str:
    """An argument's value for a message. One from a file can be of any size."""
    if isinstance(value, (list, tuple)):
        return f"[{listed(each if isinstance(each, (int, float, str)) else '...' for each in value)}]"
    return str(value)[:40] if value is None or isinstance(value, (int, float, str)) else "..."


def _has_the_same_window(args: Args, config: Config) -> bool:
    """Megatron counts the earlier tokens that a token sees, and transformers counts the token itself too."""
    if config.get("model_type") not in ("mistral", "mixtral") or args.get("window_attn_skip_freq"):
        return False
    match args["window_size"]:
        case [int(left), 0]:
            return config.get("sliding_window") == left + 1
    return False
