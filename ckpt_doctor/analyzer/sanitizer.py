"""Any tree of values as strict JSON."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from ckpt_doctor.analyzer.checks.secrets import is_secret
from ckpt_doctor.core.tensors.recipes import RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.values.descent import Allowance, Descent, descend
from ckpt_doctor.core.values.objects import as_text, call_parts
from ckpt_doctor.core.values.tree import Array, Instance, Members, OddKey, Symbol, Value, key_text
from ckpt_doctor.frameworks.trainer.folder import enum_value
from ckpt_doctor.loaders.trainer.fields import TOKENS, is_number
from ckpt_doctor.loaders.trainer.literals import unwrapped

REDACTED = "<redacted>"
_CLASS = "__class__"
_SCALARS = frozenset({type(None), bool, int, float, str})
_LONGEST_INT_BITS = 14_000  # Python refuses to print more than 4,300 digits.


def sanitized(root: Value, path: str, *, opened: Callable[[Any], Value] | None = None, strict: bool = True) -> Any:
    """Make a copy of a tree that `json.dumps` takes, with shared values repeated.

    `opened` turns a live object into inert values, one level at a time. Without `strict`, whatever Python's `json`
    can write stays as it is: NaN, secrets, and strings that spell a tensor.
    """
    return descend(_Sanitizer(path, opened or (lambda value: value), strict).visit(root), path)


class _Sanitizer:
    def __init__(self, path: str, opened: Callable[[Any], Value], strict: bool) -> None:
        self._path, self._opened, self._strict = path, opened, strict
        self._allowance = Allowance(path)
        self._enclosing: set[int] = set()

    def visit(self, original: Value) -> Descent[Any]:
        if id(original) in self._enclosing:
            return "<cycle>"
        self._enclosing.add(id(original))
        result = yield from self._plain(self._opened(original))
        self._enclosing.remove(id(original))
        return result

    def _plain(self, value: Value) -> Descent[Any]:
        value = self._numbers(value) if isinstance(value, (Tensor, Array)) else simplified(value)
        if self._strict and isinstance(value, str):
            value = unwrapped(value)
        if isinstance(value, dict):
            return (yield from self._object(value.items()))
        if isinstance(value, (list, tuple)):
            self._allowance.spend(len(value))
            if self._takes_as_table(value):
                return list(map(dict, value))
            items = []
            for item in value:
                items.append((yield from self._member(None, item)))
            return items
        return self._scalar(None, value)

    def _takes_as_table(self, rows: Sequence[Value]) -> bool:
        """Whether the rows need no change. They are counted first, since one large row can be repeated without end."""
        if set(map(type, rows)) != {dict} or sum(map(len, rows)) > self._allowance.left:
            return False
        if not _hold_finite_numbers(rows):
            return False
        self._allowance.spend(sum(map(len, rows)) + sum(map(len, chain.from_iterable(rows))) // 100)
        return True

    def _member(self, key: Value, value: Value) -> Descent[Any]:
        if type(value) in _SCALARS and not (type(value) is str and value.endswith(")")):
            return self._scalar(key, value)
        plain = yield self.visit(value)
        return self._scalar(key, plain) if isinstance(plain, str) else plain

    def _object(self, items: Iterable[tuple[Value, Value]]) -> Descent[dict[str, Any]]:
        result: dict[str, Any] = {}
        for key, value in items:
            name = key if type(key) is str else key_text(simplified(self._opened(key)))
            self._allowance.spend(1 + len(name) // 100)
            plain = yield from self._member(name, value)
            if name == TOKENS and isinstance(plain, list) and all(map(is_number, plain)):
                plain = sum(plain)  # One count per rank.
            result[name if name not in result else f"{name} ({len(result)})"] = plain
        return result

    def _scalar(self, key: Value, value: Any) -> Any:
        if isinstance(value, str):
            self._allowance.spend(len(value) // 100)
            return REDACTED if self._strict and is_secret(key, value) else str.__str__(value)
        if isinstance(value, float) and self._strict and not math.isfinite(value):
            return None
        return hex(value) if isinstance(value, int) and value.bit_length() > _LONGEST_INT_BITS else value

    def _numbers(self, value: Tensor | Array) -> Value:
        import numpy as np

        from ckpt_doctor.core.tensors.reading import read_array

        self._allowance.spend(math.prod(max(size, 1) for size in value.shape))
        if isinstance(value, Array) and isinstance(value.data, list):
            return value.data if value.shape else value.data[0]
        if (
            isinstance(value, Array)
            and re.fullmatch(r"[<>]U[1-9][0-9]*", value.descr)
            and isinstance(value.data, bytes)
        ):
            width, codec = 4 * int(value.descr[2:]), "utf-32-be" if value.descr[0] == ">" else "utf-32-le"
            parts = (value.data[start : start + width] for start in range(0, len(value.data), width))
            texts = [part.decode(codec, "replace").rstrip("\0") for part in parts]
            return texts if value.shape else texts[0]
        tensor = value.as_tensor(self._path) if isinstance(value, Array) else value
        if tensor is None or not tensor.dtype.has_numbers or len(tensor.shape) > 32:
            return {_CLASS: type(value).__name__, "shape": list(value.shape)}
        return simplified(np.asarray(read_array(tensor)).tolist())


def _hold_finite_numbers(rows: Sequence[dict[Value, Value]]) -> bool:
    """Whether each row maps names to finite numbers, as in nearly every training log. It checks in bulk."""
    if set(map(type, chain.from_iterable(rows))) != {str}:
        return False
    if not set(map(type, chain.from_iterable(map(dict.values, rows)))) <= {int, float}:
        return False
    try:
        return all(map(math.isfinite, chain.from_iterable(map(dict.values, rows))))
    except OverflowError:
        return False


def simplified(value: Value) -> Value:
    """Turn a value into a dict, a sequence or a scalar, whose members may still be anything."""
    match enum_value(value):
        case Instance("torch.device", [str(kind), int(index)]):
            return f"{kind}:{key_text(index)}"
        case Instance() as instance:
            return _described(instance)
        case Symbol(name):
            return name
        case Members(items):
            return items
        case OddKey():
            return "<key>"
        case bytes() | bytearray() as data:
            return data.decode("utf-8", "backslashreplace")
        case complex() as number:
            return [number.real, number.imag]
        case SpecialTensor() as tensor:
            return {_CLASS: f"{tensor.kind} tensor", "shape": list(tensor.shape)}
        case RawStorage() as storage:
            return {_CLASS: "storage", "shape": [storage.length]}
        case plain:
            return plain


def _described(instance: Instance) -> Value:
    if (text := as_text(instance)) is not None:
        return text
    fields = instance.fields
    if not fields and (instance.items or instance.elements):
        return instance.items or instance.elements  # A subclass of dict or list.
    if not fields and instance.state is not None:
        fields = {"state": instance.state}
    return {_CLASS: instance.name, **call_parts(instance), **fields}
