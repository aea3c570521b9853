"""The range of a tensor's values, streamed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ckpt_doctor.core.tensors.casting import numbers
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.reading import TileValues, read_tiles
from ckpt_doctor.core.tensors.recipes import Tensor


@dataclass(frozen=True)
class Statistics:
    """The first three are of the finite values, or of their magnitudes if complex, and None if there are none."""

    minimum: float | None
    maximum: float | None
    mean: float | None
    nan: int
    infinite: int


def statistics(tensors: Sequence[Tensor]) -> Iterator[Statistics]:
    """Read tensors whose dtypes have numbers, and give the statistics of each."""
    for tensor, tiles in zip(tensors, read_tiles([tensor] for tensor in tensors), strict=True):
        yield _statistics(tiles if tensor.numel else (), tensor.dtype)


def _statistics(tiles: Iterable[TileValues], dtype: DType) -> Statistics:
    lowest, highest, mean, finite, nan, infinite = np.inf, -np.inf, 0.0, 0, 0, 0
    with np.errstate(all="ignore"):
        for _, [items] in tiles:
            values = numbers(items, dtype)
            if dtype.is_complex:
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
