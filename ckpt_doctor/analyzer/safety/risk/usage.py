"""The ways in which classes are normally pickled. Each function tells whether one call keeps to its way."""

from collections.abc import Callable
from math import prod

from ckpt_doctor.analyzer.safety.calls import NDARRAY, OBJECT, dtype_class, named, result_class
from ckpt_doctor.core.tensors.recipes import is_shape
from ckpt_doctor.core.values.torch_constants import is_layout
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node

Usage = Callable[[Call], bool]
_MOST_ARGUMENTS = 256
_ENCODE = Global("_codecs", "encode")
_DTYPE = Global("numpy", "dtype")
_HOLDS_OBJECTS = 63  # The flags of numpy's object dtype. With fewer, a file's bytes would be taken for pointers.


def _is_scalar(node: Node) -> bool:
    if type(node) is Call:
        return named(node.callee) in (_ENCODE, Global("builtins", "bytes"))
    return node is None or isinstance(node, (int, float, str, bytes, bytearray))


def _only(call: Call, *, state: bool = False, entries: bool = False, elements: bool = False) -> bool:
    """Whether a call has plain arguments, and its result gets no more than the named kinds of content.

    A second state is never normal: the first could have replaced `__setstate__`.
    """
    return (
        type(call.args) is tuple
        and len(call.args) <= _MOST_ARGUMENTS
        and call.opcode in ("REDUCE", "NEWOBJ")
        and len(call.states or ()) <= state
        and (entries or call.entries is None)
        and (elements or call.elements is None)
    )


def mentioned(call: Call) -> bool:
    """Only named, so that no call of it is normal."""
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
    """Made empty and then filled, or, as Python 2 did, given a list of pairs."""
    if not _only(call, state=True, entries=True) or any(type(state) is not Mapping for state in call.states or ()):
        return False
    match call.args:
        case (list(rows),):
            return all(isinstance(row, (list, tuple)) and len(row) == 2 for row in rows)
    return not call.args


def default_dict(call: Call) -> bool:
    return _only(call, entries=True) and len(call.args) <= 1


def deque(call: Call) -> bool:
    return _only(call, elements=True) and all(isinstance(arg, (tuple, list, int)) for arg in call.args)


def byte_string(call: Call) -> bool:
    """Made empty, or from text or bytes. A number would be a size to allocate."""
    if not literal(call):
        return False
    match call.args:
        case ():
            return named(call.callee) != _ENCODE
        case (str(text), "latin1" | "latin-1"):
            return len(text.encode("latin-1", "ignore")) == len(text)
        case (only,):
            return isinstance(only, (bytes, Call))
    return False


def complex_number(call: Call) -> bool:
    return _only(call) and [type(part) for part in call.args] == [float, float]


def subscript(call: Call) -> bool:
    """`List[int]`. From a container it could fetch anything, under a name that hides what that is."""
    return rebuilt(call) and len(call.args) == 2 and type(call.args[0]) is Global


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


def size(call: Call) -> bool:
    match call.args:
        case (tuple(sizes) | list(sizes),) if _only(call) and len(sizes) <= _MOST_ARGUMENTS:
            return all(isinstance(each, int) for each in sizes)
    return False


def layout(call: Call) -> bool:
    return literal(call) and len(call.args) == 1 and is_layout(call.args[0])


def _is_tensor(node: Node) -> bool:
    """Whether a node can be a tensor.

    torch calls its methods. On an object whose attributes the file sets, those could be any function.
    """
    if type(node) is not Call:
        return False
    kind = result_class(node)
    return kind is None or kind.name.endswith(("Tensor", "Parameter", "Variable", "ndarray"))


def tensor(call: Call) -> bool:
    """One of torch's `_rebuild_` functions. The loader checks the arguments of a dense tensor."""
    if not rebuilt(call) or (function := named(call.callee)) is None:
        return False
    match function.name.removeprefix("_rebuild_"), call.args:
        case "tensor" | "tensor_v2" | "tensor_v3" | "njt", _:
            return True
        case ("parameter", (data, int(), _)) | ("parameter_with_state", (data, int(), _, _)):
            return _is_tensor(data)
        case "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy" | "xla_tensor", (data, Global(), _, int()):
            return _is_tensor(data)
        case "sparse_tensor" | "sparse_csr_tensor", (Call(), (first, second, _, *_)):
            return _is_tensor(first) and _is_tensor(second)
        case "nested_tensor", (_, _, _, _):
            return all(map(_is_tensor, call.args))
        case "meta_tensor_no_storage", (Global(), _, _, int()):
            return True
        case ("qtensor", (_, int(), _, _, tuple(), int(), _)) | ("wrapper_subclass", (_, Global(), _, _, _, _, _, _)):
            return True
    return False


def parameter(call: Call) -> bool:
    """Made from a tensor or, in a lazy layer, from `requires_grad` alone."""
    return built(call) and all(isinstance(data, int) or _is_tensor(data) for data in call.args[:1])


def random_generator(call: Call) -> bool:
    """Made with no second argument but numpy's own constructor, since numpy calls that argument."""
    return built(call) and all(
        (maker := named(arg)) is not None and maker.name == "__bit_generator_ctor" for arg in call.args[1:]
    )


def _dtype_state(node: Node) -> tuple[str, tuple[Node, ...]] | None:
    """The code and state of a numpy dtype that is pickled as usual, else None.

    The third argument asks for a copy. Without it, the state would change the dtype that the process shares.
    """
    if type(node) is Call and named(node.callee) == _DTYPE and _only(node, state=True):
        match node.args, node.states:
            case (str(code), _, 1), [(_, _, _, _, _, int(), int(), int(), *_) as state] if dtype_class(code):
                return code, tuple(state[:8])
    return None


def numpy_dtype(call: Call) -> bool:
    """A dtype whose flags, size and offsets agree with its code.

    numpy believes a pickled dtype's flags, size and offsets, so a forged one reads and writes any memory.
    """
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
    """Made empty, then given its shape and data. numpy reads past the end of a list of objects that is too short."""
    match call.args, call.states:
        case (kind, (0,), _), [(_, shape, Call(), _, data)] if _only(call, state=True) and named(kind) is not None:
            return _has_all_items(shape, data)
    return False


def masked_array(call: Call) -> bool:
    """As `numpy_array`, with a mask and a fill value after the data."""
    match call.args, call.states:
        case (kind, base, (0,), "b"), [(_, shape, Call(), _, data, _, _)] if _only(call, state=True):
            return named(kind) is not None and named(base) == NDARRAY and _has_all_items(shape, data)
    return False


def _has_all_items(shape: Node, data: Node) -> bool:
    return is_shape(shape) and (len(data) == prod(shape) if type(data) is list else _is_scalar(data))


def search_tree(call: Call) -> bool:
    """scikit-learn's `newObj`, given one of its own trees or metrics. It would create any class."""
    match call.args:
        case (Global() as kind,) if _only(call, state=True) and (creator := named(call.callee)):
            return kind.module == creator.module and kind.name.endswith(("Tree", "Distance", "Distance64"))
    return False


def numpy_scalar(call: Call) -> bool:
    match call.args:
        case (dtype, data) if rebuilt(call) and type(dtype) is Call and named(dtype.callee):
            described = _dtype_state(dtype)  # One that is not described here is judged by itself.
            return _is_scalar(data) and not (described and described[0][0] == "O")
    return False
