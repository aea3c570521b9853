"""Changing the dtype or byte order of values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_doctor.core.dtypes import FLOAT16, DType


def cast(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Round as `Tensor.to` does: to nearest even, and through float32 on the way to 16 bits or fewer."""
    if values.dtype == dtype.numpy:
        return values
    with np.errstate(all="ignore"):
        if dtype.is_float and dtype.size < 4:
            values = values.astype(np.float32, copy=False)
        return values.astype(dtype.numpy)


def overflowed(before: NDArray[Any], after: NDArray[Any], dtype: DType) -> bool:
    """Whether a cast to float32, bfloat16 or float16 turned a finite value into infinity."""
    if not after.size or (before.itemsize < dtype.size and dtype != FLOAT16):
        return False
    # Without their sign, floats are ordered as their bits are; integer maxima are many times faster.
    infinity = int(np.array(np.inf, after.dtype).view(f"u{dtype.size}"))
    sign = 1 << (8 * dtype.size - 1)
    if after.view(f"i{dtype.size}").max() < infinity and after.view(f"u{dtype.size}").max() < sign | infinity:
        return False
    with np.errstate(all="ignore"):
        return bool((np.isinf(after) & np.isfinite(before)).any())


def swap_bytes(data: NDArray[np.uint8], dtype: DType) -> NDArray[np.uint8]:
    width = dtype.size // 2 if dtype.is_complex else dtype.size
    return data.view(f"u{width}").byteswap().view(np.uint8)
