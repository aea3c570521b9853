"""Which tensors a safetensors file can hold."""

from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.dtypes import FLOAT4_PAIR
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor

_SURROGATE = regex("[\ud800-\udfff]")


def why_unfit(name: str, tensor: AnyTensor) -> str | None:
    """What keeps the tensor out of a safetensors file, in a word or two. None if it fits."""
    if not isinstance(tensor, Tensor):
        held_by = tensor.subclass or (tensor.function if tensor.kind == "opaque" else "")
        return f"{tensor.kind} in {held_by}" if held_by else tensor.kind
    if tensor.dtype.safetensors is None or (tensor.dtype == FLOAT4_PAIR and not tensor.shape):
        return tensor.dtype.name
    if name == "__metadata__" or (not name.isascii() and _SURROGATE.search(name)):
        return "its name is not allowed"
    return None
