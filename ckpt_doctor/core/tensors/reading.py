"""A tensor's values as numpy arrays, a bounded region at a time."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.casting import cast
from ckpt_doctor.core.tensors.recipes import Box, Region, Run, Shape, Tensor, clip, cut_runs, row_major
from ckpt_doctor.core.tensors.strided import gather
from ckpt_doctor.core.tensors.views import verbatim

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


def checked_blocks(storage: Storage) -> Iterator[memoryview]:
    """All of a storage, as `Storage.blocks` gives it. A wrong CRC raises after the last block."""
    crc = 0
    with storage.source.open() as reader:
        for block in storage.blocks(reader):
            crc = crc32(block, crc)
            yield block
    if storage.crc and storage.crc != crc:
        raise storage.mismatch(crc)


class CheckedReader:
    """A CRC covers a whole storage, so the first tensor read from one pays for reading all of it."""

    def __init__(self) -> None:
        self._checked: set[Storage] = set()

    def array(self, tensor: Tensor) -> NDArray[Any]:
        """The values, in new memory."""
        _require_proportionate(tensor)
        if (storage := verbatim(tensor)) is not None:
            data, done = np.empty(storage.size, np.uint8), 0
            for block in checked_blocks(storage):
                data[done : done + len(block)] = block
                done += len(block)
            return np.ndarray(tensor.shape, tensor.dtype.numpy, data)
        for piece in tensor.pieces:
            storage = piece.storage
            # Downloading a rank's whole partition for one bias would defeat reading by ranges.
            is_cheap = not storage.source.is_remote or 2 * piece.span * tensor.stored.size >= storage.size
            if storage.crc and is_cheap and storage not in self._checked:
                for _ in checked_blocks(storage):
                    pass
                self._checked.add(storage)
        return read_array(tensor)


def _require_proportionate(tensor: Tensor) -> None:
    sizes = {piece.storage.source.path: piece.storage.source.size for piece in tensor.pieces}
    require_proportionate(tensor.nbytes, sum(sizes.values()), next(iter(sizes), ""))
