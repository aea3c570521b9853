"""A tree of values as live Python objects. Nothing that a file names is imported or called."""

from collections import Counter, OrderedDict
from typing import Any

from ckpt_doctor.backends.torch.stand_ins import DictStandIn, ListStandIn, ObjectStandIn, Pickled
from ckpt_doctor.backends.torch.tensors import REBUILT_BY, TorchTensors
from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.tensors.dtypes import DTYPES
from ckpt_doctor.core.tensors.reading import CheckedReader
from ckpt_doctor.core.tensors.recipes import RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.values.arrays import to_numpy
from ckpt_doctor.core.values.descent import Descent, Rewriter
from ckpt_doctor.core.values.torch_constants import is_counter, is_torch_constant
from ckpt_doctor.core.values.tree import (
    Array,
    Instance,
    Members,
    OddKey,
    Ordered,
    Size,
    Symbol,
    Value,
    fields_of,
    safe_to_hash,
)

_SCHEMES = ("tensor_affine", "tensor_symmetric", "channel_affine", "channel_symmetric", "channel_affine_float_qparams")
_CONSTANTS = {f"torch.{name}": name for name in (*DTYPES, *(f"per_{scheme}" for scheme in _SCHEMES))}
_LARGEST_KEY = 1000


def live(root: Value, reader: CheckedReader, path: str) -> Any:
    """Make the live objects of a tree. Shared references, cycles, views and ties are kept."""
    try:
        return _Maker(reader, path).rewrite(root)
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError, OverflowError) as failure:
        raise corrupt(path, f"torch cannot make what it describes: {failure!s:.300}") from failure


class _Maker(Rewriter):
    leaves = (type(None), int, float, complex, bytes, bytearray)

    def __init__(self, reader: CheckedReader, path: str) -> None:
        super().__init__(path)
        self._tensors = TorchTensors(reader, path)
        self._torch = self._tensors.torch

    def at_once(self, value: Value) -> Any:
        return str(value) if isinstance(value, str) else super().at_once(value)  # Never a subclass of ours.

    def visit(self, value: Value) -> Descent[Any]:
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
                made = self.record(value, OrderedDict() if isinstance(value, Ordered) else {})
                made.update((yield from self._pairs(value)))
                return (yield from self._with_attributes(made, getattr(value, "attributes", None)))
            case list():
                made = self.record(value, [])
                made += yield from self.each(value)
                return made
            case Members():
                members = map(_live_key, (yield from self.each(value.items)))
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
        keys = map(_live_key, (yield from self.each(mapping)))
        return dict(zip(keys, (yield from self.each(mapping.values())), strict=True))

    def _with_attributes(self, made: Any, state: Value) -> Descent[Any]:
        if fields := fields_of(state):
            vars(made).update((yield from self._pairs(fields)))  # Not setattr, which would run properties.
        return made

    def _array(self, array: Array) -> Descent[Any]:
        made = to_numpy(array, self.path)
        if isinstance(array.data, list):
            self.record(array, made)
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
            made = self.record(original, DictStandIn())
            made.update((yield from self._pairs(described.items)))
        elif described.elements or described.name == "collections.deque":
            made = self.record(original, ListStandIn())
            made += yield from self.each(described.elements)
        else:
            made = self.record(original, ObjectStandIn())
        *args, state = yield from self.each([*described.args, described.state])
        made._pickled = Pickled(described.name, tuple(args), (yield from self._pairs(described.kwargs)), state)
        return (yield from self._with_attributes(made, described.state))


def _live_key(key: Any) -> Any:
    """Wrap a key that is unsafe to hash. The bound is generous, since the caller wants the keys that were saved."""
    return key if safe_to_hash(key, _LARGEST_KEY) else OddKey(key)
