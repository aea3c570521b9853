"""Turns a pickle's nodes into values. The calls that make plain data or tensors are understood, never made."""

from collections.abc import Callable

from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.recipes import Box, Tensor
from ckpt_doctor.core.values.descent import PENDING, Allowance, Descent, Rewriter, collector_paused
from ckpt_doctor.core.values.tree import Array, Instance, Members, Ordered, Size, Symbol, Value, as_key
from ckpt_doctor.loaders.formats.torch import numpy_calls, tensor_calls
from ckpt_doctor.pickles.nodes import (
    Call,
    Global,
    LikeTensor,
    Mapping,
    Node,
    PersistentId,
    Pickle,
    Python2Text,
    Record,
    Set,
    pairs,
)

_SCALARS = frozenset({type(None), bool, int, float, str, bytes, bytearray, Python2Text, Record})
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def symbol_name(name: Global) -> str:
    return f"{_RENAMED.get(name.module, name.module)}.{name.name}"


class Rebuilder(Rewriter):
    """Makes the values of one pickle.

    `resolve` gives the value of a persistent id, and `load_bytes` that of a storage pickled as a whole file.
    `storage` gives a storage by its key, and is needed if the pickle has like tensors.
    """

    def __init__(
        self,
        path: str,
        resolve: Callable[[Node], Value],
        load_bytes: Callable[[bytes], Value] | None = None,
        storage: Callable[[str], Storage] | None = None,
    ) -> None:
        super().__init__(path)
        self._resolve, self._load_bytes, self._storage = resolve, load_bytes, storage
        self._first_alike: dict[Call, Tensor] = {}
        self._copies = Allowance(path)

    def root(self, pickle: Pickle) -> Value:
        """Give the saved object. Raises `CheckpointError` if a tensor is malformed or a limit is passed."""
        for tampering in pickle.tamperings:
            if not isinstance(tampering.target, Global):
                raise corrupt(self.path, f"the pickle uses {tampering.opcode} on a value that no pickler fills so")
        with collector_paused():
            return self.rewrite(pickle.root)

    def at_once(self, node: Node) -> Value:
        """The value, if it takes no descent. Nearly every node of a state_dict ends here."""
        kind = type(node)
        if kind in _SCALARS:
            return node
        if kind is LikeTensor:
            return self._like_tensor(node)
        value = self.results.get(id(node), PENDING)
        if value is not PENDING:
            return value
        if kind is Global:
            value = Symbol(symbol_name(node))
        elif kind is PersistentId:
            value = self._resolve(node.value)
        elif kind is tuple and _SCALARS.issuperset(map(type, node)):
            value = node
        elif kind is Call and tensor_calls.is_usual(node):
            storage, offset, shape, strides, requires_grad, _ = node.args
            value = tensor_calls.view(self.path, self.at_once(storage), offset, shape, strides, requires_grad)
        else:
            return PENDING
        self.results[id(node)] = value
        return value

    def _like_tensor(self, node: LikeTensor) -> Tensor:
        """Only the first of a kind has to be checked."""
        first = self._first_alike.get(node.model)
        if first is None:
            storage_id, offset, shape, strides, requires_grad, _ = node.as_call().args
            first = tensor_calls.view(self.path, self._resolve(storage_id.value), offset, shape, strides, requires_grad)
            self._first_alike[node.model] = first
            return first
        assert self._storage is not None
        box = Box(self._storage(node.key), *first.pieces[0][1:])
        return Tensor(first.dtype, first.shape, (box,), first.dtype, requires_grad=first.requires_grad)

    def visit(self, node: Node) -> Descent[Value]:
        if type(node) is list:
            return (yield from self.each(node, self.record(node, [])))
        if type(node) is Mapping:
            return (yield from self._fill(self.record(node, {}), node.entries))
        if type(node) is Set:
            members = self.record(node, Members([], node.frozen))
            yield from self.each(node.elements, members.items)
            return members
        if type(node) is tuple:
            return tuple((yield from self.each(node)))
        return (yield from self._call(node))

    def _fill(self, mapping: dict[Value, Value], entries: list[Node]) -> Descent[dict[Value, Value]]:
        for key, value in pairs((yield from self.each(entries))):
            mapping[key if type(key) is str else as_key(key)] = value
        return mapping

    def _call(self, call: Call) -> Descent[Value]:
        callee, args, kwargs = yield from self.each((call.callee, call.args, call.kwargs))
        if id(call) in self.results:
            return self.results[id(call)]
        made = Instance(_callee_name(callee), args if isinstance(args, tuple) else (args,))
        made.kwargs = kwargs if isinstance(kwargs, dict) else {}
        made.skips_init = call.opcode in ("NEWOBJ", "NEWOBJ_EX")
        self._unwrap_copyreg(made)
        ordered = self._ordered(made) if made.name == "collections.OrderedDict" else None
        if ordered is not None:
            self.results[id(call)] = ordered
            yield from self._fill(ordered, call.entries or [])
            ordered.attributes = (yield from self.each(call.states or [None]))[-1]
            return ordered
        self.results[id(call)] = made
        if call.is_filled:
            yield from self._fill(made.items, call.entries or [])
            yield from self.each(call.elements or [], made.elements)
            made.state = (yield from self.each(call.states or [None]))[-1]
        value = self.results[id(call)] = self._rebuilt_value(made, call.is_filled)
        return value

    def _unwrap_copyreg(self, made: Instance) -> None:
        """Turn a call to copyreg, by which protocols 0 and 1 make an object, into a call of the class."""
        if not (made.name.startswith("copyreg.") and made.args and isinstance(made.args[0], Symbol)):
            return
        if made.name == "copyreg.__newobj__":
            made.name, made.args = made.args[0].name, made.args[1:]
            made.skips_init = True
        elif made.name == "copyreg._reconstructor" and len(made.args) == 3:
            made.name, base = made.args[0].name, made.args[2]
            made.args, made.skips_init = (), True
            if isinstance(base, dict):
                self._copies.spend(len(base))
                made.items = dict(base)
            elif isinstance(base, list):
                self._copies.spend(len(base))
                made.elements = list(base)
            elif base is not None:
                made.args = (base,)

    def _ordered(self, made: Instance) -> Ordered | None:
        match made.args:
            case ():
                return Ordered()
            case [list(rows)] if all(isinstance(row, (list, tuple)) and len(row) == 2 for row in rows):
                self._copies.spend(len(rows))
                return Ordered((as_key(key), value) for key, value in rows)  # Python 2
        return None

    def _rebuilt_value(self, made: Instance, is_filled: bool) -> Value:
        """The plain value that the call stands for, or the instance as it is."""
        # A small call may name one large argument many times, and each would be a copy.
        self._copies.spend(sum(len(arg) // 256 for arg in made.args if isinstance(arg, (str, bytes, tuple, list))))
        if made.name.startswith("numpy."):
            value = numpy_calls.rebuilt_value(made)
            if isinstance(value, Array):
                value.module = made.name.rpartition(".")[0]
            return value
        if made.name == "torch.storage._load_from_bytes" and self._load_bytes and not is_filled:
            if len(made.args) == 1 and isinstance(made.args[0], bytes):
                return self._load_bytes(made.args[0])
        elif made.name.startswith("torch.") and made.name != "torch.Size":
            return tensor_calls.rebuilt_value(self.path, made, is_filled)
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
