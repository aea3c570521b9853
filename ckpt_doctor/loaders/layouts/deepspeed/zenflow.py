"""ZenFlow, which trains the most important columns of each matrix in the 16-bit weights alone.

Its masters lag behind the model, and it stores matrices transposed so that a column is contiguous.
"""

from collections.abc import Mapping

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.operations import permute, reshape
from ckpt_doctor.core.tensors.recipes import AnyTensor, Box, Tensor

COPY_IS_TAKEN = "ZenFlow's fp32 masters lag behind the model, so this is the 16-bit copy that it trained"


def transposed_back(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Stage 3: the parameters as the model uses them. It records every matrix transposed, the shape too."""
    return {name: permute(tensor, (1, 0)) if len(tensor.shape) == 2 else tensor for name, tensor in stored.items()}


def ordered_like_copies(masters: dict[str, Tensor], copies: Mapping[str, AnyTensor]) -> dict[str, Tensor]:
    """Stages 1 and 2: each master with its items in the order in which its 16-bit copy is stored.

    The copy is a view of a flat buffer like the masters': by columns in DeepSpeed 0.18, and by rows in 0.20.
    """
    ordered = dict(masters)
    for name, master in masters.items():
        if len(master.shape) == 2 and _is_stored_by_columns(copies.get(name)):
            ordered[name] = permute(reshape(master, master.shape[::-1]), (1, 0))
    return ordered


def _is_stored_by_columns(copy: AnyTensor | None) -> bool:
    if not isinstance(copy, Tensor) or len(copy.pieces) != 1:
        return False
    view = copy.pieces[0]
    return isinstance(view, Box) and view.moving_axes == [0, 1]


def lagging_masters(path: str, stage: int) -> Finding:
    """The warning for a user who asks for the masters."""
    message = "ZenFlow's masters lag behind the model: it trains the most important columns in the 16-bit weights alone"
    help = "evaluate them before you rely on them" if stage == 3 else "leave out --weights master to get the model"
    return warning(Code.PARTIAL_WEIGHTS, path, message, help)


def unsaved_model(path: str) -> Finding:
    """The refusal for stage 3, whose shards hold no 16-bit weights."""
    message = "ZenFlow trains the most important columns in the 16-bit weights alone, and ZeRO-3 did not save those"
    take = command("convert", path, "--to", "safetensors", "--weights", "master")
    return error(Code.UNSUPPORTED_LAYOUT, path, message, Help("take the masters, which lag behind the model", take))
