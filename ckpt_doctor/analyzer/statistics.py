"""The range of a tensor's values, streamed."""

from dataclasses import dataclass

import numpy as np

from ckpt_doctor.core.tensors.casting import numbers
from ckpt_doctor.core.tensors.reading import read_bands
from ckpt_doctor.core.tensors.recipes import Tensor


@dataclass(frozen=True)
class Statistics:
    """The first three are of the finite values, or of their magnitudes if complex, and None if there are none."""

    minimum: float | None
    maximum: float | None
    mean: float | None
    nan: int
    infinite: int


def statistics(tensor: Tensor) -> Statistics:
    if not tensor.dtype.has_numbers:
        return Statistics(None, None, None, 0, 0)
    lowest, highest, mean, finite, nan, infinite = np.inf, -np.inf, 0.0, 0, 0, 0
    with np.errstate(all="ignore"):
        for items in read_bands(tensor):
            values = numbers(items, tensor.dtype)
            if tensor.dtype.is_complex:
                values = np.abs(values)
            low, high = values.min(), values.max()
            if not (np.isfinite(low) and np.isfinite(high)):
                nan, infinite = nan + int(np.isnan(values).sum()), infinite + int(np.isinf(values).sum())
                values = values[np.isfinite(values)]
                if not values.size:
                    continue
                low, high = values.min(), values.max()
            lowest, highest = min(lowest, low.item()), max(highest, high.item())
            finite += values.size
            mean += (float(values.mean(dtype=np.float64)) - mean) * values.size / finite
    if not finite:
        return Statistics(None, None, None, nan, infinite)
    return Statistics(lowest, highest, mean if np.isfinite(mean) else None, nan, infinite)
