"""Numbers among a file's values, however they were stored."""

from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.tensors.sampling import Number, peek
from ckpt_doctor.core.values.tree import Array, Value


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
