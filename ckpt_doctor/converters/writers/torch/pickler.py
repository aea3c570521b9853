"""Plain values to the nodes that `torch.save` would write for them."""

from collections.abc import Hashable
from dataclasses import replace

from ckpt_doctor.core.tensors.dtypes import UINT8, DType
from ckpt_doctor.core.tensors.operations import TransientRuns
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor, row_major
from ckpt_doctor.core.tensors.views import View, buffer_of, view_of
from ckpt_doctor.core.values.descent import Descent, Rewriter
from ckpt_doctor.core.values.tree import Instance, Members, Ordered, Size, Symbol, Value, walk
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, PersistentId, Set

_ORDERED_DICT = "collections.OrderedDict"
_REBUILD = "torch._utils._rebuild_"


def global_named(name: str) -> Global:
    module, _, short = name.rpartition(".")
    return Global(module, short)


def call_of(name: str, *args: Node) -> Call:
    return Call("REDUCE", global_named(name), args)


class Pickler(Rewriter):
    """Makes the nodes of one file, and collects the buffers that its storages are to hold."""

    leaves = (type(None), int, float, str, bytes, bytearray)

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.buffers: dict[str, Tensor] = {}
        self._keys: dict[Hashable, str] = {}
        self._key_of: dict[int, str] = {}

    def labels(self, root: Value) -> dict[str, str]:
        """Name each storage after the first tensor on it."""
        named = [(self._key_of[id(value)], where) for where, value in walk(root) if id(value) in self._key_of]
        return dict(reversed(named))

    def visit(self, value: Value) -> Descent[Node]:
        match value:
            case list():
                return (yield from self.each(value, self.record(value, [])))
            case dict():
                return (yield from self._mapping(value))
            case Tensor() | SpecialTensor():
                return (yield from self._tensor(value))
            case RawStorage():
                return self._storage(value, buffer_of(value), value.dtype)
            case Size():
                return call_of("torch.Size", tuple(value))
            case tuple():
                return tuple((yield from self.each(value)))
            case Members():
                return Set((yield from self.each(value.items)), value.frozen)
            case Instance():
                return call_of(value.name, *(yield from self.each(value.args)))
            case Symbol():
                return global_named(value.name)
        return call_of("builtins.complex", value.real, value.imag)

    def key_of(self, tensor: Tensor) -> str:
        """The key of the storage that a tensor of the tree lies in."""
        return self._key_of[id(tensor)]

    def _mapping(self, mapping: dict[Value, Value]) -> Descent[Node]:
        node: Call | Mapping = call_of(_ORDERED_DICT) if isinstance(mapping, Ordered) else Mapping([])
        self.record(mapping, node)
        node.entries = yield from self.each(part for entry in mapping.items() for part in entry)
        if isinstance(mapping, Ordered) and isinstance(node, Call) and mapping.attributes:
            node.states = yield from self.each([mapping.attributes])
        return node

    def _tensor(self, tensor: AnyTensor) -> Descent[Node]:
        if isinstance(tensor, Tensor):
            data = self._dense(tensor)
        else:
            data = call_of(tensor.function, *(yield from self.each(tensor.args)))
        state = yield from self.each([tensor.attributes] if tensor.attributes else [])
        if tensor.is_parameter:
            function = "parameter_with_state" if state else "parameter"
            return call_of(_REBUILD + function, data, tensor.requires_grad, call_of(_ORDERED_DICT), *state)
        if state:
            return call_of(
                "torch._tensor._rebuild_from_type_v2", data.callee, global_named("torch.Tensor"), data.args, *state
            )
        return data

    def _dense(self, tensor: Tensor) -> Call:
        view, dtype = _view_of(tensor), tensor.dtype
        storage = self._storage(tensor, view.buffer, dtype)
        requires_grad = tensor.requires_grad and not tensor.is_parameter
        args: list[Node] = [storage, view.offset, tensor.shape, view.strides, requires_grad, call_of(_ORDERED_DICT)]
        if not dtype.storage:
            args.append(Global("torch", dtype.name))
        signs: list[Node] = []
        if view.conj:
            signs += ["conj", True]
        if view.neg:
            signs += ["neg", True]
        if signs:
            args.append(Mapping(signs))
        return call_of(_REBUILD + ("tensor_v2" if dtype.storage else "tensor_v3"), *args)

    def _storage(self, user: Tensor | RawStorage, buffer: Tensor, dtype: DType) -> PersistentId:
        # torch gives a storage the dtype of its first use, so two typed uses cannot share one.
        counted_in = dtype if dtype.storage else UINT8
        key = self._key_of[id(user)] = self._keys.setdefault((buffer.identity, counted_in), str(len(self._keys)))
        length = buffer.nbytes // counted_in.size
        if length * counted_in.size < buffer.nbytes:  # A cut file can end inside an item.
            buffer = Tensor.filling(buffer.pieces[0].storage, counted_in, (length,))
        self.buffers.setdefault(key, buffer)
        kind = f"torch.{dtype.storage}Storage" if dtype.storage else "torch.storage.UntypedStorage"
        return PersistentId(("storage", global_named(kind), key, "cpu", length))


def _view_of(tensor: Tensor) -> View:
    """As `view_of`, but pieces that are found late stay unfound: they are runs, and so a buffer of their own."""
    if isinstance(tensor.pieces, TransientRuns):
        return View(replace(tensor, attributes=None), 0, row_major(tensor.shape))
    return view_of(tensor)
