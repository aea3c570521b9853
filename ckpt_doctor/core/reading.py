"""A tensor's values as numpy arrays, a bounded region at a time."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ckpt_doctor.core.casting import cast, swap_bytes
from ckpt_doctor.core.dtypes import DType
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.spool import random_access
from ckpt_doctor.core.tensors import Box, Run, Shape, Tensor, cut_runs, row_major

Region = tuple[range, ...]
BAND_ITEMS = 1 << 19
_GAP_WORTH_READING = 4096
_MOST_READ_AT_ONCE = 16 << 20


def bands(shape: Shape, items: int = BAND_ITEMS) -> Iterator[Region]:
    """Regions of at most `items` that cover the shape in row-major order, each contiguous in that order."""
    extents, room = [], items
    for size in reversed(shape):
        extents.append(max(1, min(size, room)))
        room = room // size if 0 < size <= room else 1
    return regions(shape, tuple(reversed(extents)))


def regions(shape: Shape, extents: Shape) -> Iterator[Region]:
    if 0 in shape:
        return
    for corner in product(*(range(0, size, extent) for size, extent in zip(shape, extents, strict=True))):
        yield tuple(range(a, min(a + extent, size)) for a, extent, size in zip(corner, extents, shape, strict=True))


def read_bands(tensor: Tensor, items: int = BAND_ITEMS) -> Iterator[NDArray[Any]]:
    """The flattened values, in order. Tensors of one shape are cut alike. CRCs are not checked."""
    for region in bands(tensor.shape, items):
        yield read_region(tensor, region).reshape(-1)


def read_array(tensor: Tensor) -> NDArray[Any]:
    """The whole tensor, in new memory. CRCs are not checked."""
    return read_region(tensor, tuple(map(range, tensor.shape)))


def read_region(tensor: Tensor, region: Region) -> NDArray[Any]:
    """A tensor made of runs can only be read by regions that `bands` gives."""
    values = np.empty(tuple(map(len, region)), _opaque(tensor.stored))
    if values.size:
        start = sum(axis.start * stride for axis, stride in zip(region, row_major(tensor.shape), strict=True))
        for run in cut_runs((p for p in tensor.pieces if isinstance(p, Run)), start, start + values.size):
            whole = Box(run.storage, run.offset, (run.length,), (1,), (0,))
            _gather(whole, tensor.stored, values.reshape(-1)[run.start : run.start + run.length])
        for piece in tensor.pieces:
            if isinstance(piece, Box) and (part := clip(piece, region)):
                corner = (origin - axis.start for origin, axis in zip(part.origin, region, strict=True))
                place = tuple(slice(a, a + size) for a, size in zip(corner, part.shape, strict=True))
                _gather(part, tensor.stored, values[(*place, ...)])  # type: ignore[arg-type]
    return cast(values.view(tensor.stored.numpy), tensor.dtype)


def clip(box: Box, region: Region) -> Box | None:
    """The part of a box that lies in a region."""
    starts = tuple(max(origin, axis.start) for origin, axis in zip(box.origin, region, strict=True))
    stops = (min(origin + size, axis.stop) for origin, size, axis in zip(box.origin, box.shape, region, strict=True))
    shape = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    if any(size <= 0 for size in shape):
        return None
    skipped = sum((a - origin) * stride for a, origin, stride in zip(starts, box.origin, box.strides, strict=True))
    return box._replace(offset=box.offset + skipped, shape=shape, origin=starts)


def _opaque(dtype: DType) -> Any:
    # Items are moved as integers: numpy copies those fastest, and no NaN is touched.
    return np.dtype(f"u{dtype.size}" if dtype.size <= 8 else f"V{dtype.size}")


def _gather(box: Box, dtype: DType, into: NDArray[Any]) -> None:
    """Read the axes with small strides as one row, gaps included, and make a request for each row."""
    size = dtype.size
    row_items = 1
    outer: list[int] = []
    for axis in sorted(range(len(box.shape)), key=box.strides.__getitem__):
        stride, count = box.strides[axis], box.shape[axis]
        grown = row_items + (count - 1) * stride
        too_sparse = (stride - row_items) * size > _GAP_WORTH_READING
        too_large = grown * size > _MOST_READ_AT_ONCE and stride > row_items
        if count > 1 and (outer or too_sparse or too_large):
            outer.insert(0, axis)
        else:
            row_items = grown
    row_bytes = row_items * size
    # An odd number of cache lines between rows keeps a transposing copy from thrashing the cache.
    pitch = row_bytes + (64 - row_bytes) % 128 if outer and row_bytes > 256 else row_bytes
    outer_shape = tuple(box.shape[axis] for axis in outer)
    rows = np.empty(prod(outer_shape) * pitch, np.uint8)
    starts = [box.offset * size]
    for axis in outer:
        starts = [start + i * box.strides[axis] * size for start in starts for i in range(box.shape[axis])]
    box.storage.require((box.offset + box.span) * size)
    with random_access(box.storage, scattered=bool(outer), stop=(box.offset + box.span) * size) as (reader, begin):
        view = memoryview(rows.data)
        for row, start in enumerate(starts):
            reader.fill(view[row * pitch : row * pitch + row_bytes], begin + start)
    if box.storage.big_endian:
        rows = swap_bytes(rows, dtype)
    strides = [stride * size for stride in box.strides]
    for axis, stride in zip(outer, row_major(outer_shape), strict=True):
        strides[axis] = stride * pitch
    into[...] = as_strided(rows.view(into.dtype), box.shape, strides, writeable=False)
    if box.conj or box.neg:
        _apply_signs(box, dtype, into)


def _apply_signs(box: Box, dtype: DType, values: NDArray[Any]) -> None:
    if not dtype.has_numbers or dtype.name == "bool":
        message = f"a {dtype} tensor is marked as negated or conjugated"
        raise refusal("unsupported-tensor", box.storage.source.path, message, "save it again after resolve_neg()")
    numbers = values.view(dtype.numpy)
    if box.conj and dtype.is_complex:
        np.conjugate(numbers, out=numbers)
    if box.neg:
        np.negative(numbers, out=numbers)
