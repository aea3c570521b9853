"""A few values of a tensor without numpy, whose import alone takes as long as a scan."""

import struct

from ckpt_doctor.core.dtypes import BFLOAT16, DType
from ckpt_doctor.core.tensors import Tensor, cut_runs
from ckpt_doctor.core.values import Array, Value

Number = int | float


def peek(tensor: Tensor, start: int, count: int) -> list[Number] | None:
    """Items of the flattened tensor, as stored. None if they are strided, lost or of an unusual dtype."""
    dtype, runs = tensor.stored, tensor.runs()
    if runs is None or not tensor.is_whole or not (dtype.struct or dtype == BFLOAT16):
        return None
    numbers: list[Number] = []
    for run in sorted(cut_runs(runs, start, start + count), key=lambda run: run.start):
        with run.storage.source.open() as reader:
            data = run.storage.read(reader, run.offset * dtype.size, (run.offset + run.length) * dtype.size)
        numbers += _unpack(data, dtype, ">" if run.storage.big_endian else "<")
    return numbers


def _unpack(data: bytes, dtype: DType, order: str) -> tuple[Number, ...]:
    count = len(data) // dtype.size
    if dtype == BFLOAT16:
        widened = (bits << 16 for bits in struct.unpack(f"{order}{count}H", data))
        return struct.unpack(f"<{count}f", struct.pack(f"<{count}I", *widened))
    return struct.unpack(f"{order}{count}{dtype.struct}", data)


def as_number(value: Value) -> Number | None:
    """A Python number, or the one item of a tensor or numpy value."""
    if isinstance(value, Array):
        value = value.as_tensor("")
    if isinstance(value, Tensor) and value.numel == 1:
        return next(iter(peek(value, 0, 1) or ()), None)
    return value if isinstance(value, (int, float)) else None


def as_count(value: Value) -> int | None:
    """A step or a size: a whole number of 0 or more, however it was stored."""
    number = as_number(value)
    return int(number) if number is not None and 0 <= number < 2**63 and number == int(number) else None
