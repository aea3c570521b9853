"""A tree of values as the JSON of the state format: a flat table, so that it can be shared, cyclic and deep."""

import json
import math
import struct
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckpt_doctor.analyzer.checks.secrets import is_secret
from ckpt_doctor.analyzer.sanitizer import REDACTED
from ckpt_doctor.converters.saved_state.storages import StateStorages
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.dtypes import UINT8
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor, row_major
from ckpt_doctor.core.tensors.views import buffer_of, view_of, whole_storage
from ckpt_doctor.core.values.tree import Array, Instance, Members, OddKey, Ordered, Size, Symbol, Value, key_text

Json = Any
_SURROGATE = regex("[\ud800-\udfff]")
_LONGEST_INLINE = 200


class TreeEncoder:
    def __init__(self, root: Value, storages: StateStorages, path: str) -> None:
        self.redacted: list[str] = []
        self._storages, self._path = storages, path
        self._numbers: dict[int, int] = {}
        self._found: list[tuple[Value, str]] = []
        self._root = self._value(root, "", "")
        # Describing an object finds those that it holds, so the list grows under this loop.
        self._objects = [self._object(value, where) for value, where in self._found]

    def json(self) -> bytes:
        """Give the whole document, with a line for each object and storage."""

        def lines(rows: list[Json]) -> str:
            return "[" + ",".join(f"\n  {json.dumps(row, allow_nan=False)}" for row in rows) + "]"

        tables = f'"objects": {lines(self._objects)},\n "storages": {lines(self._storages.entries)}'
        return f'{{"root": {json.dumps(self._root)},\n {tables}}}\n'.encode()

    def _value(self, value: Value, above: str, key: Value) -> Json:
        """Give a small value inline, and any other as a reference into the table."""
        if isinstance(value, OddKey):
            value = value.value
        if value is None or (isinstance(value, int) and abs(value) < 1 << 53):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if id(value) not in self._numbers:
            where = ".".join(filter(None, (above[-200:], key_text(key)[:200])))
            if is_secret(key, value):
                self.redacted.append(where)
                return REDACTED
            if isinstance(value, str) and len(value) <= _LONGEST_INLINE and not _SURROGATE.search(value):
                return value
            self._numbers[id(value)] = len(self._found)
            self._found.append((value, where))
        return {"ref": self._numbers[id(value)]}

    def _items(self, values: Iterable[Value], where: str) -> list[Json]:
        return [self._value(value, where, index) for index, value in enumerate(values)]

    def _pairs(self, mapping: dict[Value, Value], where: str) -> list[Json]:
        return [[self._value(key, where, ""), self._value(value, where, key)] for key, value in mapping.items()]

    def _object(self, value: Value, where: str) -> Json:
        match value:
            case Tensor():
                return {"type": "tensor", **self._dense(value, where), **self._described(value, where)}
            case SpecialTensor():
                call = {"kind": value.kind, "function": value.function, "args": self._items(value.args, where)}
                return {"type": "special-tensor", **call, **self._described(value, where)}
            case RawStorage(_, dtype, _, length):
                number = self._storages.number(buffer_of(value), _label(where), dtype, (length,))
                return {"type": "storage", "dtype": dtype.name, "storage": number}
            case Array():
                return self._array(value, where)
            case Instance():
                return self._instance(value, where)
            case Ordered():
                attributes = self._value(value.attributes, where, "")
                return {"type": "ordered-dict", "items": self._pairs(value, where), "attributes": attributes}
            case dict():
                return {"type": "dict", "items": self._pairs(value, where)}
            case Size():
                return {"type": "size", "items": self._items(value, where)}
            case list() | tuple():
                return {"type": type(value).__name__, "items": self._items(value, where)}
            case Members():
                return {"type": "frozenset" if value.frozen else "set", "items": self._items(value.items, where)}
            case Symbol(name):
                return {"type": "symbol", "name": name}
            case complex():
                return {"type": "complex", "items": self._items((value.real, value.imag), where)}
            case int():
                return {"type": "int", "hex": hex(value)}
            case str():
                return {"type": "str", "base64": _base64(value.encode("utf-8", "surrogatepass"))}
        return {"type": type(value).__name__, "base64": _base64(value)}

    def _dense(self, tensor: Tensor, where: str) -> Json:
        view = view_of(tensor)
        shape = tensor.shape if view.strides == row_major(tensor.shape) else (tensor.numel,)
        number = self._storages.number(view.buffer, _label(where), tensor.dtype, shape)
        return {
            "storage": number,
            "offset": view.offset,
            "strides": view.strides,
            **_unless_empty(conj=view.conj, neg=view.neg),
        }

    def _described(self, tensor: AnyTensor, where: str) -> Json:
        flags = _unless_empty(
            requires_grad=tensor.requires_grad, parameter=tensor.is_parameter, subclass=tensor.subclass
        )
        attributes = _unless_empty(attributes=self._value(tensor.attributes, where, ""))
        return {"dtype": tensor.dtype.name, "shape": tensor.shape, **flags, **attributes}

    def _array(self, array: Array, where: str) -> Json:
        described = {"type": "array", "descr": array.descr, "shape": array.shape}
        described |= _unless_empty(fortran=array.fortran, scalar=array.is_scalar, module=array.module)
        if isinstance(array.data, list):
            return {**described, "items": self._items(array.data, where)}
        if array.is_scalar:
            return {**described, "base64": _base64(array.data)}
        storage = Storage.holding(array.data, self._path)
        storage.crc = crc32(array.data)
        numbers = None if array.fortran or array.descr[0] == ">" else array.as_tensor(self._path)
        dtype = numbers.dtype if numbers else UINT8
        return {
            **described,
            "storage": self._storages.number(whole_storage(storage), _label(where), dtype, array.shape),
        }

    def _instance(self, made: Instance, where: str) -> Json:
        parts = _unless_empty(
            args=self._items(made.args, where),
            kwargs=self._pairs(made.kwargs, where),
            items=self._pairs(made.items, where),
            elements=self._items(made.elements, where),
        )
        if made.skips_init is not None:
            parts["skips_init"] = made.skips_init
        return {"type": "object", "class": made.name, **parts, "state": self._value(made.state, where, "")}


def _unless_empty(**fields: Json) -> Json:
    """Keep the fields that differ from their empty default."""
    return {name: value for name, value in fields.items() if value}


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _label(where: str) -> str:
    return _SURROGATE.sub("?", where)  # A safetensors header cannot hold one.
