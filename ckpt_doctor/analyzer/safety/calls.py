"""What a call in a pickle really calls, and the class of what it returns."""

import re
from functools import lru_cache

from ckpt_doctor.analyzer.safety.aliases import as_torch_spells, importable
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, PersistentId, Pickle

GETATTR = Global("builtins", "getattr")
OBJECT = Global("builtins", "object")
TENSOR = Global("torch", "Tensor")
ORDERED_DICT = Global("collections", "OrderedDict")
NUMPY_ARRAY = Global("numpy.core.multiarray", "_reconstruct")
NDARRAY = Global("numpy", "ndarray")
PARTIAL = Global("functools", "partial")
LOAD_FROM_BYTES = Global("torch.storage", "_load_from_bytes")
FROM_TYPE = frozenset(Global("torch._tensor", name) for name in ("_rebuild_from_type", "_rebuild_from_type_v2"))
_LONGEST_ATTRIBUTE = 200
_DEEPEST_NESTING = 8
_MOST_ARGUMENTS = 300

_DTYPE_CLASS_BY_CODE = (
    {f"i{size}": f"Int{size * 8}" for size in (1, 2, 4, 8)}
    | {f"u{size}": f"UInt{size * 8}" for size in (1, 2, 4, 8)}
    | {f"f{size}": f"Float{size * 8}" for size in (2, 4, 8)}
    | {"b1": "Bool", "f16": "LongDouble", "c8": "Complex64", "c16": "Complex128", "c32": "CLongDouble"}
    | {"O": "Object", "S": "Bytes", "U": "Str", "V": "Void", "M8": "DateTime64", "m8": "TimeDelta64"}
)
DTYPE_CODES = {Global("numpy.dtypes", f"{kind}DType"): code for code, kind in _DTYPE_CLASS_BY_CODE.items()}
_DTYPE_CLASSES = {code: name for name, code in DTYPE_CODES.items()}
BIT_GENERATORS = {
    name: Global(f"numpy.random._{name.removesuffix('DXSM').lower()}", name)
    for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_RETURNS = {
    "numpy.random._pickle.__randomstate_ctor": Global("numpy.random.mtrand", "RandomState"),
    "numpy.random._pickle.__generator_ctor": Global("numpy.random._generator", "Generator"),
}
_RETURN_THEIR_FIRST_ARGUMENT = {
    "copyreg._reconstructor",
    "copyreg.__newobj__",
    "numpy.core.multiarray._reconstruct",
    "numpy.ma.core._mareconstruct",
    "numpy.random._pickle.__bit_generator_ctor",
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence",
    *(f"sklearn.{home}.newObj" for home in ("metrics._dist_metrics", "neighbors._ball_tree", "neighbors._kd_tree")),
}
_LOWER_CASE_CLASSES = {
    *("builtins.dict", "builtins.list", "builtins.set", "builtins.frozenset", "builtins.object", "array.array"),
    *("collections.defaultdict", "collections.deque", "functools.partial", "datetime.timezone", "datetime.tzinfo"),
}


def named(node: Node) -> Global | None:
    """The global that a node stands for, as torch spells it. None if it is data, or computed."""
    attributes: list[str] = []
    while (lookup := attribute_lookup(node)) and len(attributes) < _DEEPEST_NESTING:
        node = lookup[0]
        attributes.insert(0, lookup[1])
    if type(node) is PersistentId:
        match node.value:  # The formats before zip write a module's class with its source.
            case ("module", Global() as module_class, *_) | (Global() as module_class, *_):
                node = module_class
    if type(node) is not Global:
        return None
    name = as_torch_spells(node)
    return Global(name.module, ".".join([name.name[:1000], *attributes])) if attributes else name


def outermost(name: Global) -> Global:
    """`Outer` of `Outer.Inner`."""
    return Global(name.module, name.name.partition(".")[0])


def attribute_lookup(node: Node) -> tuple[Node, str] | None:
    """The owner and the attribute, if the node is `getattr(owner, "attribute")`."""
    if type(node) is Call and type(node.callee) is Global and as_torch_spells(node.callee) == GETATTR:
        match node.args:
            case (owner, str(attribute)) if len(attribute) <= _LONGEST_ATTRIBUTE:
                return owner, attribute
    return None


def through_partial(call: Call) -> Call | None:
    """The call that calling a `functools.partial` comes to. None if it calls something else, or an odd partial.

    Below protocol 4, Python pickles a class whose `__new__` takes keywords as `partial(cls.__new__, cls, ...)()`.
    """
    partial = call.callee
    if type(partial) is not Call or named(partial.callee) != PARTIAL or call.opcode != "REDUCE":
        return None
    match partial.args, partial.states, call.args:
        case (first,), [(function, tuple(given), Mapping() | None as keywords, None)], tuple(further):
            args = (given or further)[:_MOST_ARGUMENTS]
        case _:
            return None
    # The call may come before the partial gets its state, and must then be no other call than the one that we judge.
    if first is not function or (given and further) or (type(function) is Call and function.is_filled):
        return None
    has_keywords = keywords is not None and bool(keywords.entries)
    owner, attribute = attribute_lookup(function) or (None, "")
    if attribute == "__new__" and args and type(owner) is Global and named(owner) in (OBJECT, named(args[0])):
        direct = Call("NEWOBJ_EX" if has_keywords else "NEWOBJ", args[0], args[1:], keywords)
    else:
        direct = Call("REDUCE_EX" if has_keywords else "REDUCE", function, args, keywords)  # No usage has keywords.
    direct.states, direct.entries, direct.elements = call.states, call.entries, call.elements
    return direct if named(direct.callee) is not None else None


def result_class(call: Call) -> Global | None:
    """The class of what a call returns, or None where only running the callee would tell."""
    call = through_partial(call) or call
    callee = named(call.callee)
    if callee is None or call.opcode != "REDUCE":
        return callee
    function = _short_name(callee)
    first = call.args[0] if type(call.args) is tuple and call.args else None
    if function == "numpy.dtype":
        return dtype_class(first)
    if function in _RETURN_THEIR_FIRST_ARGUMENT:
        return BIT_GENERATORS.get(first) if isinstance(first, str) else named(first)
    # A pickle does not say whether a name is a class or a function, but Python's naming convention does.
    is_class = function.rpartition(".")[2].lstrip("_")[:1].isupper() or function in _LOWER_CASE_CLASSES
    return callee if is_class else _RETURNS.get(function)


def dtype_class(code: Node) -> Global | None:
    if isinstance(code, str) and re.fullmatch(r"[a-zA-Z][0-9]{1,10}", code):
        return _DTYPE_CLASSES.get(code) or _DTYPE_CLASSES.get(code[0])
    return None


@lru_cache(maxsize=4096)
def _short_name(name: Global) -> str:
    return str(importable(name))[-1000:]


def bytes_of(node: Node) -> bytes | None:
    """The bytes that a node holds. Protocols below 3 write them as a call of `_codecs.encode`."""
    if type(node) is Call and named(node.callee) == Global("_codecs", "encode"):
        match node.args:
            case (str(text), "latin1"):
                return text.encode("latin-1", "replace")
    return bytes(node) if isinstance(node, (bytes, bytearray)) else None


def unusual_calls(pickle: Pickle) -> list[Call]:
    """The pickle's calls without the two that make a plain tensor, which are nearly all the calls of a large file."""
    tensor = pickle.globals.get(("torch._utils", "_rebuild_tensor_v2"), TENSOR)
    hooks = pickle.globals.get(("collections", "OrderedDict"), ORDERED_DICT)

    def is_plain(call: Call) -> bool:
        args = call.args
        if call.opcode != "REDUCE" or type(args) is not tuple or call.is_filled:
            return False
        if call.callee is hooks:
            return not args
        return call.callee is tensor and len(args) == 6 and type(args[5]) is Call

    return [call for call in pickle.calls if not is_plain(call)]
