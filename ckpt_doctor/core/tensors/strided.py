"""Reads a strided box into an array, in few requests and with little memory beside that array."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.fetching import Fetched
from ckpt_doctor.core.io.sources import Reader
from ckpt_doctor.core.io.spool import random_access
from ckpt_doctor.core.io.storages import BLOCK, Storage
from ckpt_doctor.core.tensors.casting import swap_bytes
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import Box, row_major

Watch = Callable[[Storage, int, memoryview], None]
"""Is shown bytes of a storage as they are stored, and where in it they start."""

_GAP_WORTH_READING = 256
"""A wider gap is likely to hold another tile's items, which would then be read twice."""
_CACHE_LINE = 64


def gather(box: Box, dtype: DType, into: NDArray[Any], fetched: Fetched, watch: Watch | None = None) -> None:
    """Read a box into an array that has its shape, and items of the dtype's size.

    Of a dense box, `watch` is shown all the bytes in ascending order.
    """
    size, stop = dtype.size, (box.offset + box.span) * dtype.size
    box.storage.require(stop)
    is_scattered = box.is_scattered(size)
    with random_access(box.storage, fetched, scattered=is_scattered, stop=stop) as (reader, begin):
        if into.flags.c_contiguous and box.strides == row_major(box.shape) and not box.storage.big_endian:
            data = memoryview(into.reshape(-1).view(np.uint8).data)
            reader.fill(data, begin + box.offset * size)
            if watch:
                watch(box.storage, box.offset * size, data)
        else:
            if not is_scattered:
                reader.expect(begin + box.offset * size, box.span * size)
            for slab, place in _slabs(box, into):
                place[...] = _read(slab, dtype, reader, begin, into.dtype, watch)
    if box.conj or box.neg:
        _apply_signs(box, dtype, into)


def _slabs(box: Box, into: NDArray[Any]) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Cut a box into parts that fit the processor's cache, in the order of the storage."""
    row_items, outer = _rows(box, into.itemsize)
    held = row_items * prod(box.shape[axis] for axis in outer) * into.itemsize
    if held <= BLOCK:
        yield box, into
        return
    axis = box.moving_axes[-1]
    step = max(1, box.shape[axis] // -(-held // BLOCK))
    for first in range(0, box.shape[axis], step):
        place = into[(slice(None),) * axis + (slice(first, first + step),)]
        yield from _slabs(box._replace(offset=box.offset + first * box.strides[axis], shape=place.shape), place)


def _rows(box: Box, size: int) -> tuple[int, list[int]]:
    """Choose the axes with small strides to be read as one row, gaps included. Gives its items, and the other axes."""
    row_items = 1
    outer: list[int] = []
    for axis in box.moving_axes:
        if outer or (box.strides[axis] - row_items) * size > _GAP_WORTH_READING:
            outer.insert(0, axis)
        else:
            row_items += (box.shape[axis] - 1) * box.strides[axis]
    return row_items, outer


def _read(box: Box, dtype: DType, reader: Reader, begin: int, item: Any, watch: Watch | None) -> NDArray[Any]:
    """Read the rows that a box touches, and give a view on them in the box's shape."""
    size = dtype.size
    row_items, outer = _rows(box, size)
    starts = [begin + box.offset * size]
    for axis in outer:
        starts = [start + i * box.strides[axis] * size for start in starts for i in range(box.shape[axis])]
    row_bytes = row_items * size
    rows = np.empty(len(starts) * row_bytes, np.uint8)
    view = memoryview(rows.data)
    for row, start in enumerate(starts):
        reader.fill(view[row * row_bytes : (row + 1) * row_bytes], start)
    if watch and not outer:
        watch(box.storage, box.offset * size, view)
    if box.storage.big_endian:
        rows = swap_bytes(rows, dtype)
    strides = [stride * size for stride in box.strides]
    for axis, stride in zip(outer, row_major(tuple(box.shape[axis] for axis in outer)), strict=True):
        strides[axis] = stride * row_bytes
    values = as_strided(rows.view(item), box.shape, strides, writeable=False)
    axes = box.moving_axes
    if len(axes) > 1 and strides[-1] > 0 and strides[-1] % (4 * _CACHE_LINE) == 0:
        return _padded(values, axes[0])
    return values


def _padded(values: NDArray[Any], axis: int) -> NDArray[Any]:
    """A copy with an odd number of cache lines between the rows along `axis`.

    Rows that lie a power of two apart evict each other, which makes a transposing copy seven times slower.
    """
    rows = np.moveaxis(values, axis, -1)
    row_bytes = rows.shape[-1] * rows.itemsize
    if row_bytes < _CACHE_LINE:
        return values
    pitch = row_bytes + (_CACHE_LINE - row_bytes) % (2 * _CACHE_LINE)
    copy = np.empty((*rows.shape[:-1], pitch // rows.itemsize), rows.dtype)[..., : rows.shape[-1]]
    copy[...] = rows
    return np.moveaxis(copy, -1, axis)


def _apply_signs(box: Box, dtype: DType, values: NDArray[Any]) -> None:
    if not dtype.has_numbers or dtype.name == "bool":
        message = f"a {dtype} tensor is marked as negated or conjugated"
        raise refusal(Code.UNSUPPORTED_TENSOR, box.storage.source.path, message, "save it again after resolve_neg()")
    # numpy 2.4 negates the wrong items of some strided arrays, so work on contiguous ones.
    items = np.ascontiguousarray(values)
    numbers = items.view(dtype.numpy)
    if box.conj and dtype.is_complex:
        np.conjugate(numbers, out=numbers)
    if box.neg:
        np.negative(numbers, out=numbers)
    values[...] = items.reshape(values.shape)
