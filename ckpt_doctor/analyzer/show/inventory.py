"""A checkpoint's tensors, one by one."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape, SpecialTensor, Tensor
from ckpt_doctor.core.values.tree import walk
from ckpt_doctor.loaders.formats.file import size_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.weights import Reason

if TYPE_CHECKING:
    from ckpt_doctor.analyzer.statistics import Statistics


@dataclass(frozen=True)
class TensorReport:
    name: str
    dtype: str
    shape: Shape
    parameters: int
    bytes: int
    tied_to: str | None
    trainable: bool | None
    statistics: "Statistics | None"


def dtype_label(tensor: AnyTensor) -> str:
    if isinstance(tensor, SpecialTensor):
        return "opaque" if tensor.kind == "opaque" else f"{tensor.kind} {tensor.dtype}"
    return tensor.dtype.name


def inventory(checkpoint: Checkpoint, *, stats: bool, progress: Progress | None) -> list[TensorReport]:
    aliases, trainable = checkpoint.aliases, checkpoint.trainable
    measured = _measure(checkpoint, progress) if stats else {}
    return [
        TensorReport(
            name,
            dtype_label(tensor),
            tensor.shape,
            tensor.numel,
            tensor.nbytes,
            aliases.get(name),
            None if trainable is None else name in trainable,
            measured.get(tensor.identity) if stats and isinstance(tensor, Tensor) else None,
        )
        for name, tensor in checkpoint.weights.items()
    ]


def _measure(checkpoint: Checkpoint, progress: Progress | None) -> dict[Hashable, "Statistics"]:
    from ckpt_doctor.analyzer.statistics import statistics  # It brings numpy.

    dense = (tensor for tensor in checkpoint.weights.values() if isinstance(tensor, Tensor))
    distinct = {tensor.identity: tensor for tensor in dense if tensor.dtype.has_numbers and tensor.is_whole}
    measured, done, total = {}, 0, sum(tensor.nbytes for tensor in distinct.values())
    require_proportionate(total, size_of(checkpoint.files), checkpoint.path)
    for (identity, tensor), found in zip(distinct.items(), statistics(list(distinct.values())), strict=True):
        measured[identity] = found
        done += tensor.nbytes
        if progress:
            progress(done, total)
    return measured


def other_tensors(checkpoint: Checkpoint) -> Checkpoint | None:
    """For a file that holds no weights, such as an optimizer's: all of its tensors in their place."""
    if not checkpoint.lacks_weights(Reason.NONE):
        return None
    tensors = {name: value for name, value in walk(checkpoint.state) if isinstance(value, Tensor)}
    remarks = [*checkpoint.remarks, "it holds no weights, so its other tensors are taken"]
    return replace(checkpoint, weights=dict(tensors), no_weights=None, remarks=remarks) if tensors else None
