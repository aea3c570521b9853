"""A tensor's values as numpy arrays, a bounded region at a time."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.casting import cast
from ckpt_doctor.core.tensors.operations import crop
from ckpt_doctor.core.tensors.recipes import Box, Region, Run, Shape, Tensor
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
    """Cover the shape with regions of at most `extents`, in row-major order."""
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
    """Read a region as opaque items, not cast."""
    part = crop(tensor, region)
    values = np.empty(part.shape, tensor.stored.opaque)
    if not values.size:
        return values
    for piece in part.pieces:
        if isinstance(piece, Run):
            if piece.length:
                flat = Box(piece.storage, piece.offset, (piece.length,), (1,), (0,))
                gather(flat, tensor.stored, values.reshape(-1)[piece.start : piece.start + piece.length])
        elif 0 not in piece.shape:
            place = tuple(slice(start, start + size) for start, size in zip(piece.origin, piece.shape, strict=True))
            gather(piece, tensor.stored, values[(*place, ...)])  # type: ignore[arg-type]
    return values


class CheckedReader:
    """Reads tensors and checks their CRCs.

    A CRC covers a whole storage, so the first tensor read from one pays for reading all of it.
    """

    def __init__(self) -> None:
        self._checked: set[Storage] = set()

    def array(self, tensor: Tensor) -> NDArray[Any]:
        """The values, in new memory."""
        _require_proportionate(tensor)
        if (storage := verbatim(tensor)) is not None:
            return np.ndarray(tensor.shape, tensor.dtype.numpy, _verified_bytes(storage))
        for piece in tensor.pieces:
            storage = piece.storage
            # Downloading a rank's whole partition for one bias would defeat reading by ranges.
            is_cheap = not storage.source.is_remote or 2 * piece.span * tensor.stored.size >= storage.size
            if storage.crc and is_cheap and storage not in self._checked:
                storage.verify()
                self._checked.add(storage)
        return read_array(tensor)


def _verified_bytes(storage: Storage) -> NDArray[np.uint8]:
    data = np.empty(storage.size, np.uint8)
    done = 0

    def keep(block: memoryview) -> None:
        nonlocal done
        data[done : done + len(block)] = block
        done += len(block)

    storage.verify(keep)
    return data


def _require_proportionate(tensor: Tensor) -> None:
    sizes = {piece.storage.source.path: piece.storage.source.size for piece in tensor.pieces}
    require_proportionate(tensor.nbytes, sum(sizes.values()), next(iter(sizes), ""))
