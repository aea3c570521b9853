"""A config of transformers, and the families of models whose every weight follows from it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.libraries.model_folder import size_in

Sizes = tuple[str, ...]
"""A shape, as the names that `Config.size` knows."""


@dataclass(frozen=True)
class Family:
    model_types: str
    root: str
    """The attribute under which a class with a head keeps the base model."""
    stack: str
    """Where the layers lie in the base model."""
    in_each_layer: Mapping[str, Sizes]
    in_base_model: Mapping[str, Sizes]
    has_equal_layers: bool = True


_ATTENTION = {
    "self_attn.q_proj.weight": ("queries", "hidden"),
    "self_attn.k_proj.weight": ("keys", "hidden"),
    "self_attn.v_proj.weight": ("keys", "hidden"),
    "self_attn.o_proj.weight": ("hidden", "queries"),
}
_NORMS = {"input_layernorm.weight": ("hidden",), "post_attention_layernorm.weight": ("hidden",)}
_DOWN = {"mlp.down_proj.weight": ("hidden", "inner")}
_MLP = {"mlp.gate_proj.weight": ("inner", "hidden"), "mlp.up_proj.weight": ("inner", "hidden"), **_DOWN}
_FINAL_NORM = {"norm.weight": ("hidden",)}
_BERT_LAYER = {
    "attention.self.query.weight": ("hidden", "hidden"),
    "intermediate.dense.weight": ("inner", "hidden"),
    "output.dense.weight": ("hidden", "inner"),
}
_BERT_EMBEDDINGS = {
    "embeddings.position_embeddings.weight": ("positions", "hidden"),
    "embeddings.token_type_embeddings.weight": ("token_types", "hidden"),
}
FAMILIES = (
    Family(
        "llama mistral ministral qwen2 qwen3 gemma gemma2 gemma3_text granite smollm3",
        "model",
        "layers",
        _ATTENTION | _NORMS | _MLP,
        _FINAL_NORM,
    ),
    Family("olmo2 olmo3", "model", "layers", _ATTENTION | _MLP, _FINAL_NORM),
    Family("phi3", "model", "layers", _NORMS | _DOWN, _FINAL_NORM),
    Family("mixtral qwen2_moe qwen3_moe", "model", "layers", _ATTENTION | _NORMS, _FINAL_NORM, has_equal_layers=False),
    Family(
        "gpt_neox",
        "gpt_neox",
        "layers",
        {"attention.dense.weight": ("hidden", "hidden"), "mlp.dense_h_to_4h.weight": ("inner", "hidden")},
        {"final_layer_norm.weight": ("hidden",)},
    ),
    Family(
        "gpt2",
        "transformer",
        "h",
        {"attn.c_proj.weight": ("hidden", "hidden"), "mlp.c_fc.weight": ("hidden", "inner")},
        {"wpe.weight": ("positions", "hidden"), "ln_f.weight": ("hidden",)},
    ),
    Family("bert", "bert", "encoder.layer", _BERT_LAYER, _BERT_EMBEDDINGS),
    Family("roberta xlm-roberta camembert", "roberta", "encoder.layer", _BERT_LAYER, _BERT_EMBEDDINGS),
    Family(
        "distilbert",
        "distilbert",
        "transformer.layer",
        {"attention.q_lin.weight": ("hidden", "hidden"), "ffn.lin1.weight": ("inner", "hidden")},
        {"embeddings.position_embeddings.weight": ("positions", "hidden")},
    ),
)
_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types.split()}
_FIELDS = {
    "hidden": ("hidden_size", "n_embd", "d_model", "dim"),
    "inner": ("intermediate_size", "n_inner", "hidden_dim", "d_ff", "ffn_dim"),
    "positions": ("max_position_embeddings", "n_positions"),
    "token_types": ("type_vocab_size",),
    "vocabulary": ("vocab_size",),
}
_HEADS = {"queries": "num_attention_heads", "keys": "num_key_value_heads"}
_HEADS_FILL_HIDDEN = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "granite",
    "olmo2",
    "olmo3",
    "qwen3_moe",
    "smollm3",
)
"""Without a `head_dim`, these divide the hidden size among the heads. Others have a default of their own."""
_TASK = regex(
    r"(?:LMHead|Encoder)?Model(?:WithProjection)?$|For(?:CausalLM|MaskedLM|ConditionalGeneration|QuestionAnswering|CTC"
    r"|MultipleChoice|PreTraining|ObjectDetection|SemanticSegmentation|(?:Sequence|Token|Image|Audio)Classification)$"
)


@dataclass(frozen=True)
class Config:
    """The fields of config.json. One that is absent has a default that we do not know."""

    fields: Mapping[str, Any]

    @cached_property
    def text(self) -> Mapping[str, Any]:
        """The fields of the language model, which a model of several modalities keeps apart."""
        inner = self.fields.get("text_config")
        return inner if isinstance(inner, dict) else self.fields

    @property
    def architecture(self) -> str | None:
        match self.fields.get("architectures"):
            case [str(name), *_]:
                return name
        return None

    @cached_property
    def is_own_code(self) -> bool:
        """Whether the class may be the user's or the repository's, so that nothing is known of its weights."""
        if self.fields.get("auto_map"):
            return True
        if self.architecture is None:
            return False
        task = _TASK.search(self.architecture)
        if task is None:
            return True
        stem = _letters(self.architecture[: task.start()])
        return not stem or not _letters(self.fields["model_type"]).startswith(stem)

    @property
    def is_quantized(self) -> bool:
        return any(self.fields.get(field) for field in ("quantization_config", "quantization", "compression_config"))

    @property
    def family(self) -> Family | None:
        """None unless we know exactly which weights it has. Only then is every difference a fault."""
        if self.is_quantized or self.fields.get("pruned_heads"):
            return None
        return _BY_MODEL_TYPE.get(self.fields["model_type"])

    def size(self, name: str) -> int | None:
        if name == "inner" and self.fields["model_type"] == "gpt2":
            return size_in(self.text, "n_inner") or 4 * (self.size("hidden") or 0) or None
        if name not in _HEADS:
            return size_in(self.text, *_FIELDS[name])
        heads, head_size = size_in(self.text, _HEADS[name]), size_in(self.text, "head_dim")
        hidden, query_heads = self.size("hidden"), size_in(self.text, _HEADS["queries"])
        if heads is None and self.fields["model_type"] == "llama":  # Its first configs had no grouped queries.
            heads = query_heads
        if head_size is None and hidden and query_heads and self.fields["model_type"] in _HEADS_FILL_HIDDEN:
            head_size = hidden // query_heads
        return heads * head_size if heads and head_size else None

    def is_attribute(self, name: str) -> bool:
        """Whether the classes of this model type may keep their base model under this name."""
        usual = ("model", "transformer", "backbone", "bert", "roberta")
        return name in usual or _letters(self.fields["model_type"]).startswith(_letters(name) or "-")


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
