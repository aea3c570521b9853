"""The buffers that a tree's tensors are views on, for whoever must keep views and ties shared."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import UINT8, DType
from ckpt_doctor.core.tensors.recipes import Box, RawStorage, Shape, Tensor, row_major


class View(NamedTuple):
    """How a tensor lies in the row-major, little-endian bytes of `buffer`. Counted in the tensor's own items."""

    buffer: Tensor
    offset: int
    strides: Shape
    conj: bool = False
    neg: bool = False

    @property
    def key(self) -> Hashable:
        """A key that is equal for views on one buffer."""
        return self.buffer.identity


def view_of(tensor: Tensor) -> View:
    """Find the buffer that a tensor lies in. One that is cast, or is not a single box, is its own buffer."""
    box = tensor.pieces[0] if len(tensor.pieces) == 1 else None
    if isinstance(box, Box) and tensor.dtype == tensor.stored:
        if box.span:
            box.storage.require((box.offset + box.span) * tensor.dtype.size)
        return View(whole_storage(box.storage, tensor.dtype), box.offset, box.strides, box.conj, box.neg)
    return View(replace(tensor, attributes=None), 0, row_major(tensor.shape))


def buffer_of(raw: RawStorage) -> Tensor:
    """Give a storage's bytes as a tensor.

    The part that an old storage view covers is a buffer of its own, since torch has no such views any more.
    """
    if raw.length * raw.dtype.size == raw.storage.size and not raw.storage.lost:
        return whole_storage(raw.storage, raw.dtype)
    return Tensor.filling(raw.storage, raw.dtype, (raw.length,), raw.offset)


def whole_storage(storage: Storage, dtype: DType = UINT8) -> Tensor:
    """All of a storage that is in the file. `dtype` matters only where its bytes have to be swapped."""
    item = dtype if storage.big_endian else UINT8
    return Tensor.filling(storage, item, ((storage.size - storage.lost) // item.size,))


def verbatim(buffer: Tensor) -> Storage | None:
    """The storage that a buffer equals byte for byte, if any."""
    if len(buffer.pieces) == 1 and buffer.dtype == buffer.stored and (runs := buffer.runs()):
        storage = runs[0].storage
        if not storage.big_endian and storage.size == buffer.nbytes:
            return storage
    return None
