"""Every tensor that transformers saves of Llama and its relatives, by the config. A translation is held against it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.tensors.recipes import Shape
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.translation.steps import Config

HEAD = "lm_head.weight"
CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen2_moe": {"num_key_value_heads": 16, "decoder_sparse_step": 1, "qkv_bias": True},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4, "decoder_sparse_step": 1},
}
"""What transformers takes for a field that published configs may lack."""
_MOST_BLOCKS = 1 << 18
_WHOLE_CONFIG = "give --config the base model's own config.json"

Shapes = Iterator[tuple[str, Shape]]


@dataclass(frozen=True)
class Decoder:
    """A model of one of the types in `CLASSES`. Its methods raise `CheckpointError` if the config lacks a size."""

    fields: Config
    """The config, with `head_dim`, `num_key_value_heads` and `num_experts` filled in as transformers would."""
    path: str
    """The checkpoint's, for messages."""

    @classmethod
    def of(cls, config: Config, path: str) -> "Decoder":
        model_type = config.get("model_type")
        if not isinstance(model_type, str) or model_type not in CLASSES:
            message = (
                f"the config is of the type {str(model_type)[:80]}, and there are rules only for {listed(CLASSES, 9)}"
            )
            raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, "--to safetensors writes the tensors as they are")
        fields = {**_DEFAULTS[model_type], **config}
        decoder = cls(fields, path)
        heads = decoder.size("num_attention_heads")
        fields["num_key_value_heads"] = fields.get("num_key_value_heads") or heads
        fields["head_dim"] = fields.get("head_dim") or decoder.size("hidden_size") // heads
        fields["num_experts"] = fields.get("num_local_experts", fields.get("num_experts"))
        if heads % decoder.size("num_key_value_heads"):
            raise decoder._bad("the config's num_key_value_heads does not divide its num_attention_heads")
        if decoder.size("num_hidden_layers") * (decoder.experts or 1) > _MOST_BLOCKS:
            raise decoder._bad(f"the config asks for more than {_MOST_BLOCKS:,} layers and experts")
        return decoder

    @property
    def model_type(self) -> str:
        return str(self.fields["model_type"])

    @property
    def experts(self) -> int:
        return self.size("num_experts") if self.model_type in ("mixtral", "qwen2_moe", "qwen3_moe") else 0

    @property
    def is_tied(self) -> bool:
        return bool(self.fields.get("tie_word_embeddings"))

    def size(self, field: str) -> int:
        size = self.fields.get(field)
        if type(size) is not int or size < 1:
            raise self._bad(f"the config does not give {field} as a whole number above 0")
        return size

    def shapes(self) -> dict[str, Shape]:
        """Each tensor's shape by its saved name. The head is among them even if it is tied."""
        hidden, vocabulary = self.size("hidden_size"), self.size("vocab_size")
        shapes: dict[str, Shape] = {"model.embed_tokens.weight": (vocabulary, hidden)}
        for layer in range(self.size("num_hidden_layers")):
            norms = [("input_layernorm.weight", (hidden,)), ("post_attention_layernorm.weight", (hidden,))]
            inside = (*self._attention(), *self._feed_forward(layer), *norms)
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in inside}
        return shapes | {"model.norm.weight": (hidden,), HEAD: (vocabulary, hidden)}

    def has_experts_in(self, layer: int) -> bool:
        if self.model_type == "mixtral" or not self.experts:
            return bool(self.experts)
        dense = self.fields.get("mlp_only_layers")
        if isinstance(dense, list) and layer in dense:
            return False
        return (layer + 1) % self.size("decoder_sparse_step") == 0

    def _attention(self) -> Shapes:
        hidden, head = self.size("hidden_size"), self.size("head_dim")
        queries, keys = self.size("num_attention_heads") * head, self.size("num_key_value_heads") * head
        all_have_bias = self.model_type in ("llama", "qwen3", "qwen3_moe") and bool(self.fields.get("attention_bias"))
        qkv_has_bias = self.model_type == "qwen2" or (self.model_type == "qwen2_moe" and self.fields["qkv_bias"])
        for name, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            yield from _linear(f"self_attn.{name}", rows, hidden, all_have_bias or qkv_has_bias)
        yield from _linear("self_attn.o_proj", hidden, queries, all_have_bias)
        if self.model_type.startswith("qwen3"):
            yield from (("self_attn.q_norm.weight", (head,)), ("self_attn.k_norm.weight", (head,)))

    def _feed_forward(self, layer: int) -> Shapes:
        hidden = self.size("hidden_size")
        if not self.has_experts_in(layer):
            has_bias = self.model_type == "llama" and bool(self.fields.get("mlp_bias"))
            yield from self._gated("mlp", "intermediate_size", has_bias=has_bias)
        elif self.model_type == "mixtral":
            yield "block_sparse_moe.gate.weight", (self.experts, hidden)
            for expert in range(self.experts):
                yield from self._gated(f"block_sparse_moe.experts.{expert}", "intermediate_size", ("w1", "w3", "w2"))
        else:
            yield "mlp.gate.weight", (self.experts, hidden)
            for expert in range(self.experts):
                yield from self._gated(f"mlp.experts.{expert}", "moe_intermediate_size")
            if self.model_type == "qwen2_moe":
                yield from self._gated("mlp.shared_expert", "shared_expert_intermediate_size")
                yield "mlp.shared_expert_gate.weight", (1, hidden)

    def _gated(
        self,
        module: str,
        width_field: str,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        has_bias: bool = False,
    ) -> Shapes:
        hidden, width = self.size("hidden_size"), self.size(width_field)
        gate, up, down = names
        yield from _linear(f"{module}.{gate}", width, hidden, has_bias)
        yield from _linear(f"{module}.{up}", width, hidden, has_bias)
        yield from _linear(f"{module}.{down}", hidden, width, has_bias)

    def _bad(self, message: str) -> CheckpointError:
        return refusal(Code.BAD_CONFIG, self.path, message, _WHOLE_CONFIG)


def _linear(module: str, rows: int, columns: int, has_bias: bool) -> Shapes:
    yield f"{module}.weight", (rows, columns)
    if has_bias:
        yield f"{module}.bias", (rows,)
