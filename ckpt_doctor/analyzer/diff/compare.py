"""What differs between two sets of weights. The fields of the reports are those of the JSON."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import zip_longest

from ckpt_doctor.analyzer.diff.distance import Distance, Tolerance, distances
from ckpt_doctor.analyzer.diff.pairing import Pairs
from ckpt_doctor.analyzer.show.inventory import dtype_label
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, Shape, SpecialTensor, Tensor
from ckpt_doctor.core.tensors.views import buffer_of
from ckpt_doctor.core.values.tree import Array, Instance, Size, Symbol, Value, walk

_EXACT = Tolerance(0, 0)
_ROUNDING = {"bfloat16": 0.004, "float16": 0.0005}
"""A little more than the relative error of a cast to each dtype."""


@dataclass(frozen=True)
class Change:
    """A tensor that both sides have, and that is not the same in both."""

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[Shape, Shape]
    differs: bool
    """False if all that changed is tolerated."""
    differing: int | None = None
    """Elements beyond the tolerances. None, like the fields below, if elements were not compared."""
    non_finite: int | None = None
    first: Shape | None = None
    max_absolute: int | float | None = None
    max_relative: float | None = None
    """Also None if it is infinite, or the dtype holds no plain numbers."""


@dataclass(frozen=True)
class DiffReport:
    schema_version: int
    a: str
    b: str
    same: bool
    common: int
    only_in_a: list[str]
    only_in_b: list[str]
    changes: list[Change]
    not_compared: list[str]
    """Tensors whose values cannot be read without running code, or set against each other."""
    prefixes_a: list[str]
    prefixes_b: list[str]
    """What was taken out of the names to pair them."""
    fixes: list[str]
    remarks: list[str]


def compare(
    pairs: Pairs, tolerance: Tolerance | None, ignore_dtype: bool, progress: Progress | None
) -> tuple[list[Change], list[str]]:
    """The changes, and the names that could not be compared. Without a tolerance, no value is read."""
    measured = _distances(pairs, tolerance, progress) if tolerance else {}
    changes, not_compared = [], []
    for name, (a, b) in pairs.items():
        is_cast = dtype_label(a) != dtype_label(b)
        differs = a.shape != b.shape or (is_cast and not ignore_dtype)
        change = Change(name, (dtype_label(a), dtype_label(b)), (a.shape, b.shape), differs)
        if name in measured:
            change = _with_distance(change, measured[name], a.dtype.has_numbers)
        elif tolerance and a.shape == b.shape:
            if is_cast or _has_no_values(a) or _has_no_values(b):
                not_compared.append(name)
            else:
                change = replace(change, differs=not _are_stored_alike(a, b))
        if change.differs or is_cast or (name in measured and measured[name].absolute):
            changes.append(change)
    return changes, not_compared


def explain_rounding(changes: list[Change]) -> list[str]:
    """A remark if a cast explains every change, as between ZeRO's masters and their export."""
    differing = [change for change in changes if change.differs]
    for dtype, error in _ROUNDING.items():
        if differing and all(_is_rounded(change, dtype, error) for change in differing):
            return [f"No change is larger than rounding to {dtype}. To accept that, add --ignore-dtype --rtol {error}"]
    return []


def _is_rounded(change: Change, dtype: str, error: float) -> bool:
    is_close = change.max_relative is not None and change.max_relative <= error and not change.non_finite
    return change.dtypes.count(dtype) == 1 and is_close


def _distances(pairs: Pairs, tolerance: Tolerance, progress: Progress | None) -> dict[str, Distance]:
    """Measure each pair of dense tensors whose values can be set against each other."""
    keys: dict[str, Hashable] = {}
    work: dict[Hashable, tuple[Tensor, Tensor]] = {}  # Tied names are read once.
    for name, (a, b) in pairs.items():
        is_readable = a.shape == b.shape and (a.dtype == b.dtype or (a.dtype.has_numbers and b.dtype.has_numbers))
        if is_readable and isinstance(a, Tensor) and isinstance(b, Tensor):
            keys[name] = a.identity, b.identity
            work[keys[name]] = a, b
    done, total = 0, sum(a.nbytes + b.nbytes for a, b in work.values())

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    measured = dict(zip(work, distances(list(work.values()), tolerance, advance), strict=True))
    return {name: measured[key] for name, key in keys.items()}


def _with_distance(change: Change, found: Distance, has_numbers: bool) -> Change:
    return replace(
        change,
        differs=change.differs or found.differing > 0,
        differing=found.differing,
        non_finite=found.non_finite,
        first=found.first,
        max_absolute=found.absolute if has_numbers and math.isfinite(found.absolute) else None,
        max_relative=found.relative if has_numbers and math.isfinite(found.relative) else None,
    )


def _has_no_values(tensor: AnyTensor) -> bool:
    return isinstance(tensor, SpecialTensor) and (tensor.kind == "meta" or not tensor.args)


def _are_stored_alike(a: AnyTensor, b: AnyTensor) -> bool:
    """Whether two sparse, quantized or such tensors are rebuilt from the same parts."""
    for left, right in zip_longest(walk(a), walk(b)):
        if left is None or right is None:
            return False
        (place_a, part_a), (place_b, part_b) = left, right
        if place_a != place_b or not _is_same_part(part_a, part_b):
            return False
    return True


def _is_same_part(a: Value, b: Value) -> bool:
    match a, b:
        case RawStorage(), RawStorage():
            return _is_same_part(buffer_of(a), buffer_of(b))
        case Tensor(), Tensor():
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return False
            [found] = distances([(a, b)], _EXACT, lambda _: None)
            return not found.differing
        case SpecialTensor(), SpecialTensor():
            return bool(a.function == b.function)
        case Instance(), Instance():
            return bool(a.name == b.name)
        case Array(data=bytes()), Array():
            return (a.descr, a.shape, a.fortran, a.data) == (b.descr, b.shape, b.fortran, b.data)
        case None | int() | float() | complex() | str() | bytes() | bytearray() | Symbol() | Size(), _:
            return bool(a == b or (a != a and b != b))
    return type(a) is type(b)  # A container, whose members follow in the walk.
