"""Reading into memory, with the CRCs checked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from ckpt_doctor.core.backing import verbatim
from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.core.reading import read_array
from ckpt_doctor.core.storages import BLOCK, Storage
from ckpt_doctor.core.tensors import Tensor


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
        _require_modest(tensor)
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


def _require_modest(tensor: Tensor) -> None:
    """Zero strides and zip bombs can describe far more than a file holds."""
    if tensor.nbytes > 64 * BLOCK:
        sizes = {piece.storage.source.path: piece.storage.source.size for piece in tensor.pieces}
        if tensor.nbytes > limit("expansion") * sum(sizes.values()):
            raise over_limit("expansion", next(iter(sizes), ""), f"a tensor would take {tensor.nbytes:,} bytes")
