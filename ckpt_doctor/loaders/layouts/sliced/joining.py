"""Places slices in a whole tensor, and holds the copies of a tensor that several ranks have against each other."""

from collections import Counter
from collections.abc import Hashable, Sequence

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.operations import placed
from ckpt_doctor.core.tensors.recipes import Piece, Shape, Tensor, cut_runs, runs_of
from ckpt_doctor.core.tensors.sampling import sample_places
from ckpt_doctor.core.tensors.views import verbatim
from ckpt_doctor.core.text import common_folder

_READ_WHOLE = 1 << 16
"""Copies of up to this many bytes, such as norms, are compared whole. Of larger ones only samples are read."""


def pieces_of(shape: Shape, parts: Sequence[tuple[Shape, Tensor]]) -> Sequence[Piece]:
    """The pieces of a tensor of `shape`, from parts with the index at which each starts. Whole rows become runs."""
    boxes = [box for origin, part in parts for box in placed(part, origin)]
    runs = runs_of(boxes, shape)
    return boxes if runs is None else runs


def require_alike(name: str, slices: Sequence[tuple[str, Tensor]], *, in_shape: bool = False) -> None:
    """Raise unless a tensor's slices, each with its file's path, have one dtype and one number of axes or one shape."""

    def described(tensor: Tensor) -> str:
        form = f"of shape {list(tensor.shape)}" if in_shape else f"with {len(tensor.shape)} axes"
        return f"{tensor.stored} {form}"

    descriptions = [described(tensor) for _, tensor in slices]
    if odd_one := _odd_one_out(descriptions):
        odd, usual = odd_one
        message = f"its {name} is {descriptions[odd]}, but {descriptions[usual]} in {_short_path(slices, usual)}"
        raise refusal(Code.MIXED_SHARDS, slices[odd][0], message, SAME_SAVE)


def require_equal(name: str, copies: Sequence[tuple[str, Tensor]]) -> None:
    """Raise if the copies of a replicated tensor, each with its file's path, differ."""
    if len(copies) < 2:
        return
    require_alike(name, copies, in_shape=True)
    if odd_one := _odd_one_out(_fingerprints([tensor for _, tensor in copies])):
        odd, usual = odd_one
        message = f"its {name} differs from that in {_short_path(copies, usual)}, though all ranks hold it alike"
        raise refusal(Code.MIXED_SHARDS, copies[odd][0], f"{message}, so one is from another save", SAME_SAVE)


def _odd_one_out(values: Sequence[Hashable]) -> tuple[int, int] | None:
    """The index of a value that is not the most common one, and of one that is. None if all are equal."""
    [(usual, _), *others] = Counter(values).most_common()
    return (values.index(others[0][0]), values.index(usual)) if others else None


def _fingerprints(tensors: list[Tensor]) -> Sequence[Hashable]:
    """A value for each tensor, which is equal for equal ones. A CRC is the best, and costs no read."""
    crcs = [storage.crc if (storage := verbatim(tensor)) else None for tensor in tensors]
    if all(crcs):
        return crcs
    if all(tensor.runs() is not None for tensor in tensors):
        return [_sampled_bytes(tensor) for tensor in tensors]
    from ckpt_doctor.core.tensors.reading import read_bands  # It brings numpy.

    return [next(read_bands(tensor)).tobytes() for tensor in tensors]


def _sampled_bytes(tensor: Tensor) -> bytes:
    places = [(0, tensor.numel)] if tensor.nbytes <= _READ_WHOLE else sample_places(0, tensor.numel)
    size, sample = tensor.stored.size, b""
    for start, count in places:
        for run in cut_runs(tensor.runs() or (), start, start + count):
            with run.storage.source.open() as reader:
                sample += run.storage.read(reader, run.offset * size, (run.offset + run.length) * size)
    return sample


def _short_path(slices: Sequence[tuple[str, Tensor]], index: int) -> str:
    paths = [path for path, _ in slices]
    return paths[index].removeprefix(common_folder(paths))
