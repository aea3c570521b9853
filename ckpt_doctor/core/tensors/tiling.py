"""Cuts tensors into tiles: regions of bounded size that can be read without reading their neighbours' bytes."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from ckpt_doctor.core.io.sources import Extent
from ckpt_doctor.core.tensors.geometry import boxes_of
from ckpt_doctor.core.tensors.recipes import Region, Shape, Tensor

_PLAIN_BYTES, _JOINED_BYTES, _TRANSPOSED_BYTES = 2 << 20, 6 << 20, 12 << 20
"""The most in a tile. The more reads it takes, the larger it is, so that each read is longer."""
_REMOTE_WEIGHT = 16
"""Scattered remote bytes pass through a temporary file, which is worth many more local calls."""


def regions(shape: Shape, extents: Shape) -> Iterator[Region]:
    """Cover the shape with regions of at most `extents`, in row-major order."""
    if 0 in shape:
        return
    for corner in product(*(range(0, size, extent) for size, extent in zip(shape, extents, strict=True))):
        yield tuple(range(a, min(a + extent, size)) for a, extent, size in zip(corner, extents, shape, strict=True))


def tile_shape(tensors: Sequence[Tensor], *, is_written: bool = False) -> Shape:
    """Choose the extents of a tile for tensors of one shape, so that it takes few reads, and few writes if written."""
    shape = tensors[0].shape
    item_size = max(max(tensor.stored.size, tensor.dtype.size) for tensor in tensors)
    if prod(shape) * item_size <= _PLAIN_BYTES:
        return shape
    row_major_order = list(range(len(shape) - 1, -1, -1))
    boxes = [boxes_of(tensor)[0] for tensor in tensors]
    orders = [box.moving_axes or row_major_order for box in boxes]
    weights = [_REMOTE_WEIGHT if box.storage.source.is_remote else 1 for box in boxes]
    if any(order != sorted(order, reverse=True) for order in orders):
        most_items = _TRANSPOSED_BYTES // item_size
    elif any(tensor.runs() is None for tensor in tensors):
        most_items = _JOINED_BYTES // item_size
    else:
        most_items = _PLAIN_BYTES // item_size
    if is_written:
        orders.append(row_major_order)
        weights.append(1)

    def cost_of_an_item(extents: Shape) -> float:
        return sum(
            weight / _contiguous_items(extents, shape, order) for order, weight in zip(orders, weights, strict=True)
        )

    extents = shape
    while prod(extents) > most_items:
        axes = [axis for axis, size in enumerate(extents) if size > 1]
        extents = min((_halved(extents, axis) for axis in axes), key=cost_of_an_item)
    return extents


def _halved(extents: Shape, axis: int) -> Shape:
    return (*extents[:axis], -(-extents[axis] // 2), *extents[axis + 1 :])


def _contiguous_items(extents: Shape, shape: Shape, order: list[int]) -> int:
    """How many of a tile's items lie side by side, if the axes are laid out in this order, the fastest first."""
    items = 1
    for axis in order:
        items *= extents[axis]
        if extents[axis] < shape[axis]:
            break
    return items


def remote_extents(tile: Tensor) -> Iterator[Extent]:
    """Where the remote bytes of a tile lie, apart from those that are scattered among other bytes."""
    size = tile.stored.size
    for piece in tile.pieces:
        if piece.storage.source.is_remote and not piece.is_scattered(size):
            yield from piece.storage.extents(piece.offset * size, (piece.offset + piece.span) * size)
