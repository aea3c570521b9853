"""A few values of a tensor without numpy, whose import alone takes as long as a scan."""

import struct
from collections.abc import Sequence
from math import prod

from ckpt_doctor.core.io.sources import Reader, Source
from ckpt_doctor.core.io.storages import BLOCK
from ckpt_doctor.core.parallel import reading_each
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, DType
from ckpt_doctor.core.tensors.recipes import Piece, Run, Tensor, cut_runs

Number = int | float
_SAMPLE_ITEMS = 128
_FEW_ITEMS = 16
_SAMPLE_PIECES = 8


def peek(tensor: Tensor, start: int, count: int) -> list[Number] | None:
    """Items of the flattened tensor, as stored. None if they are strided, lost or of an unusual dtype."""
    dtype, runs = tensor.stored, tensor.runs()
    if runs is None or not tensor.is_whole or not (dtype.struct or dtype == BFLOAT16):
        return None
    numbers: list[Number] = []
    for run in cut_runs(runs, start, start + count):
        with run.storage.source.open() as reader:
            data = run.storage.read(reader, run.offset * dtype.size, (run.offset + run.length) * dtype.size)
        numbers += _unpack(data, dtype, ">" if run.storage.big_endian else "<")
    return numbers


def first_values(tensors: Sequence[Tensor]) -> list[Sequence[Number]]:
    """A few values from the start of each tensor's first piece. A local file is opened once."""
    if any(tensor.numel and tensor.pieces[0].storage.source.is_remote for tensor in tensors):
        return reading_each(lambda tensor: _first_values([tensor])[0], tensors, is_remote=True)
    return _first_values(tensors)


def _first_values(tensors: Sequence[Tensor]) -> list[Sequence[Number]]:
    values: list[Sequence[Number]] = [()] * len(tensors)
    by_source: dict[Source, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel:
            by_source.setdefault(tensor.pieces[0].storage.source, []).append(index)
    for source, indices in by_source.items():
        with source.open() as reader:
            for index in indices:
                values[index] = _values_of(reader, tensors[index].pieces[0], tensors[index].stored, 0)
    return values


def spread_values(tensor: Tensor) -> list[Number]:
    """A few values from the start, the middle and the end of each of a few pieces."""
    values: list[Number] = []
    for piece in tensor.pieces[:: max(1, len(tensor.pieces) // _SAMPLE_PIECES)]:
        with piece.storage.source.open() as reader:
            for share in (0.0, 0.25, 0.5, 0.75, 1.0):
                values += _values_of(reader, piece, tensor.stored, share)
    return values


def _values_of(reader: Reader, piece: Piece, dtype: DType, share: float) -> Sequence[Number]:
    """A few neighbouring items of a piece, `share` of the way through it. Empty if they cannot be read cheaply."""
    storage = piece.storage
    if not piece.span or storage.lost or not (dtype.struct or dtype == BFLOAT16):
        return ()
    if isinstance(piece, Run) or piece.span == prod(piece.shape):
        count = min(_FEW_ITEMS, piece.span)
        first = piece.offset + int(share * (piece.span - count))
    else:  # Between the items of a strided view lie those of other tensors.
        count = 1
        first = piece.offset + sum(
            int(share * (size - 1)) * stride for size, stride in zip(piece.shape, piece.strides, strict=True)
        )
    if storage.deflated_size is not None and first * dtype.size > BLOCK:
        return ()
    data = storage.read(reader, first * dtype.size, (first + count) * dtype.size)
    return _unpack(data, dtype, ">" if storage.big_endian else "<")


def _unpack(data: bytes, dtype: DType, order: str) -> tuple[Number, ...]:
    count = len(data) // dtype.size
    if dtype == BFLOAT16:
        widened = (bits << 16 for bits in struct.unpack(f"{order}{count}H", data))
        return struct.unpack(f"<{count}f", struct.pack(f"<{count}I", *widened))
    return struct.unpack(f"{order}{count}{dtype.struct}", data)


def rounds_to(master: Tensor, copy: Tensor, start: int = 0, stop: int | None = None) -> bool | None:
    """Whether samples from items `start` to `stop`, rounded to the copy's dtype, are the copy's. None if unreadable."""
    for place, count in sample_places(start, master.numel if stop is None else stop):
        exact, rounded = peek(master, place, count), peek(copy, place, count)
        if exact is None or rounded is None:
            return None
        if any(a == a and _rounded(a, copy.stored) != b for a, b in zip(exact, rounded, strict=True)):
            return False
    return True


def sample_places(start: int, stop: int) -> list[tuple[int, int]]:
    """The start and the middle, as first item and count."""
    middle = (start + stop) // 2
    return [(start, min(_SAMPLE_ITEMS, middle - start)), (middle, min(_SAMPLE_ITEMS, stop - middle))]


def _rounded(number: Number, dtype: DType) -> Number:
    try:
        if dtype == BFLOAT16:
            (bits,) = struct.unpack("<I", struct.pack("<f", number))
            return _unpack(struct.pack("<H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16), dtype, "<")[0]
        return _unpack(struct.pack(f"<{dtype.struct}", number), dtype, "<")[0] if dtype.is_float else number
    except OverflowError:
        return number * float("inf")
