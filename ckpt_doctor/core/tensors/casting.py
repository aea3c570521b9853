"""Changing the dtype or byte order of values.

Values come and go as `DType.opaque` items. bfloat16 is handled by its bits, since importing ml_dtypes takes as long as
casting a gigabyte.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

_ITEMS_AT_ONCE = 1 << 17  # Larger temporaries go back to the system when freed, and must be paged in again.
_BFLOAT16_NAN = 0x7FC0
_FLOAT16_OVERFLOW = 65520.0
_FLOAT16_SMALLEST_NORMAL = 2.0**-14


def numbers(items: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """For computing with. Floats of 16 bits or fewer become float32, which is exact."""
    if dtype == BFLOAT16:
        wide = items.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    values = items.view(dtype.numpy)
    return values.astype(np.float32) if dtype.is_float and dtype.size < 4 else values


def cast(items: NDArray[Any], stored: DType, dtype: DType) -> NDArray[Any]:
    """Round as `Tensor.to` does: to nearest even, and through float32 on the way to 16 bits or fewer."""
    if stored == dtype:
        return items
    flat, result = items.reshape(-1), np.empty(items.size, dtype.opaque)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _ITEMS_AT_ONCE):
            part = slice(start, start + _ITEMS_AT_ONCE)
            values = numbers(flat[part], stored)
            if dtype.size < 4:
                values = values.astype(np.float32, copy=False)
            if dtype == BFLOAT16:
                _round_to_bfloat16(values, result[part])
            elif dtype == FLOAT16 and values.min() > -_FLOAT16_OVERFLOW and values.max() < _FLOAT16_OVERFLOW:
                _round_to_float16(values, result[part])
            else:
                result[part].view(dtype.numpy)[...] = values
    return result.reshape(items.shape)


def _round_to_bfloat16(values: NDArray[np.float32], into: NDArray[np.uint16]) -> None:
    # Just under half of the last place, or half if that place is odd, carries exactly when it should round up.
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    into[...] = rounded
    if np.isnan(values.max()):
        into[np.isnan(values)] = _BFLOAT16_NAN


def _round_to_float16(values: NDArray[np.float32], into: NDArray[np.uint16]) -> None:
    """For values within float16's range. numpy's own cast goes value by value, and is slower than a disk."""
    # Adding a power of two 13 binades up makes the processor round away the 13 bits that float16 lacks.
    total = np.abs(values)
    power = total.clip(_FLOAT16_SMALLEST_NORMAL, _FLOAT16_OVERFLOW).view(np.uint32)
    power &= 0x7F800000
    power += 13 << 23
    total += power.view(np.float32)
    # The total's low bits are now the significand. Its leading one carries into the exponent, rebiased here.
    power >>= 13
    power -= 126 << 10
    power += total.view(np.uint32)
    sign = np.right_shift(values.view(np.uint32), 16, out=total.view(np.uint32))
    sign &= 0x8000
    power |= sign
    into[...] = power


def overflowed(before: NDArray[Any], after: NDArray[Any], stored: DType, dtype: DType) -> bool:
    """Whether a cast to float32, bfloat16 or float16 turned a finite value into infinity."""
    if stored == dtype or not after.size or (stored.size < dtype.size and dtype != FLOAT16):
        return False
    if are_finite(after, dtype):
        return False
    infinity, sign = _infinity(dtype), 1 << (8 * dtype.size - 1)
    with np.errstate(all="ignore"):
        return bool(np.isfinite(numbers(before[after & (sign - 1) == infinity], stored)).any())


def are_finite(items: NDArray[Any], dtype: DType) -> bool:
    """Whether none of some real floats is NaN or infinite."""
    if dtype in (FLOAT32, BFLOAT16, FLOAT16):
        # Without their sign, floats are ordered as their bits are; integer maxima are many times faster.
        infinity, sign = _infinity(dtype), 1 << (8 * dtype.size - 1)
        return bool(items.view(f"i{dtype.size}").max(initial=0) < infinity and items.max(initial=0) < sign | infinity)
    with np.errstate(all="ignore"):
        return bool(np.isfinite(numbers(items, dtype)).all())


@cache
def _infinity(dtype: DType) -> int:
    return int(cast(np.array([np.inf], np.float32).view(np.uint32), FLOAT32, dtype)[0])


def swap_bytes(data: NDArray[np.uint8], dtype: DType) -> NDArray[np.uint8]:
    width = dtype.size // 2 if dtype.is_complex else dtype.size
    return data.view(f"u{width}").byteswap().view(np.uint8)
