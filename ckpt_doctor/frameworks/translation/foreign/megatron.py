"""Megatron-Core's names of a GPT model, in either of its formats, and the rules that lead to transformers' names."""

import re
from collections.abc import Collection, Sequence

from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.translation.foreign.decoders import HEAD, Decoder
from ckpt_doctor.frameworks.translation.foreign.family import Family, Translation
from ckpt_doctor.frameworks.translation.foreign.megatron_config import checked_config, config_from_args
from ckpt_doctor.frameworks.translation.foreign.megatron_settings import require_translatable
from ckpt_doctor.frameworks.translation.foreign.megatron_vocabulary import check_vocabulary
from ckpt_doctor.frameworks.translation.rules import Rule
from ckpt_doctor.frameworks.translation.steps import Config
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.megatron.args import args_in
from ckpt_doctor.loaders.layouts.megatron.torch_dist import common_state_in

_OWN_NAME = regex(r"(?:^|\.)decoder\.layers\.(?:[0-9]+\.)?(?:self_attention\.linear_(?:qkv|proj)|mlp\.linear_fc1)\.")
_LAYER = r"^decoder\.layers\.([0-9]+)\."
_EMBEDDING = "embedding.word_embeddings.weight"
_UNSTACK = [{"step": "unstack", "axis": 0}]
_TRIM = [{"step": "trim", "rows": "vocab_size"}]


def _in_layer(old: str, *new: str, step: str | None = None) -> Rule:
    """The rule for one whole name inside a layer."""
    steps = [{"step": step}] if step else []
    return Rule([f"{_LAYER}(?:{old})$"], [rf"model.layers.\1.{name}" for name in new], steps)


def _mlp(old: str, new: str, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> list[Rule]:
    """The rules for one gated MLP. In `old` and `new`, the first group is what its name keeps."""
    gate, up, down = (f"{new}.{name}.weight" for name in names)
    return [
        Rule([rf"{old}\.linear_fc1\.weight$"], [gate, up], [{"step": "split", "axis": 0}]),
        Rule([rf"{old}\.linear_fc{end}$" for end in (r"1\.weight_w", r"1\.weight_v", r"2\.weight")], [gate, up, down]),
    ]


_LAYERS = [Rule([r"^decoder\.layers\.(?![0-9])"], ["decoder.layers.*."], _UNSTACK)]
_EXPERTS = [
    Rule([r"\.mlp\.experts\.experts\.(?=linear_fc)"], [".mlp.experts.*."], _UNSTACK),
    Rule([r"\.mlp\.experts\.(?:local_)?experts\.(?=[0-9])"], [".mlp.experts."]),
    Rule(
        [rf"\.mlp\.experts\.linear_fc{number}\.weight([0-9]+)$" for number in "12"],
        [rf".mlp.experts.\1.linear_fc{number}.weight" for number in "12"],
    ),
]
_EXPERT = r"^decoder\.layers\.([0-9]+\.mlp\.experts\.[0-9]+)"
_COMMON = [
    Rule([rf"^{re.escape(_EMBEDDING)}$"], ["model.embed_tokens.weight"], _TRIM),
    Rule([r"^output_layer\.weight$"], [HEAD], _TRIM),
    Rule([r"^decoder\.final_layernorm\.weight$"], ["model.norm.weight"]),
    _in_layer(r"self_attention\.linear_qkv\.layer_norm_weight|input_layernorm\.weight", "input_layernorm.weight"),
    _in_layer(r"mlp\.linear_fc1\.layer_norm_weight|pre_mlp_layernorm\.weight", "post_attention_layernorm.weight"),
    _in_layer(r"self_attention\.linear_qkv\.weight", *(f"self_attn.{n}_proj.weight" for n in "qkv"), step="split_qkv"),
    _in_layer(r"self_attention\.linear_qkv\.bias", *(f"self_attn.{n}_proj.bias" for n in "qkv"), step="split_qkv"),
    _in_layer(r"self_attention\.linear_proj\.weight", "self_attn.o_proj.weight"),
    _in_layer(r"self_attention\.q_layernorm\.weight", "self_attn.q_norm.weight"),
    _in_layer(r"self_attention\.k_layernorm\.weight", "self_attn.k_norm.weight"),
    _in_layer(r"mlp\.router\.weight", "mlp.gate.weight"),
    _in_layer(r"mlp\.shared_experts\.gate_weight", "mlp.shared_expert_gate.weight"),
    *_mlp(rf"{_LAYER}mlp", r"model.layers.\1.mlp"),
    *_mlp(rf"{_LAYER}mlp\.shared_experts", r"model.layers.\1.mlp.shared_expert"),
]
_USUAL = [*_COMMON, *_mlp(_EXPERT, r"model.layers.\1")]
_MIXTRAL = [
    *_COMMON,
    *_mlp(_EXPERT, r"model.layers.\1", ("w1", "w3", "w2")),
    Rule([r"^model\.layers\.([0-9]+)\.mlp\."], [r"model.layers.\1.block_sparse_moe."]),
]


def _recognises(names: Collection[str]) -> bool:
    return any(map(_OWN_NAME.search, names))


def _plan(checkpoint: Checkpoint, given: Config | None) -> Translation:
    # A file that a script saved, or one of Megatron's other formats, has the args in its own tree.
    state, path = checkpoint.state, checkpoint.path
    args = checkpoint.settings or args_in(common_state_in(state) or state) or {}
    require_translatable(args, given, path)
    shapes = [tensor.shape for name, tensor in checkpoint.weights.items() if name.endswith(_EMBEDDING)]
    rows = shapes[0][0] if shapes and shapes[0] else None
    described = config_from_args(args, rows, path) if given is None else checked_config(given, args, path)
    decoder = Decoder.of(described.config, path)
    remarks, findings = list(described.remarks), list(described.findings)
    if rows is not None and rows != (size := decoder.size("vocab_size")):
        findings += check_vocabulary(size, rows, args, path)
        remarks.append(f"kept {size:,} of the embedding's {rows:,} rows, and left out the rest as Megatron's padding")
    names = _MIXTRAL if decoder.model_type == "mixtral" else _USUAL
    return Translation(described.config, [_LAYERS, _EXPERTS, names], remarks, findings)


MEGATRON = Family("Megatron", _recognises, _plan)
