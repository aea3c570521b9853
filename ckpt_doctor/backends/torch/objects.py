"""A tree of values as live Python objects. Nothing that a file names is imported or called."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

from ckpt_doctor.backends.torch.stand_ins import DictStandIn, ListStandIn, ObjectStandIn, Pickled
from ckpt_doctor.backends.torch.tensors import REBUILT_BY, TorchTensors
from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.tensors.dtypes import DTYPES
from ckpt_doctor.core.tensors.reading import CheckedReader
from ckpt_doctor.core.tensors.recipes import RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.values.arrays import to_numpy
from ckpt_doctor.core.values.descent import Descent, descend
from ckpt_doctor.core.values.torch_constants import is_counter, is_torch_constant
from ckpt_doctor.core.values.tree import Array, Instance, Members, OddKey, Ordered, Size, Symbol, Value, fields_of

_SCHEMES = ("tensor_affine", "tensor_symmetric", "channel_affine", "channel_symmetric", "channel_affine_float_qparams")
_CONSTANTS = {f"torch.{name}": name for name in (*DTYPES, *(f"per_{scheme}" for scheme in _SCHEMES))}
_LARGEST_KEY = 1000


def live(root: Value, reader: CheckedReader, path: str) -> Any:
    """Shared references, cycles, views and ties are kept."""
    try:
        return descend(_Maker(reader, path).each([root]), path)[0]
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError, OverflowError) as failure:
        raise corrupt(path, f"torch cannot make what it describes: {failure!s:.300}") from failure


class _Maker:
    def __init__(self, reader: CheckedReader, path: str) -> None:
        self._tensors, self._path = TorchTensors(reader, path), path
        self._torch = self._tensors.torch
        self._done: dict[int, Any] = {}

    def each(self, values: Iterable[Value]) -> Descent[list[Any]]:
        made = []
        for value in values:
            if value is None or isinstance(value, (int, float, complex, str, bytes, bytearray)):
                made.append(str(value) if isinstance(value, str) else value)
            elif id(value) in self._done:
                made.append(self._done[id(value)])
            else:
                result = yield self._visit(value)
                made.append(self._done.setdefault(id(value), result))
        return made

    def _visit(self, value: Value) -> Descent[Any]:
        # What can be filled is recorded before its contents, since they may refer back to it.
        made: Any
        match value:
            case Tensor():
                return (yield from self._with_attributes(self._tensors.view(value), value.attributes))
            case SpecialTensor() if value.kind in REBUILT_BY:
                made = self._tensors.special(value, (yield from self.each(value.args)))
                return (yield from self._with_attributes(made, value.attributes))
            case SpecialTensor():
                described = Instance(value.subclass or value.function, value.args, state=value.attributes)
                return (yield from self._stand_in(value, described))
            case dict():
                made = self._done[id(value)] = OrderedDict() if isinstance(value, Ordered) else {}
                made.update((yield from self._pairs(value)))
                return (yield from self._with_attributes(made, getattr(value, "attributes", None)))
            case list():
                made = self._done[id(value)] = []
                made += yield from self.each(value)
                return made
            case Members():
                members = map(_safe_to_hash, (yield from self.each(value.items)))
                return frozenset(members) if value.frozen else set(members)
            case RawStorage():
                return self._tensors.storage(value)
            case Size():
                return self._torch.Size(value)
            case tuple():
                return tuple((yield from self.each(value)))
            case OddKey():
                return (yield from self.each([value.value]))[0]
            case Array():
                return (yield from self._array(value))
            case Symbol(name):
                return getattr(self._torch, _CONSTANTS[name], value) if name in _CONSTANTS else value
        return (yield from self._instance(value))

    def _pairs(self, mapping: dict[Value, Value]) -> Descent[dict[Any, Any]]:
        keys = map(_safe_to_hash, (yield from self.each(mapping)))
        return dict(zip(keys, (yield from self.each(mapping.values())), strict=True))

    def _with_attributes(self, made: Any, state: Value) -> Descent[Any]:
        if fields := fields_of(state):
            vars(made).update((yield from self._pairs(fields)))  # Not setattr, which would run properties.
        return made

    def _array(self, array: Array) -> Descent[Any]:
        made = to_numpy(array, self._path)
        if isinstance(array.data, list):
            self._done[id(array)] = made
            for index, item in enumerate((yield from self.each(array.data))):
                made.reshape(-1)[index] = item
        return made[()] if array.is_scalar else made

    def _instance(self, made: Instance) -> Descent[Any]:
        if is_counter(made):
            return Counter((yield from self.each(made.args))[0])
        if is_torch_constant(made):
            is_device = made.name == "torch.device"
            return (self._torch.device if is_device else self._torch.serialization._get_layout)(*made.args)
        return (yield from self._stand_in(made, made))

    def _stand_in(self, original: Value, described: Instance) -> Descent[Any]:
        made: DictStandIn | ListStandIn | ObjectStandIn
        if described.items or described.name == "collections.defaultdict":
            made = self._done[id(original)] = DictStandIn()
            made.update((yield from self._pairs(described.items)))
        elif described.elements or described.name == "collections.deque":
            made = self._done[id(original)] = ListStandIn()
            made += yield from self.each(described.elements)
        else:
            made = self._done[id(original)] = ObjectStandIn()
        *args, state = yield from self.each([*described.args, described.state])
        made._pickled = Pickled(described.name, tuple(args), (yield from self._pairs(described.kwargs)), state)
        return (yield from self._with_attributes(made, described.state))


def _safe_to_hash(key: Any) -> Any:
    """Hashing a deep tuple crashes CPython. Such a key, or an unhashable one, is wrapped."""
    parts = [key]
    for part in parts:
        if isinstance(part, tuple) and len(parts) + len(part) <= _LARGEST_KEY:
            parts.extend(part)
        elif isinstance(part, tuple) or type(part).__hash__ is None:
            return OddKey(key)
    return key
