"""A tensor's values as numpy arrays, a bounded region at a time."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_doctor.core.casting import cast
from ckpt_doctor.core.gathering import gather
from ckpt_doctor.core.tensors import Box, Run, Shape, Tensor, cut_runs, row_major

Region = tuple[range, ...]
_BAND_ITEMS = 1 << 19


def bands(shape: Shape) -> Iterator[Region]:
    """Regions of bounded size that cover the shape in row-major order, each contiguous in that order."""
    extents, room = [], _BAND_ITEMS
    for size in reversed(shape):
        extents.append(max(1, min(size, room)))
        room = room // size if 0 < size <= room else 1
    return regions(shape, tuple(reversed(extents)))


def regions(shape: Shape, extents: Shape) -> Iterator[Region]:
    if 0 in shape:
        return
    for corner in product(*(range(0, size, extent) for size, extent in zip(shape, extents, strict=True))):
        yield tuple(range(a, min(a + extent, size)) for a, extent, size in zip(corner, extents, shape, strict=True))


def read_bands(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """The flattened values as opaque items, in order. Tensors of one shape are cut alike. CRCs are not checked."""
    for region in bands(tensor.shape):
        yield cast(read_stored(tensor, region), tensor.stored, tensor.dtype).reshape(-1)


def read_array(tensor: Tensor) -> NDArray[Any]:
    """The whole tensor, in new memory. CRCs are not checked."""
    return read_region(tensor, tuple(map(range, tensor.shape)))


def read_region(tensor: Tensor, region: Region) -> NDArray[Any]:
    return cast(read_stored(tensor, region), tensor.stored, tensor.dtype).view(tensor.dtype.numpy)


def read_stored(tensor: Tensor, region: Region) -> NDArray[Any]:
    """Opaque items, not cast. A tensor made of runs can only be read by regions that `bands` gives."""
    values = np.empty(tuple(map(len, region)), tensor.stored.opaque)
    if values.size:
        start = sum(axis.start * stride for axis, stride in zip(region, row_major(tensor.shape), strict=True))
        for run in cut_runs((p for p in tensor.pieces if isinstance(p, Run)), start, start + values.size):
            whole = Box(run.storage, run.offset, (run.length,), (1,), (0,))
            gather(whole, tensor.stored, values.reshape(-1)[run.start : run.start + run.length])
        for piece in tensor.pieces:
            if isinstance(piece, Box) and (part := clip(piece, region)):
                corner = (origin - axis.start for origin, axis in zip(part.origin, region, strict=True))
                place = tuple(slice(a, a + size) for a, size in zip(corner, part.shape, strict=True))
                gather(part, tensor.stored, values[(*place, ...)])  # type: ignore[arg-type]
    return values


def clip(box: Box, region: Region) -> Box | None:
    """The part of a box that lies in a region."""
    starts = tuple(max(origin, axis.start) for origin, axis in zip(box.origin, region, strict=True))
    stops = (min(origin + size, axis.stop) for origin, size, axis in zip(box.origin, box.shape, region, strict=True))
    shape = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    if any(size <= 0 for size in shape):
        return None
    skipped = sum((a - origin) * stride for a, origin, stride in zip(starts, box.origin, box.strides, strict=True))
    return box._replace(offset=box.offset + skipped, shape=shape, origin=starts)
