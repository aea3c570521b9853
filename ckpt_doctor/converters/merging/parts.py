"""An adapter's tensors, sorted by what each does to the base."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpt_doctor.converters.merging.settings import USE_PEFT
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import fold_numbers, listed

_PEFT_PREFIX = regex(r"(?:(?:module|_orig_mod)\.)*base_model\.model\.")
_WRAPPER = regex(r"\.(?:base_layer|token_adapter|_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")
_COPY = regex(r"\.(?:original_module|modules_to_save)(?=\.)")
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_LORA_PART = regex(rf"(?P<layer>.+)\.(?P<part>{'|'.join(map(re.escape, _ROLES))})")
_TOKENS = ".trainable_tokens_delta"


@dataclass(frozen=True)
class Lora:
    """One LoRA layer. Its update is `up @ down`, which PEFT calls B and A."""

    module: str
    is_embedding: bool
    down: Tensor
    up: Tensor
    bias: Tensor | None = None
    magnitude: Tensor | None = None


@dataclass
class AdapterParts:
    """All names are those of the live base model."""

    loras: list[Lora] = field(default_factory=list)
    """A module has several if PEFT targeted several of its parameters."""
    whole: dict[str, Tensor] = field(default_factory=dict)
    """The weights that take the place of the base's: `modules_to_save`, biases, resized embeddings."""
    tokens: dict[str, Tensor] = field(default_factory=dict)
    """The trained rows of embeddings, by module."""

    @property
    def weight_names(self) -> list[str]:
        """The base's weights that it addresses, as far as its own names tell."""
        modules = [*(lora.module for lora in self.loras), *self.tokens]
        return [*self.whole, *(f"{module}.weight" for module in modules)]


def sort_parts(tensors: Mapping[str, AnyTensor], path: str, is_dora: bool) -> AdapterParts:
    """Sort an adapter file's tensors. Refuses a layer with a part missing, and a tensor that holds no plain values."""
    parts = AdapterParts()
    layers: dict[str, dict[str, Tensor]] = {}
    embeddings = set()
    for saved_name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise refusal(Code.UNSUPPORTED_TENSOR, path, f"{saved_name} is a {tensor.kind} tensor", USE_PEFT)
        name = _PEFT_PREFIX.sub("", saved_name, count=1)
        if match := _LORA_PART.fullmatch(name):
            layers.setdefault(match["layer"], {})[_ROLES[match["part"]]] = tensor
            if "embedding" in match["part"]:
                embeddings.add(match["layer"])
        elif name.endswith(_TOKENS):
            parts.tokens[_WRAPPER.sub("", name.removesuffix(_TOKENS))] = tensor
        elif not (_COPY.search(name) and _COPY.sub("", saved_name) in tensors):  # PEFT saves some weights thrice.
            parts.whole[_WRAPPER.sub("", name)] = tensor

    needed = {"down": "lora_A", "up": "lora_B"} | ({"magnitude": "lora_magnitude_vector"} if is_dora else {})
    missing = [
        f"{layer}.{part}" for layer, found in layers.items() for role, part in needed.items() if role not in found
    ]
    if missing:
        message = f"the adapter lacks {listed(fold_numbers(missing))}"
        raise refusal(Code.PARTIAL_WEIGHTS, path, message, "use another save of this run")
    if not layers:
        message = "it has no LoRA weights, such as lora_A and lora_B"
        raise refusal(Code.NO_WEIGHTS, path, message, "give the adapter as PATH, and its base after --merge-into")
    for layer, found in layers.items():
        parts.loras.append(Lora(_WRAPPER.sub("", layer), layer in embeddings, **found))
    return parts
