"""The names of Meta's reference Llama, which torchtitan also gives to its Llama and its Qwen3."""

from collections.abc import Collection

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, refusal
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.names import unwrapping
from ckpt_doctor.core.tensors.recipes import Shape
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.translation.foreign.family import OWN_CONFIG, Family, Translation
from ckpt_doctor.frameworks.translation.foreign.llama_params import config_from_params, require_agreement
from ckpt_doctor.frameworks.translation.rules import Rule
from ckpt_doctor.frameworks.translation.steps import Config
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_OWN_NAME = regex(r"layers\.[0-9]+\.attention\.(?:qkv_linear\.)?wq(?:kv)?\.weight")
_ROTARY_TABLES = regex(r"(?:.*\.)?(?:rope\.freqs|freqs_cis)")
"""Buffers that transformers computes from the config."""

_UNFUSE = (
    Rule(
        [r"attention\.qkv_linear\.wqkv\.weight$"],
        ["attention.wq.weight", "attention.wk.weight", "attention.wv.weight"],
        [{"step": "split_qkv"}],
    ),
    Rule(
        [r"feed_forward\.w13(?:\.weight)?$"],
        ["feed_forward.w1.weight", "feed_forward.w3.weight"],
        [{"step": "unbind", "axis": 0}],
    ),
    Rule([r"\.attention\.qkv_linear\."], [".attention."]),  # torchtitan 0.3 has the three matrices apart in it.
)
_FROM_PAIRS = (
    Rule([r"\.wq\.weight$"], [".wq.weight"], [{"step": "halve_heads", "heads": "num_attention_heads"}]),
    Rule([r"\.wk\.weight$"], [".wk.weight"], [{"step": "halve_heads", "heads": "num_key_value_heads"}]),
)
_ROTARY_ORDER = {"llama": _FROM_PAIRS, "qwen3": ()}
"""Llama rotates neighbouring rows of a head together, and transformers its two halves. Qwen3 has the halves already."""
_NAMES = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^norm\.": "model.norm.",
    r"^output\.": "lm_head.",
    r"^layers\.": "model.layers.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.w([qkvo])\.weight$": r".self_attn.\1_proj.weight",
    r"\.attention\.([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.feed_forward\.w1\.weight$": ".mlp.gate_proj.weight",
    r"\.feed_forward\.w3\.weight$": ".mlp.up_proj.weight",
    r"\.feed_forward\.w2\.weight$": ".mlp.down_proj.weight",
}
_RENAME = tuple(Rule([pattern], [text]) for pattern, text in _NAMES.items())


def _recognises(names: Collection[str]) -> bool:
    return any(map(_OWN_NAME.fullmatch, names))


def _plan(checkpoint: Checkpoint, config: Config | None) -> Translation:
    path, params = checkpoint.path, checkpoint.settings
    remarks: list[str] = []
    findings: list[Finding] = []
    if config is None and params is not None:
        config, remarks, findings = config_from_params(params, _shapes(checkpoint), path)
    elif config is None:
        if unread := [finding for finding in checkpoint.findings if finding.path.endswith("params.json")]:
            raise CheckpointError(unread[0])
        message = (
            "it records neither the number of heads nor the rotary settings, "
            "and is no consolidated.NN.pth with a params.json beside it"
        )
        raise refusal(Code.MISSING_FILE, path, message, OWN_CONFIG)
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _ROTARY_ORDER:
        message = (
            f"the config is of the type {str(model_type)[:80]}, and the order of the rotary rows under these names "
            f"is known only for {listed(_ROTARY_ORDER)}"
        )
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, "--to safetensors writes the tensors as they are")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        message = f"the config's hidden_act is {str(config['hidden_act'])[:80]}, but the models of these names use silu"
        raise refusal(Code.MODEL_MISMATCH, path, message, OWN_CONFIG)
    if params is not None:
        require_agreement(config, params, path)
    passes = (_UNFUSE, _ROTARY_ORDER[model_type], _RENAME)
    return Translation(config, passes, remarks, findings, unneeded=_ROTARY_TABLES)


def _shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    renaming = unwrapping(checkpoint.weights)
    return {renaming.apply(name): tensor.shape for name, tensor in checkpoint.weights.items()}


NATIVE_LLAMA = Family("native Llama", _recognises, _plan)
