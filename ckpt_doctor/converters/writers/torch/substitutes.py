"""The plain data that best stands for an object. Only the object itself is replaced, not what it holds."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.values import omegaconf
from ckpt_doctor.core.values.arrays import to_numpy
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.core.values.objects import as_text, call_parts
from ckpt_doctor.core.values.tree import Array, Instance, Ordered, Value, fields_of, walk
from ckpt_doctor.loaders.formats.torch.numpy_calls import descr
from ckpt_doctor.loaders.layouts.state_dicts import find_weights

_MODULE_PARTS = regex(r"(?<![^.])_(?:modules|parameters|buffers)\.")
_SEQUENCE_BOUNDS = ("start", "stop", "step")


class Substitute(NamedTuple):
    """What is written in place of a value, and the words for it in a report."""

    value: Value
    described: str
    is_lossless: bool = False
    """Whether the program that loads the file can use it as it used the original."""


def for_instance(made: Instance) -> Substitute:
    """Choose the simplest plain value that keeps all that an object holds."""
    fields, args = made.fields, made.args
    if made.items or made.name == "collections.defaultdict":
        if not fields:
            return Substitute(made.items, "a dict")
        return Substitute(_ordered(made.items, fields), "an OrderedDict with the same attributes")
    if (made.elements and not fields) or made.name == "collections.deque":
        return Substitute(made.elements, "a list")
    if (text := as_text(made)) is not None:
        return Substitute(text, "a string")
    if described := descr(made):
        return Substitute(described[0], "a string")
    if made.name in ("builtins.range", "builtins.xrange", "builtins.slice") and len(args) == 3:
        return Substitute(dict(zip(_SEQUENCE_BOUNDS, args, strict=True)), "a dict of start, stop and step")
    if not (args or made.kwargs or made.elements) and (fields or made.state is None):
        return Substitute(fields, "a dict of its attributes")
    if not (made.kwargs or made.elements or made.state):
        return Substitute(args[0], "its value") if len(args) == 1 else Substitute(args, "a tuple of its arguments")
    return _parts(call_parts(made), made.state)


def for_config_node(node: Instance, allowance: Allowance) -> Substitute:
    """Turn a node of an OmegaConf config into its value, with its plain references followed."""
    if not omegaconf.is_interpolation(node):
        return Substitute(omegaconf.content_of(node), "its value")
    try:
        return Substitute(omegaconf.resolve(node, allowance), "the value that it refers to")
    except omegaconf.UnresolvedError:
        return Substitute(omegaconf.content_of(node), "its text, unresolved: only plain references are followed")


def for_special(tensor: SpecialTensor) -> Substitute:
    """Turn a special tensor into a dict of its parts.

    A wrapper such as DTensor never becomes its inner tensor, which is only a shard or packed data.
    """
    if tensor.kind == "wrapped" and (fields := fields_of(tensor.attributes)):
        return Substitute({"shape": tensor.shape, **fields}, "a dict of its shape and attributes")
    return _parts({"args": tensor.args}, tensor.attributes)


def _parts(parts: dict[str, Value], state: Value) -> Substitute:
    if state is not None:
        parts["state"] = state
    return Substitute(parts, f"a dict of its {' and '.join(parts)}")


def _ordered(items: dict[Value, Value], attributes: dict[Value, Value]) -> Ordered:
    ordered = Ordered(items)
    ordered.attributes = attributes or None
    return ordered


def for_array(array: Array, path: str, allowance: Allowance) -> Substitute:
    """Turn an array into nested lists, and a scalar into its one item.

    Only a scalar that Python holds exactly is lossless: code that reads an array back expects an array.
    """
    allowance.spend(prod(max(size, 1) for size in array.shape))
    values = to_numpy(array, path)
    is_lossless = array.is_scalar and values.dtype.kind in "biufU" and values.dtype.char != "g"
    if isinstance(array.data, list):
        for index, item in enumerate(array.data):
            values.reshape(-1)[index] = item
    elif values.dtype.kind in "Mm" or values.dtype.char in "gG":  # Python has no plain type for these.
        values = values.astype(str)
    return Substitute(values.tolist(), "a list" if array.shape else "a Python value", is_lossless)


class Modules:
    """Whole modules as state_dicts. A parameter that several of them share stays one tensor."""

    def __init__(self, path: str, allowance: Allowance) -> None:
        self._path, self._allowance = path, allowance
        self._detached: dict[AnyTensor, AnyTensor] = {}

    def substitute(self, module: Instance) -> Substitute:
        try:
            found = find_weights(module, "", self._path)
        except CheckpointError:
            return for_instance(module)
        weights = found.tensors
        if any(isinstance(each, SpecialTensor) and each.kind == "opaque" for each in weights.values()):
            return for_instance(module)
        taken, others = set(map(id, weights.values())), {}
        for where, value in walk(module):
            self._allowance.spend()
            if isinstance(value, (Tensor, SpecialTensor, RawStorage)) and id(value) not in taken:
                others[_MODULE_PARTS.sub("", where)] = value
        state_dict = {name: self._detach(tensor) for name, tensor in weights.items()}
        kept = ", with its other tensors in the attribute other_tensors" if others else ""
        hooks = "; its state_dict hooks were not run" if found.remarks else ""
        attributes = {"other_tensors": others} if others else {}
        return Substitute(_ordered(state_dict, attributes), f"its state_dict{kept}{hooks}")

    def _detach(self, tensor: AnyTensor) -> AnyTensor:
        return self._detached.setdefault(tensor, replace(tensor, is_parameter=False, requires_grad=False))
