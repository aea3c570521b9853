"""The same items as other pieces: runs as boxes, boxes as runs, and boxes of one shape as boxes of another."""

from collections.abc import Iterator
from itertools import accumulate, product
from math import prod
from operator import mul

from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.core.tensors.recipes import Box, Run, Shape, Tensor, row_major


def boxes_of(tensor: Tensor) -> list[Box]:
    """Give any tensor's pieces as boxes, none of them empty."""
    boxes: list[Box] = []
    for piece in tensor.pieces:
        if isinstance(piece, Run):
            boxes += as_boxes(piece, tensor.shape)
        elif 0 not in piece.shape:
            boxes.append(piece)
    return boxes


def as_boxes(run: Run, shape: Shape, step: int = 1) -> Iterator[Box]:
    """Cut a run of a tensor of `shape` into at most two boxes an axis. Its items lie `step` apart in the storage."""
    if not shape:
        if run.length:
            yield Box(run.storage, run.offset, (), (), ())
        return
    pitches = row_major(shape)
    strides = tuple(pitch * step for pitch in pitches)
    position, stop = run.start, run.start + run.length
    while position < stop:
        # The outermost axis of which a whole slice starts here, and fits.
        axis = next(axis for axis, pitch in enumerate(pitches) if position % pitch == 0 and position + pitch <= stop)
        origin = tuple(position // pitch % size for pitch, size in zip(pitches, shape, strict=True))
        count = min((stop - position) // pitches[axis], shape[axis] - origin[axis])
        sizes = (1,) * axis + (count, *shape[axis + 1 :])
        yield Box(run.storage, run.offset + (position - run.start) * step, sizes, strides, origin)
        position += count * pitches[axis]


def as_runs(box: Box, shape: Shape, step: int = 1) -> Iterator[Run]:
    """Cut a box of a tensor of `shape` into its longest runs, in order. Signs are left to the caller."""
    outer, length = box.row(shape, step)
    pitches = row_major(shape)
    first = sum(map(mul, box.origin, pitches))
    for index in product(*map(range, box.shape[:outer])):
        offset = box.offset + sum(map(mul, index, box.strides))
        yield Run(box.storage, offset, length, first + sum(map(mul, index, pitches)))


def count_runs(box: Box, shape: Shape, step: int = 1) -> int:
    """How many runs `as_runs` would give."""
    outer, _ = box.row(shape, step)
    return prod(box.shape[:outer])


def reshaped(box: Box, old: Shape, new: Shape) -> Iterator[Box]:
    """Give a box of a tensor of shape `old` as boxes of the same tensor in shape `new`.

    Each group of axes that the reshape mixes is flattened and cut again by itself, so the other axes add no pieces.
    """
    groups = []
    count = 1
    for old_axes, new_axes in _axis_groups(old, new):
        part = Box(box.storage, 0, box.shape[old_axes], box.strides[old_axes], box.origin[old_axes])
        steps = [stride for size, stride in zip(part.shape, part.strides, strict=True) if size > 1]
        step = steps[-1] if steps else 1
        count *= count_runs(part, old[old_axes], step)
        if count > limit("values"):
            raise over_limit("values", box.storage.source.path, f"a tensor of shape {list(new)} has too many pieces")
        runs = as_runs(part, old[old_axes], step)
        groups.append([each for run in runs for each in as_boxes(run, new[new_axes], step)])
    for parts in product(*groups):
        yield box._replace(
            offset=box.offset + sum(part.offset for part in parts),
            shape=tuple(size for part in parts for size in part.shape),
            strides=tuple(stride for part in parts for stride in part.strides),
            origin=tuple(start for part in parts for start in part.origin),
        )


def _axis_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Pair the shortest stretches of axes that hold equally many items in both shapes."""
    old_ends = {items: end for end, items in enumerate(accumulate(old, mul, initial=1))}
    new_ends = {items: end for end, items in enumerate(accumulate(new, mul, initial=1))}
    old_start = new_start = 0
    for items in sorted(old_ends.keys() & new_ends.keys()):
        yield slice(old_start, old_ends[items]), slice(new_start, new_ends[items])
        old_start, new_start = old_ends[items], new_ends[items]
