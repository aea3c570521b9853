"""torch's operations on shapes, done on recipes. No data is read, and lazy pieces stay unread.

A result is a plain tensor, without the attributes of its inputs. It is made of runs whenever each of its pieces is a
contiguous copy. Arguments that torch would reject raise `ValueError`, so check shapes from a file first.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import prod
from operator import attrgetter, mul, sub
from typing import Any, NamedTuple

from ckpt_doctor.core.io.sources import Zeros
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.geometry import as_boxes, boxes_of, reshaped
from ckpt_doctor.core.tensors.recipes import (
    Box,
    LazyPieces,
    Piece,
    Region,
    Run,
    Shape,
    Tensor,
    clip,
    cut_runs,
    row_major,
    runs_of,
)

_START = attrgetter("start")


def zeros(dtype: DType, shape: Shape) -> Tensor:
    """Make a tensor of zeros, such as padding, which lies in no file."""
    size = prod(shape) * dtype.size
    return Tensor(dtype, shape, [Run(Storage(Zeros(size), 0, size, "zeros"), 0, prod(shape), 0)], dtype)


def narrow(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    """Keep `length` indices of one axis, from `start` on."""
    axis = _checked_axis(axis, len(tensor.shape))
    if not 0 <= start <= start + length <= tensor.shape[axis]:
        raise ValueError(f"{length} indices from {start} on do not fit axis {axis} of {list(tensor.shape)}")
    region = [range(size) for size in tensor.shape]
    region[axis] = range(start, start + length)
    return crop(tensor, tuple(region))


def crop(tensor: Tensor, region: Region) -> Tensor:
    """Keep a region, which is to narrow every axis at once."""
    shape = tuple(map(len, region))
    if shape == tensor.shape:
        return _unchanged(tensor)
    return _derived([tensor], shape, lambda: _cropped(tensor, region))


def _cropped(tensor: Tensor, region: Region) -> Sequence[Piece]:
    corner = tuple(axis.start for axis in region)
    if tensor.is_made_of_runs:
        pitches = row_major(tensor.shape)
        start = sum(map(mul, corner, pitches))
        stop = 1 + sum(axis[-1] * pitch for axis, pitch in zip(region, pitches, strict=True))
        runs = _runs_between(tensor, start, stop)
        if stop - start == prod(map(len, region)):
            return cut_runs(runs, start, stop)
        boxes = [box for run in runs for box in as_boxes(run, tensor.shape)]
    else:
        boxes = boxes_of(tensor)
    parts = (clip(box, region) for box in boxes)
    return [part._replace(origin=tuple(map(sub, part.origin, corner))) for part in parts if part is not None]


def _runs_between(tensor: Tensor, start: int, stop: int) -> list[Run]:
    """Find the runs that hold items `start` to `stop`. It bisects, since each of many ranks cuts one long buffer."""
    first = bisect_right(tensor.pieces, start, key=_START) - 1
    last = bisect_left(tensor.pieces, stop, key=_START)
    return [piece for piece in tensor.pieces[first:last] if isinstance(piece, Run)]


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """Give the same items, in row-major order, another shape. One size may be -1.

    Merging axes that are not adjacent in the storage takes a piece for each row, as after `permute`, or after
    `concatenate` along an inner axis.
    """
    known = prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and known > 0:
        shape = tuple(tensor.numel // known if size == -1 else size for size in shape)
    if prod(shape) != tensor.numel or any(size < 0 for size in shape):
        raise ValueError(f"{list(tensor.shape)} cannot be reshaped to {list(shape)}")
    if shape == tensor.shape:
        return _unchanged(tensor)
    return _derived([tensor], shape, lambda: _reshaped(tensor, shape))


def _reshaped(tensor: Tensor, shape: Shape) -> Sequence[Piece]:
    runs = tensor.runs()
    if runs is not None:
        return runs
    return [part for box in boxes_of(tensor) for part in reshaped(box, tensor.shape, shape)]


def permute(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Reorder the axes: axis `i` of the result is axis `axes[i]` of the tensor."""
    order = [_checked_axis(axis, len(tensor.shape)) for axis in axes]
    unpermuted = list(range(len(tensor.shape)))
    if sorted(order) != unpermuted:
        raise ValueError(f"{list(axes)} is no order of the axes of {list(tensor.shape)}")
    if order == unpermuted:
        return _unchanged(tensor)

    def reordered(numbers: Shape) -> Shape:
        return tuple(numbers[axis] for axis in order)

    def pieces() -> list[Box]:
        return [
            box._replace(shape=reordered(box.shape), strides=reordered(box.strides), origin=reordered(box.origin))
            for box in boxes_of(tensor)
        ]

    return _derived([tensor], reordered(tensor.shape), pieces)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have. All but zeros must have one dtype, and be stored in one."""
    if not tensors:
        raise ValueError("there are no tensors to join")
    first = tensors[0]
    axis = _checked_axis(axis, len(first.shape))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for tensor in tensors:
        if len(tensor.shape) != len(first.shape) or (tensor.shape[:axis], tensor.shape[axis + 1 :]) != (before, after):
            raise ValueError(f"{list(first.shape)} and {list(tensor.shape)} cannot be joined along axis {axis}")
    parts = _stored_alike(tensors)
    if len(parts) == 1:
        return _unchanged(parts[0])
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    return _derived(parts, shape, lambda: _concatenated(parts, axis))


def _stored_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring zeros to the dtype that the others are stored in, since all pieces of a tensor count in one."""
    dtypes = {tensor.dtype for tensor in tensors}
    stored = {tensor.stored for tensor in tensors if not _is_zeros(tensor)} or dtypes
    if len(dtypes) > 1 or len(stored) > 1:
        raise ValueError(f"tensors of {' and '.join(sorted(map(str, dtypes | stored)))} cannot be joined")
    [common] = stored
    return [each if each.stored == common else zeros(common, each.shape).cast(each.dtype) for each in tensors]


def _is_zeros(tensor: Tensor) -> bool:
    if isinstance(tensor.pieces, LazyPieces):
        return False
    return all(isinstance(piece.storage.source, Zeros) for piece in tensor.pieces)


def _concatenated(parts: list[Tensor], axis: int) -> Sequence[Piece]:
    if prod(parts[0].shape[:axis]) == 1 and (runs := _end_to_end(parts)) is not None:
        return runs
    boxes: list[Box] = []
    origin = [0] * len(parts[0].shape)
    for part in parts:
        boxes += placed(part, tuple(origin))
        origin[axis] += part.shape[axis]
    return boxes


def _end_to_end(parts: list[Tensor]) -> list[Run] | None:
    """Lay the parts' runs one after another. Gives None if a part is strided."""
    joined: list[Run] = []
    start = 0
    for part in parts:
        runs = part.runs()
        if runs is None:
            return None
        joined += [Run(run.storage, run.offset, run.length, start + run.start) for run in runs]
        start += part.numel
    return joined


class Span(NamedTuple):
    """Items `start` to `stop` of a flattened tensor that is made of runs."""

    tensor: Tensor
    start: int
    stop: int


class TransientRuns(LazyPieces):
    """Runs that are found anew at each use. The millions of a large reshard would double its memory if kept.

    Only `splice` makes them, which lays them end to end and checks their length itself.
    """

    @property
    def built(self) -> Sequence[Piece]:
        return self._build()


def splice(like: Tensor, shape: Shape, find_spans: Callable[[], Iterable[Span]]) -> Tensor:
    """Lay spans end to end, as `concatenate` of `narrow`s would, but without a tensor for each.

    The spans are stored as `like` is, and asked for only when the result is read. It is tied to no other tensor.
    """

    def runs() -> list[Run]:
        joined: list[Run] = []
        end = 0
        for tensor, start, stop in find_spans():
            pieces: Sequence[Any] = tensor.pieces
            index = bisect_right(pieces, start, key=_START) - 1
            while start < stop:
                storage, offset, length, first = pieces[index]
                count = min(first + length, stop) - start
                joined.append(Run(storage, offset + start - first, count, end))
                index, start, end = index + 1, start + count, end + count
        if end != prod(shape):
            raise ValueError(f"a tensor of shape {list(shape)} has spans of {end:,} items in all")
        return joined

    return Tensor(like.dtype, shape, TransientRuns(shape, runs), like.stored)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    if not tensors:
        raise ValueError("there are no tensors to stack")
    axis = _checked_axis(axis, len(tensors[0].shape) + 1)
    return concatenate([reshape(each, (*each.shape[:axis], 1, *each.shape[axis:])) for each in tensors], axis)


def unbind(tensor: Tensor, axis: int) -> list[Tensor]:
    """Give a tensor for each index of an axis, without that axis. Unlike `narrow` for each, it visits a piece once."""
    axis = _checked_axis(axis, len(tensor.shape))

    def without_axis(numbers: Shape) -> Shape:
        return numbers[:axis] + numbers[axis + 1 :]

    @cache
    def by_index() -> list[list[Box]]:
        parts: list[list[Box]] = [[] for _ in range(tensor.shape[axis])]
        for box in boxes_of(tensor):
            flat = box._replace(
                shape=without_axis(box.shape), strides=without_axis(box.strides), origin=without_axis(box.origin)
            )
            for step in range(box.shape[axis]):
                parts[box.origin[axis] + step].append(flat._replace(offset=box.offset + step * box.strides[axis]))
        return parts

    def part(index: int) -> Tensor:
        return _derived([tensor], without_axis(tensor.shape), lambda: by_index()[index])

    return [part(index) for index in range(tensor.shape[axis])]


def placed(part: Tensor, origin: Shape) -> list[Box]:
    """Give any tensor as pieces of a larger one, in which it starts at index `origin`."""
    return [
        box._replace(origin=tuple(outer + inner for outer, inner in zip(origin, box.origin, strict=True)))
        for box in boxes_of(part)
    ]


def _checked_axis(axis: int, dimensions: int) -> int:
    if not -dimensions <= axis < dimensions:
        raise ValueError(f"a tensor of {dimensions} dimensions has no axis {axis}")
    return axis % dimensions


def _unchanged(tensor: Tensor) -> Tensor:
    """Keep the very pieces, so that the result is still tied to what the tensor is tied to."""
    return Tensor(tensor.dtype, tensor.shape, tensor.pieces, tensor.stored)


def _derived(inputs: Sequence[Tensor], shape: Shape, build: Callable[[], Sequence[Piece]]) -> Tensor:
    """Make an operation's result from the pieces that `build` gives. It is called late if an input is lazy."""

    def simplest_pieces() -> Sequence[Piece]:
        pieces = build()
        runs = runs_of(pieces, shape)
        return pieces if runs is None else _merged(runs)

    dtype, stored = inputs[0].dtype, inputs[0].stored
    if 0 in shape:
        return Tensor(dtype, shape, [], stored)
    if any(isinstance(tensor.pieces, LazyPieces) for tensor in inputs):
        return Tensor(dtype, shape, LazyPieces(shape, simplest_pieces), stored)
    return Tensor(dtype, shape, simplest_pieces(), stored)


def _merged(runs: Iterable[Run]) -> list[Run]:
    """Join each run with the next where that follows it in the storage too."""
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].storage is run.storage and merged[-1].offset + merged[-1].length == run.offset:
            merged[-1] = merged[-1]._replace(length=merged[-1].length + run.length)
        elif run.length:
            merged.append(run)
    return merged
