"""The ways in which classes are normally pickled. Each habit tells whether one call keeps to it."""

from collections.abc import Callable

from ckpt_doctor.analyzer.risk.calls import OBJECT, dtype_class, named
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node

Habit = Callable[[Call], bool]
_MOST_ARGUMENTS = 256
_ENCODE = Global("_codecs", "encode")
_DTYPE = Global("numpy", "dtype")
_HOLDS_OBJECTS = 63  # The flags of numpy's object dtype. With fewer, a file's bytes would be taken for pointers.


def _is_scalar(node: Node) -> bool:
    if type(node) is Call:
        return named(node.callee) in (_ENCODE, Global("builtins", "bytes"))
    return node is None or isinstance(node, (int, float, str, bytes, bytearray))


def _only(call: Call, *, state: bool = False, entries: bool = False, elements: bool = False) -> bool:
    """A second state is never normal: the first could have replaced `__setstate__`."""
    return (
        type(call.args) is tuple
        and len(call.args) <= _MOST_ARGUMENTS
        and call.opcode in ("REDUCE", "NEWOBJ")
        and len(call.states or ()) <= state
        and (entries or call.entries is None)
        and (elements or call.elements is None)
    )


def mentioned(call: Call) -> bool:
    return False


def filled(call: Call) -> bool:
    """Created without running `__init__`, then given a state."""
    return _only(call, state=True) and call.opcode == "NEWOBJ" and not call.args


def filled_mapping(call: Call) -> bool:
    return _only(call, state=True, entries=True) and not call.args


def literal(call: Call) -> bool:
    return _only(call) and all(map(_is_scalar, call.args))


def member(call: Call) -> bool:
    """An enum, looked up by value."""
    return literal(call) and len(call.args) == 1


def built(call: Call) -> bool:
    """Called with other objects, each of which is judged by itself."""
    return _only(call, state=True)


def rebuilt(call: Call) -> bool:
    return _only(call) and call.opcode == "REDUCE"


def container(call: Call) -> bool:
    """Given its items outright. A `range` in their place could fill the memory."""
    plain = (list, tuple, Mapping)
    return _only(call) and len(call.args) <= 1 and all(isinstance(arg, plain) for arg in call.args)


def ordered_dict(call: Call) -> bool:
    return _only(call, state=True, entries=True) and [type(arg) for arg in call.args] in ([], [list])


def default_dict(call: Call) -> bool:
    return _only(call, entries=True) and len(call.args) <= 1


def deque(call: Call) -> bool:
    return _only(call, elements=True) and all(isinstance(arg, (tuple, list, int)) for arg in call.args)


def byte_string(call: Call) -> bool:
    """Never a number, which would be a size to allocate."""
    if not literal(call):
        return False
    match call.args:
        case () | (str(), "latin1" | "latin-1"):
            return True
        case (only,):
            return isinstance(only, (bytes, Call))
    return False


def type_of_a_constant(call: Call) -> bool:
    """`type(None)`. With three arguments it would make a class."""
    constants = (Global("builtins", "Ellipsis"), Global("builtins", "NotImplemented"))
    return rebuilt(call) and len(call.args) == 1 and (call.args[0] is None or named(call.args[0]) in constants)


def typed_array(call: Call) -> bool:
    return rebuilt(call) and len(call.args) == 2 and type(call.args[1]) is list


def reconstructor(call: Call) -> bool:
    """How protocols 0 and 1 create an object. Any base but these would have its `__init__` run."""
    match call.args:
        case (_, base, content) if _only(call, state=True):
            plain = {Global("builtins", name) for name in ("dict", "list", "tuple", "str", "int", "float")}
            return content is None if named(base) == OBJECT else named(base) in plain
    return False


def old_tensor(call: Call) -> bool:
    """Before torch 0.4, a tensor was made empty and then given its storage."""
    return _only(call, state=True) and not call.args


def _dtype_state(node: Node) -> tuple[str, tuple[Node, ...]] | None:
    if type(node) is Call and named(node.callee) == _DTYPE and _only(node, state=True):
        match node.args, node.states:
            case (str(code), _, _), [(_, _, _, _, _, int(), int(), int(), *_) as state] if dtype_class(code):
                return code, tuple(state[:8])
    return None


def numpy_dtype(call: Call) -> bool:
    """numpy believes a pickled dtype's flags, size and offsets, so a forged one reads and writes any memory."""
    if (described := _dtype_state(call)) is None:
        return False
    code, (_, _, subarray, _, fields, size, _, flags) = described
    if code[0] == "O":
        return flags == _HOLDS_OBJECTS and subarray is None and fields is None
    if flags & 0b111 or size not in (-1, int(code[1:]) * (4 if code[0] == "U" else 1)):
        return False
    if subarray is None and fields is None:
        return True
    if code[0] != "V" or subarray is not None or type(fields) is not Mapping:
        return False
    return len(fields.entries) <= 2 * _MOST_ARGUMENTS and all(_fits(field, size) for field in fields.entries[1::2])


def _fits(field: Node, size: int) -> bool:
    match field:
        case (dtype, int(offset), *_) if (described := _dtype_state(dtype)) and described[0][0] != "O":
            code = described[0]
            return 0 <= offset <= size - int(code[1:]) * (4 if code[0] == "U" else 1)
    return False


def numpy_array(call: Call) -> bool:
    """Made empty, then given its shape and data."""
    match call.args, call.states:
        case (kind, (0,), _), [(*_, dtype, _, data)] if _only(call, state=True) and (described := _dtype_state(dtype)):
            return named(kind) is not None and (described[0][0] == "O") == isinstance(data, list)
    return False


def numpy_scalar(call: Call) -> bool:
    match call.args:
        case (dtype, data) if rebuilt(call) and (described := _dtype_state(dtype)):
            return described[0][0] != "O" and _is_scalar(data)
    return False
