"""Casting weights, and what a cast must leave alone."""

from collections import Counter
from collections.abc import Mapping, Set
from enum import Enum
from typing import NamedTuple

from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

DTYPE_FLAGS = {"fp32": FLOAT32, "bf16": BFLOAT16, "fp16": FLOAT16}

# Names that only a quantizer gives: bitsandbytes, FP8, compressed-tensors, ModelOpt and ComfyUI.
_SCALE = regex(
    r"(?:nested_)?(?:absmax|quant_map)|SCB|_amax|scale_(?:weight|input)"
    r"|(?:weight|input|output|activation|pre_quant|prob|kv|[qkv])_(?:global_)?(?:scale|zero_point)(?:_inv|_ub|_2)?"
)
# Scales in a module that holds no codes: AWQ's activations, and training with fake quantization.
_SCALE_APART = regex(r"(?:.*\.)?(?:act\.scales|\w*(?:fake_quant|activation_post_process)\.scale)")
_SCALE_WORDS = regex(r"scale|zero|shift|codebook|centroids|lookup_table|^biases$")
_INDEX_TABLE = regex(r"ind(?:ex|ices)|idx|ids|mask|^bias$|position|perm")
_ORDINARY_WEIGHT = regex(r"(?:\w+_)?weight|weight_[ih]h(?:_\w+)?")
# It picks the experts by differences far below bf16's resolution, so models hold it in fp32 whatever their dtype.
_ROUTING_BIAS = regex(r"e_score_correction_bias|expert_bias")


class Protection(Enum):
    """Why a tensor keeps its dtype. The value completes the sentence "--dtype left alone ..."."""

    QUANTIZED = "quantized weights and their scales, which it cannot round (no scale was applied)"
    KEPT_IN_FP32 = "what a 16-bit model keeps in fp32"


class Cast(NamedTuple):
    tensors: dict[str, AnyTensor]
    left_alone: dict[str, Protection]
    """The tensors that a plain cast would have changed."""


def cast_weights(weights: Mapping[str, AnyTensor], dtype: DType, held_dtypes: Mapping[str, DType]) -> Cast:
    """Cast the floats of a whole model, except those that the cast would break. Tied tensors stay tied.

    `held_dtypes` has the dtype in which the run held a weight, where that is not the tensor's own.
    """
    protections = dict.fromkeys(_quantization_parts(weights), Protection.QUANTIZED)
    if dtype.size < FLOAT32.size:
        others = {name: tensor for name, tensor in weights.items() if name not in protections}
        protections |= dict.fromkeys(_kept_in_fp32(others, held_dtypes), Protection.KEPT_IN_FP32)
    by_tensor = {id(weights[name]): protection for name, protection in protections.items()}
    cast = Cast(dict(weights), {})
    made: dict[int, Tensor] = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or not _is_castable(tensor.dtype) or tensor.dtype == dtype:
            continue
        if id(tensor) in by_tensor:
            cast.left_alone[name] = by_tensor[id(tensor)]
        else:
            cast.tensors[name] = made.setdefault(id(tensor), tensor.cast(dtype))
    return cast


def as_held(checkpoint: Checkpoint) -> dict[str, AnyTensor]:
    """Each weight in the dtype that the run held it in, which is what the run's own save would have written."""
    weights = dict(checkpoint.weights)
    made: dict[tuple[int, DType], Tensor] = {}
    for name, tensor in weights.items():
        dtype = checkpoint.held_dtypes.get(name, tensor.dtype)
        if isinstance(tensor, Tensor) and _is_castable(tensor.dtype) and _is_castable(dtype):
            weights[name] = made.setdefault((id(tensor), dtype), tensor.cast(dtype))
    return weights


def main_dtype(tensors: Mapping[str, AnyTensor]) -> DType | None:
    """The dtype of most parameters, among those that a model can be built in. Quantization scales do not count."""
    quantized = _quantization_parts(tensors)
    counts: Counter[DType] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype.is_float and tensor.dtype.size > 1 and name not in quantized:
            counts[tensor.dtype] += tensor.numel
    return max(counts, key=counts.__getitem__, default=None)


def _is_castable(dtype: DType) -> bool:
    return dtype.is_float and dtype.has_numbers


def _quantization_parts(weights: Mapping[str, AnyTensor]) -> set[str]:
    """The names of scales, zero points and code books, and of the codes that they apply to."""
    codes_in: dict[str, list[str]] = {}
    for name, tensor in weights.items():
        if _may_be_codes(tensor):
            # quanto wraps packed codes twice, as weight._data._data.
            codes_in.setdefault(name.replace("._data._data", "._data").rpartition(".")[0], []).append(name)
    blocks = _blocks_of_layers(weights) if codes_in else set()
    parts: set[str] = set()
    for name, tensor in weights.items():
        owner, _, leaf = name.rpartition(".")
        layer = _quantized_layer(name, tensor, codes_in, blocks)
        if layer is not None:
            parts.update((name, *codes_in[layer]))
        elif _SCALE.fullmatch(leaf) or _SCALE_APART.fullmatch(name):
            parts.update((name, *codes_in.get(owner, ())))
        if name in parts and owner in weights:
            parts.add(owner)  # bitsandbytes names its scales after the codes, and may store those as any dtype.
    return parts


def _blocks_of_layers(weights: Mapping[str, AnyTensor]) -> set[str]:
    """The modules with an ordinary layer inside. Integers in one of them are a mask or a table, whatever their name."""
    blocks = set()
    for name, tensor in weights.items():
        owner, _, leaf = name.rpartition(".")
        is_matrix = tensor.dtype.is_float and tensor.dtype.size > 1 and len(tensor.shape) >= 2
        if is_matrix and _ORDINARY_WEIGHT.fullmatch(leaf) and "lora_" not in name and not _SCALE_WORDS.search(name):
            blocks.add(owner.rpartition(".")[0])
    return blocks


def _quantized_layer(name: str, tensor: AnyTensor, codes_in: Mapping[str, list[str]], blocks: Set[str]) -> str | None:
    """The module whose codes a tensor helps to decode, going by where it lies, since each quantizer has its own names.

    A table of indices also looks like codes, and lies beside ordinary layers. So those layers' weights never count.
    """
    owner, _, leaf = name.rpartition(".")
    if owner in codes_in and _SCALE_WORDS.search(leaf):
        return owner
    if leaf in ("weight", "bias") or "lora_" in name or _may_be_codes(tensor) or not tensor.dtype.is_float:
        return None
    for layer in (owner, owner.rpartition(".")[0]):
        codes = [code.rpartition(".")[2] for code in codes_in.get(layer, ())]
        if layer and layer not in blocks and not all(map(_INDEX_TABLE.search, codes)):
            return layer
    return None


def _may_be_codes(tensor: AnyTensor) -> bool:
    """Whether it is a matrix of integers or of floats of at most 8 bits. Indices and masks are int64 and bool."""
    if tensor.dtype.is_float:
        return tensor.dtype.size == 1
    return len(tensor.shape) >= 2 and "int" in tensor.dtype.name and tensor.dtype.size <= 4


def _kept_in_fp32(weights: Mapping[str, AnyTensor], held_dtypes: Mapping[str, DType]) -> list[str]:
    """The wide floats of a model that is mostly narrow, and the routing biases of any model."""
    wide = []
    wide_items = narrow_items = 0
    for name, tensor in weights.items():
        held = held_dtypes.get(name, tensor.dtype)
        if held.is_float and held.size >= FLOAT32.size:
            wide.append(name)
            wide_items += tensor.numel
        elif held.is_float:
            narrow_items += tensor.numel
    if narrow_items > wide_items:
        return wide
    return [name for name in wide if _ROUTING_BIAS.fullmatch(name.rpartition(".")[2])]
