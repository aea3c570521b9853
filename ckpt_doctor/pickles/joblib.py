"""joblib's dialect, in which the bytes of each array interrupt the pickle, right after an object that describes it."""

import pickle as op
import re
from math import prod

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, Pickle, pairs
from ckpt_doctor.pickles.reader import HANDLERS, Machine, read_pickle

_WRAPPERS = [
    Global(module, "NumpyArrayWrapper") for module in ("joblib.numpy_pickle", "sklearn.externals.joblib.numpy_pickle")
]
_FROM_BUFFER, _DTYPE = Global("numpy._core.numeric", "_frombuffer"), Global("numpy", "dtype")
_HAS_OBJECT = 1


def is_joblibs(pickle: Pickle) -> bool:
    return any((wrapper.module, wrapper.name) in pickle.globals for wrapper in _WRAPPERS)


def read_joblib_pickle(data: bytes, path: str, start: int = 0) -> Pickle:
    """Parse a pickle as `joblib.load` would. That of an array of objects, which follows it, counts as part of it."""
    dialect = _Dialect()
    return read_pickle(data, path, start, {op.BUILD: dialect.build, op.FRAME: dialect.frame})


class _Dialect:
    def __init__(self) -> None:
        self._frame_end = 0

    def frame(self, machine: Machine) -> None:
        length = int.from_bytes(machine.take(8), "little")
        self._frame_end = machine.position + length

    def build(self, machine: Machine) -> None:
        HANDLERS[op.BUILD](machine)
        wrapper = machine.stack[-1]
        if type(wrapper) is not Call or not _is_wrapper(wrapper):
            return
        # joblib would read the array from the end of the frame, and go on with the opcodes inside it.
        if machine.position < self._frame_end:
            raise _undetermined(machine.path)
        machine.stack[-1] = _read_array(machine, wrapper)


def _is_wrapper(call: Call) -> bool:
    """Protocols 0 and 1 pass the class to a function of copyreg's."""
    first = call.args[0] if type(call.args) is tuple and call.args else None
    return any(type(each) is Global and each in _WRAPPERS for each in (call.callee, first))


def _read_array(machine: Machine, wrapper: Call) -> Node:
    fields = _fields(wrapper)
    shape, dtype = fields.get("shape"), fields.get("dtype")
    item_size = _item_size(dtype)
    if item_size is None or type(shape) is not tuple or len(shape) > 64:
        raise _undetermined(machine.path)
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape) or prod(shape) >= 1 << 63:
        raise _undetermined(machine.path)
    if item_size == _PICKLED:
        return machine.read_nested()
    if fields.get("numpy_array_alignment_bytes") is not None:
        machine.take(machine.take(1)[0])
    return Call("REDUCE", _FROM_BUFFER, (machine.take(prod(shape) * item_size), dtype, shape, fields.get("order")))


def _fields(wrapper: Call) -> dict[str, Node]:
    match wrapper.states:
        case [Mapping() as state] if all(isinstance(key, str) for key in state.entries[::2]):
            return dict(pairs(state.entries))
    return {}


_PICKLED = -1


def _item_size(dtype: Node) -> int | None:
    """`_PICKLED` for one that holds objects. None unless its code, size and flags agree, as they do from numpy."""
    if type(dtype) is not Call or type(dtype.callee) is not Global or dtype.callee != _DTYPE:
        return None
    match dtype.args, dtype.states:
        case (str(code), *_), [(_, _, _, _, _, int(size), _, int(flags), *_)] if re.fullmatch(
            r"[biufcOSUVMm][0-9]{1,9}", code
        ):
            if flags & _HAS_OBJECT:
                return _PICKLED if code[0] in "OV" else None
            spelled = int(code[1:]) * (4 if code[0] == "U" else 1)
            return spelled if size in (-1, spelled) and code[0] != "O" else None
    return None


def _undetermined(path: str) -> CheckpointError:
    message = "it describes an array as joblib does not, so what follows the array cannot be examined"
    return refusal(Code.UNDETERMINED, path, message, "do not load it unless you made it")
