"""Cuts tensors into tiles: regions of bounded size that can be read without reading their neighbours' bytes."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from ckpt_doctor.core.io.sources import Extent
from ckpt_doctor.core.tensors.geometry import boxes_of
from ckpt_doctor.core.tensors.recipes import Region, Shape, Tensor

TILE_BYTES = 8 << 20
_WRITE_COST = 4
"""How many small reads take as long as one small write."""


def regions(shape: Shape, extents: Shape) -> Iterator[Region]:
    """Cover the shape with regions of at most `extents`, in row-major order."""
    if 0 in shape:
        return
    for corner in product(*(range(0, size, extent) for size, extent in zip(shape, extents, strict=True))):
        yield tuple(range(a, min(a + extent, size)) for a, extent, size in zip(corner, extents, shape, strict=True))


def tile_shape(tensors: Sequence[Tensor], most_bytes: int, *, is_written: bool = False) -> Shape:
    """Choose the extents of a tile for tensors of one shape, so that it takes few reads, and few writes if written."""
    shape = tensors[0].shape
    most_items = most_bytes // max(max(tensor.stored.size, tensor.dtype.size) for tensor in tensors)
    if prod(shape) <= most_items:
        return shape
    row_major_order = list(range(len(shape) - 1, -1, -1))
    orders = [boxes_of(tensor)[0].moving_axes or row_major_order for tensor in tensors]
    if is_written:
        orders += [row_major_order] * _WRITE_COST

    def calls_an_item(extents: Shape) -> float:
        return sum(1 / _contiguous_items(extents, shape, order) for order in orders)

    extents = shape
    while prod(extents) > most_items:
        axes = [axis for axis, size in enumerate(extents) if size > 1]
        extents = min((_halved(extents, axis) for axis in axes), key=calls_an_item)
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
