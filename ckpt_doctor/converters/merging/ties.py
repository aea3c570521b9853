"""Whether two tied weights are still the same after a merge."""

from dataclasses import fields, is_dataclass

import numpy as np

from ckpt_doctor.core.tensors.reading import read_bands
from ckpt_doctor.core.tensors.recipes import Tensor


def are_equal(one: object, other: object) -> bool:
    """Whether two tensors hold the same values, or two formulas do the same to the same values.

    Values are read only where the two do not share their bytes, as when PEFT saved a tied weight twice.
    """
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        if list(one.pieces) == list(other.pieces):
            return True
        return all(map(np.array_equal, read_bands(one), read_bands(other)))
    if is_dataclass(one) and type(one) is type(other):
        return all(are_equal(getattr(one, field.name), getattr(other, field.name)) for field in fields(one))
    return one == other
