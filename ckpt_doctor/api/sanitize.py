"""Live objects as JSON-ready values. Tensors and arrays are told by their methods, so torch is never imported."""

import dataclasses
import datetime
import enum
import os
from collections import deque
from collections.abc import Mapping, Set
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ckpt_doctor.analyzer.sanitizer import sanitized
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.values.tree import Instance, Symbol, Value


def sanitize(obj: Any, *, in_place: bool = False) -> Any:
    """A copy of `obj` that is strict JSON: numbers for tensors, None for NaN, secrets redacted.

    A dataclass such as `TrainerState` gives a dict of exactly its fields, so `json.dumps(sanitize(state))` is a
    `trainer_state.json`.

    With `in_place`, a dataclass, dict or list is itself changed and returned, and keeps whatever `json.dumps` accepts
    (NaN and secrets too): `sanitize(trainer.state, in_place=True).save_to_json(path)`.
    """
    is_dataclass = dataclasses.is_dataclass(obj) and not isinstance(obj, type)
    if in_place and not (is_dataclass or isinstance(obj, (dict, list))):
        raise misuse("in_place", f"a {type(obj).__name__} cannot be changed in place", "use the copy that is returned")
    plain = sanitized(_fields(obj) if is_dataclass else obj, type(obj).__name__, opened=_opened, strict=not in_place)
    if not in_place:
        return plain
    if is_dataclass:
        for name, value in plain.items():
            setattr(obj, name, value)
    elif isinstance(obj, dict):
        obj.clear()
        obj.update(plain)
    else:
        obj[:] = plain
    return obj


def _fields(obj: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(obj):
        return {field.name: getattr(obj, field.name, None) for field in dataclasses.fields(obj)}
    return dict(getattr(obj, "__dict__", {}))


def _opened(obj: Any) -> Value:
    if isinstance(obj, enum.Enum):
        return _opened(obj.value)
    if isinstance(obj, (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)):
        return Symbol(_name(obj))
    if hasattr(type(obj), "tolist"):
        return _numbers(obj)
    if obj is None or isinstance(obj, (bool, int, float, complex, str, bytes, bytearray, list, tuple, dict)):
        return obj
    if isinstance(obj, Mapping):
        return dict(obj)
    if isinstance(obj, Set):
        return sorted(obj, key=lambda item: (0, item, "") if isinstance(item, (int, float)) else (1, 0, repr(item)))
    if isinstance(obj, (deque, range)):
        return list(obj)
    if isinstance(obj, os.PathLike):
        return os.fspath(obj)
    if isinstance(obj, (datetime.date, datetime.time)):
        return obj.isoformat()
    fields = _fields(obj)
    # An object that shows no fields, such as a dtype or a device, is best told by how it prints.
    return Instance(_name(type(obj)), state=fields) if fields or hasattr(obj, "__dict__") else str(obj)


def _numbers(obj: Any) -> Value:
    try:
        plain = obj.tolist()
    except (RuntimeError, TypeError):  # A meta, sparse or sharded tensor has no list of values.
        return Instance(_name(type(obj)), state={"shape": tuple(getattr(obj, "shape", ()))})
    return float(plain) if type(plain) is type(obj) else _opened(plain)  # numpy's longdouble gives itself.


def _name(named: Any) -> str:
    return ".".join(filter(None, [getattr(named, "__module__", ""), getattr(named, "__qualname__", named.__name__)]))
