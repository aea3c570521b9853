"""Turns a pickle's nodes into values. The calls that make plain data or tensors are understood, never made."""

from collections.abc import Callable
from typing import Any

from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.values.descent import Allowance, Descent, collector_paused, descend
from ckpt_doctor.core.values.tree import Instance, Members, OddKey, Ordered, Size, Symbol, Value
from ckpt_doctor.loaders.formats.torch import numpy_calls, tensor_calls
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, PersistentId, Pickle, Python2Text, Set, pairs

_SCALARS = frozenset({type(None), bool, int, float, str, bytes, bytearray, Python2Text})
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_LARGEST_KEY = 64
_PENDING = object()


def symbol_name(name: Global) -> str:
    return f"{_RENAMED.get(name.module, name.module)}.{name.name}"


class Rebuilder:
    """`resolve` gives the value of a persistent id, and `load_bytes` that of a storage pickled as a whole file."""

    def __init__(
        self, path: str, resolve: Callable[[Node], Value], load_bytes: Callable[[bytes], Value] | None = None
    ) -> None:
        self._path, self._resolve, self._load_bytes = path, resolve, load_bytes
        self._done: dict[int, Value] = {}
        self._copies = Allowance(path)

    def root(self, pickle: Pickle) -> Value:
        """Raises `CheckpointError` if a tensor is malformed or a limit is passed."""
        for tampering in pickle.tamperings:
            if not isinstance(tampering.target, Global):
                raise corrupt(self._path, f"the pickle uses {tampering.opcode} on a value that no pickler fills so")
        with collector_paused():
            value = self._at_once(pickle.root)
            return descend(self._visit(pickle.root), self._path) if value is _PENDING else value

    def _at_once(self, node: Node) -> Value:
        """The value, if it takes no descent. Nearly every node of a state_dict ends here."""
        kind = type(node)
        if kind in _SCALARS:
            return node
        value = self._done.get(id(node), _PENDING)
        if value is not _PENDING:
            return value
        if kind is Global:
            value = Symbol(symbol_name(node))
        elif kind is PersistentId:
            value = self._resolve(node.value)
        elif kind is tuple and _SCALARS.issuperset(map(type, node)):
            value = node
        elif kind is Call and tensor_calls.is_usual(node):
            storage, offset, shape, strides, requires_grad, _ = node.args
            value = tensor_calls.view(self._path, self._at_once(storage), offset, shape, strides, requires_grad)
        else:
            return _PENDING
        self._done[id(node)] = value
        return value

    def _each(self, nodes: Any, values: list[Value]) -> Descent[list[Value]]:
        for node in nodes:
            value = self._at_once(node)
            values.append((yield self._visit(node)) if value is _PENDING else value)
        return values

    def _visit(self, node: Node) -> Descent[Value]:
        # What can be filled is recorded before its contents, since they may refer back to it.
        done = self._done
        if type(node) is list:
            return (yield from self._each(node, done.setdefault(id(node), [])))
        if type(node) is Mapping:
            return (yield from self._fill(done.setdefault(id(node), {}), node.entries))
        if type(node) is Set:
            members = done[id(node)] = Members([], node.frozen)
            yield from self._each(node.elements, members.items)
            return members
        if type(node) is tuple:
            return done.setdefault(id(node), tuple((yield from self._each(node, []))))
        return (yield from self._call(node))

    def _fill(self, mapping: dict[Value, Value], entries: list[Node]) -> Descent[dict[Value, Value]]:
        for key, value in pairs((yield from self._each(entries, []))):
            mapping[key if type(key) is str else hashable(key)] = value
        return mapping

    def _call(self, call: Call) -> Descent[Value]:
        callee, args, kwargs = yield from self._each((call.callee, call.args, call.kwargs), [])
        if id(call) in self._done:
            return self._done[id(call)]
        made = Instance(_callee_name(callee), args if isinstance(args, tuple) else (args,))
        made.kwargs = kwargs if isinstance(kwargs, dict) else {}
        self._unwrap_copyreg(made)
        if made.name == "collections.OrderedDict" and (ordered := self._ordered(made)) is not None:
            self._done[id(call)] = ordered
            yield from self._fill(ordered, call.entries or [])
            ordered.attributes = (yield from self._each(call.states or [None], []))[-1]
            return ordered
        self._done[id(call)] = made
        if call.is_filled:
            yield from self._fill(made.items, call.entries or [])
            yield from self._each(call.elements or [], made.elements)
            made.state = (yield from self._each(call.states or [None], []))[-1]
        value = self._done[id(call)] = self._rebuilt_value(made, call.is_filled)
        return value

    def _unwrap_copyreg(self, made: Instance) -> None:
        """Protocols 0 and 1 spell the making of an object as a call to copyreg."""
        if not (made.name.startswith("copyreg.") and made.args and isinstance(made.args[0], Symbol)):
            return
        if made.name == "copyreg.__newobj__":
            made.name, made.args = made.args[0].name, made.args[1:]
        elif made.name == "copyreg._reconstructor" and len(made.args) == 3:
            made.name, base = made.args[0].name, made.args[2]
            self._copies.spend(len(base) if isinstance(base, (dict, list)) else 0)
            made.items = dict(base) if isinstance(base, dict) else {}
            made.elements = list(base) if isinstance(base, list) else []
            made.args = () if base is None or isinstance(base, (dict, list)) else (base,)

    def _ordered(self, made: Instance) -> Ordered | None:
        match made.args:
            case ():
                return Ordered()
            case [list(rows)] if all(isinstance(row, (list, tuple)) and len(row) == 2 for row in rows):
                self._copies.spend(len(rows))
                return Ordered((hashable(key), value) for key, value in rows)  # Python 2
        return None

    def _rebuilt_value(self, made: Instance, is_filled: bool) -> Value:
        """The plain value that the call stands for, or the instance as it is."""
        # A small call may name one large argument many times, and each would be a copy.
        self._copies.spend(sum(len(arg) // 256 for arg in made.args if isinstance(arg, (str, bytes, tuple, list))))
        if made.name.startswith("numpy."):
            return numpy_calls.rebuilt_value(made)
        if made.name == "torch.storage._load_from_bytes" and self._load_bytes and not is_filled:
            if len(made.args) == 1 and isinstance(made.args[0], bytes):
                return self._load_bytes(made.args[0])
        elif made.name.startswith("torch.") and made.name != "torch.Size":
            return tensor_calls.rebuilt_value(self._path, made, is_filled)
        return made if is_filled or made.kwargs else _builtin(made)


def _builtin(made: Instance) -> Value:
    match made.name, made.args:
        case "torch.Size", [tuple(sizes) | list(sizes)] if all(type(size) is int for size in sizes):
            return Size(sizes)
        case "_codecs.encode", [str(text), "latin1" | "latin-1"] if not text or max(text) < "\u0100":
            return text.encode("latin-1")
        case "builtins.bytearray", [str(text), "latin1" | "latin-1"] if not text or max(text) < "\u0100":
            return bytearray(text, "latin-1")
        case "builtins.bytes", []:
            return b""
        case "builtins.bytearray", [] | [bytes()]:
            return bytearray(*made.args)
        case "builtins.set" | "builtins.frozenset", [] | [list()]:
            return Members(made.args[0] if made.args else [], frozen=made.name == "builtins.frozenset")
        case "builtins.complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
    return made


def _callee_name(callee: Value) -> str:
    match callee:
        case Symbol(name):
            return name
        case Instance("builtins.getattr", [Symbol(outer), str(inner)]):  # A nested class, before protocol 4.
            return f"{outer}.{inner}"
    return "<computed>"


def hashable(key: Value) -> Value:
    """Hashing a deep tuple crashes CPython, and a tuple that shares its parts can take forever."""
    parts = [key]
    for part in parts:
        if isinstance(part, tuple) and len(parts) + len(part) <= _LARGEST_KEY:
            parts.extend(part)
        elif isinstance(part, (tuple, list, dict, bytearray)):
            return OddKey(key)
    return key
