"""A torch file that loads under `weights_only=True` with no allowlist."""

from collections.abc import Hashable

from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.converters.writers.torch.plain import make_plain
from ckpt_doctor.converters.writers.torch.zip import TorchZip
from ckpt_doctor.core.tensors.dtypes import UINT8, DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.tensors.views import buffer_of, view_of
from ckpt_doctor.core.values.descent import Descent, Rewriter, collector_paused
from ckpt_doctor.core.values.tree import Instance, Members, Ordered, Size, Symbol, Value, walk
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, PersistentId, Set
from ckpt_doctor.pickles.writer import write_pickle

_ORDERED_DICT = "collections.OrderedDict"
_REBUILD = "torch._utils._rebuild_"


class TorchFile(TorchZip):
    """A tree of values as a torch file, with every tensor on the CPU. `path` is the input, for messages."""

    changes: list[str]
    """A line for each value that had to be replaced."""
    losses: list[str]
    """Those of `changes` that the program which loads the file would notice, such as a class that became its name."""

    def __init__(self, name: str, root: Value, release: Release, path: str) -> None:
        with collector_paused():
            plain, changes = make_plain(root, release, path)
            pickler = _Pickler(path)
            pickle = write_pickle(pickler.rewrite(plain), path)
        self.changes = [change.text for change in changes]
        self.losses = [change.text for change in changes if not change.is_lossless]
        super().__init__(name, pickle, pickler.buffers, pickler.labels(plain))


def _global(name: str) -> Global:
    module, _, short = name.rpartition(".")
    return Global(module, short)


def _call(name: str, *args: Node) -> Call:
    return Call("REDUCE", _global(name), args)


class _Pickler(Rewriter):
    """Plain values to the nodes that `torch.save` would write for them."""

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
                return _call("torch.Size", tuple(value))
            case tuple():
                return tuple((yield from self.each(value)))
            case Members():
                return Set((yield from self.each(value.items)))
            case Instance():
                return _call(value.name, *(yield from self.each(value.args)))
            case Symbol():
                return _global(value.name)
        return _call("builtins.complex", value.real, value.imag)

    def _mapping(self, mapping: dict[Value, Value]) -> Descent[Node]:
        node: Call | Mapping = _call(_ORDERED_DICT) if isinstance(mapping, Ordered) else Mapping([])
        self.record(mapping, node)
        node.entries = yield from self.each(part for entry in mapping.items() for part in entry)
        if isinstance(mapping, Ordered) and isinstance(node, Call) and mapping.attributes:
            node.states = yield from self.each([mapping.attributes])
        return node

    def _tensor(self, tensor: AnyTensor) -> Descent[Node]:
        if isinstance(tensor, Tensor):
            data = self._dense(tensor)
        else:
            data = _call(tensor.function, *(yield from self.each(tensor.args)))
        state = yield from self.each([tensor.attributes] if tensor.attributes else [])
        if tensor.is_parameter:
            function = "parameter_with_state" if state else "parameter"
            return _call(_REBUILD + function, data, tensor.requires_grad, _call(_ORDERED_DICT), *state)
        if state:
            return _call("torch._tensor._rebuild_from_type_v2", data.callee, _global("torch.Tensor"), data.args, *state)
        return data

    def _dense(self, tensor: Tensor) -> Call:
        view, dtype = view_of(tensor), tensor.dtype
        storage = self._storage(tensor, view.buffer, dtype)
        requires_grad = tensor.requires_grad and not tensor.is_parameter
        args: list[Node] = [storage, view.offset, tensor.shape, view.strides, requires_grad, _call(_ORDERED_DICT)]
        if not dtype.storage:
            args.append(Global("torch", dtype.name))
        signs: list[Node] = []
        if view.conj:
            signs += ["conj", True]
        if view.neg:
            signs += ["neg", True]
        if signs:
            args.append(Mapping(signs))
        return _call(_REBUILD + ("tensor_v2" if dtype.storage else "tensor_v3"), *args)

    def _storage(self, user: Tensor | RawStorage, buffer: Tensor, dtype: DType) -> PersistentId:
        # torch gives a storage the dtype of its first use, so two typed uses cannot share one.
        counted_in = dtype if dtype.storage else UINT8
        key = self._key_of[id(user)] = self._keys.setdefault((buffer.identity, counted_in), str(len(self._keys)))
        length = buffer.nbytes // counted_in.size
        if length * counted_in.size < buffer.nbytes:  # A cut file can end inside an item.
            buffer = Tensor.filling(buffer.pieces[0].storage, counted_in, (length,))
        self.buffers.setdefault(key, buffer)
        kind = f"torch.{dtype.storage}Storage" if dtype.storage else "torch.storage.UntypedStorage"
        return PersistentId(("storage", _global(kind), key, "cpu", length))
