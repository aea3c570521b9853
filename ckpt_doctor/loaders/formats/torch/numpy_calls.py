"""What numpy's pickling functions would return, given values as arguments."""

import re
from math import prod

from ckpt_doctor.core.tensors.recipes import is_shape
from ckpt_doctor.core.values.tree import Array, Instance, Symbol, Value
from ckpt_doctor.pickles.nodes import Python2Text


def rebuilt_value(made: Instance) -> Value:
    """An `Array`, or the instance as it is: dtypes, structured arrays and anything malformed."""
    match made.name.replace("numpy._core.", "numpy.core."), made.args, made.state:
        case "numpy.core.multiarray._reconstruct", [Symbol("numpy.ndarray"), *_], [*_, shape, dtype, fortran, data]:
            return _array(dtype, shape, data, fortran=fortran is True or fortran == 1) or made
        case "numpy.core.multiarray.scalar", [dtype, data], None:
            return _array(dtype, (), data, is_scalar=True) or made
        case "numpy.core.numeric._frombuffer", [data, dtype, shape, "C" | "F" as order], None:
            return _array(dtype, shape, data, fortran=order == "F") or made
    return made


def descr(dtype: Value) -> tuple[str, int] | None:
    """The `numpy.dtype.str` and the item size of a pickled dtype without fields."""
    match dtype:
        case Instance("numpy.dtype", [str(code), *_], _, [_, "<" | ">" | "|" | "=" as order, None, None, None, *rest]):
            if not re.fullmatch(r"[biufcOSUVMm][0-9]{1,9}", code):
                return None
            size = int(code[1:]) * (4 if code[0] == "U" else 1)
            return f"{order.replace('=', '<')}{code}{_time_unit(rest) if code[0] in 'Mm' else ''}", size
    return None


def _time_unit(state: list[Value]) -> str:
    match state:
        case [*_, [_, [bytes(unit), int(count), *_]]] if unit.isalpha() and unit != b"generic" and 0 < count < 1 << 31:
            return f"[{count if count > 1 else ''}{unit.decode()}]"
    return ""


def _array(dtype: Value, shape: Value, data: Value, fortran: bool = False, is_scalar: bool = False) -> Array | None:
    described = descr(dtype)
    if described is None or not is_shape(shape):
        return None
    code, size = described
    if isinstance(data, (Python2Text, bytearray)):
        data = data.encode() if isinstance(data, str) else bytes(data)
    holds_objects = code[1] == "O"
    if isinstance(data, list if holds_objects else bytes) and len(data) == prod(shape) * (1 if holds_objects else size):
        return Array(code, tuple(shape), data, fortran and not holds_objects, is_scalar)
    return None
