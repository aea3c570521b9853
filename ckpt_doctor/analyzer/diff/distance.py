"""How far apart the values of two tensors are, a tile at a time and without rounding any of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpt_doctor.core.tensors.casting import numbers
from ckpt_doctor.core.tensors.reading import TileValues, read_tiles
from ckpt_doctor.core.tensors.recipes import Region, Shape, Tensor

Values = NDArray[Any]
_SLICE = 1 << 16  # Widened to 64 bits, a slice and its temporaries still fit the processor's cache.
_EXACT_IN_FLOAT64 = 2**52


class Tolerance(NamedTuple):
    """As in `torch.isclose`: a is close to b if |a - b| <= absolute + relative * |b|."""

    absolute: float
    relative: float


@dataclass
class Distance:
    differing: int = 0
    """Elements that are not close."""
    non_finite: int = 0
    """Those of them where a side is NaN or infinite. The largest differences leave these out."""
    first: Shape | None = None
    """The index of the first, in row-major order."""
    absolute: int | float = 0
    relative: float = 0

    def count(self, places: Values, region: Region) -> None:
        """Add the elements at these ascending places of the flattened region."""
        if places.size:
            self.differing += places.size
            inside = np.unravel_index(places[0], tuple(map(len, region)))
            index = tuple(axis[int(at)] for axis, at in zip(region, inside, strict=True))
            self.first = index if self.first is None else min(self.first, index)


def distances(
    pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance, advance: Callable[[int], None]
) -> Iterator[Distance]:
    """Read pairs of tensors and measure how far apart each is. `advance` gets the bytes read.

    The two of a pair have one shape, and either one dtype or dtypes with numbers.
    """
    for (a, b), tiles in zip(pairs, read_tiles(pairs), strict=True):
        yield _distance(a, b, tiles, tolerance, advance)


def _distance(
    a: Tensor, b: Tensor, tiles: Iterable[TileValues], tolerance: Tolerance, advance: Callable[[int], None]
) -> Distance:
    found = Distance()
    for region, (left, right) in tiles:
        for at in range(0, left.size, _SLICE):
            x, y = left[at : at + _SLICE], right[at : at + _SLICE]
            places = np.flatnonzero(x != y) if a.dtype == b.dtype else np.arange(x.size)
            if not a.dtype.has_numbers:
                found.count(places + at, region)
            elif places.size:
                with np.errstate(all="ignore"):
                    values = numbers(x[places], a.dtype), numbers(y[places], b.dtype)
                    _measure(found, *values, places + at, region, tolerance)
        advance(left.nbytes + right.nbytes)
    return found


def _measure(found: Distance, a: Values, b: Values, places: Values, region: Region, tolerance: Tolerance) -> None:
    """Add to `found` the differences between the values at these `places` of the flattened region."""
    wide = np.complex128 if np.iscomplexobj(a) or np.iscomplexobj(b) else np.float64
    x, y = a.astype(wide), b.astype(wide)
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        unlike = places[~finite & (x != y) & ~(np.isnan(x) & np.isnan(y))]
        found.count(unlike, region)
        found.non_finite += unlike.size
        a, b, x, y, places = (each[finite] for each in (a, b, x, y, places))
    gaps = _exact_gaps(a, b) if _is_too_wide(a, x) or _is_too_wide(b, y) else np.abs(x - y)
    if gaps.any():
        sizes, largest = np.abs(y), gaps.max()
        found.count(places[gaps > tolerance.absolute + tolerance.relative * sizes], region)
        is_whole = a.dtype.kind in "iub" and b.dtype.kind in "iub"
        found.absolute = max(found.absolute, int(largest) if is_whole else float(largest))
        found.relative = max(found.relative, float(np.nanmax(gaps.astype(np.float64, copy=False) / sizes)))


def _is_too_wide(values: Values, widened: Values) -> bool:
    """Whether these are integers that float64 may have rounded."""
    return values.dtype.kind in "iu" and bool(np.abs(widened).max(initial=0) >= _EXACT_IN_FLOAT64)


def _exact_gaps(a: Values, b: Values) -> Values:
    """The absolute differences in Python's own numbers, for integers that float64 would round."""
    gaps: Values = np.abs(_exact(a) - _exact(b))
    return np.hypot(gaps.astype(np.float64), a.imag - b.imag) if "c" in (a.dtype.kind, b.dtype.kind) else gaps


def _exact(values: Values) -> Values:
    if values.dtype.kind in "iu":
        return values.astype(object)
    return np.array([Fraction(value) for value in values.real.astype(np.float64).tolist()], object)
