"""The table of objects in a saved state, as values. A malformed one raises ValueError, TypeError or LookupError."""

import struct
from base64 import b64decode
from math import prod
from typing import Any

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import DTYPES, UINT8
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, is_shape
from ckpt_doctor.core.values.descent import PENDING, Descent, descend
from ckpt_doctor.core.values.tree import Array, Instance, Members, Ordered, Size, Symbol, Value, as_key
from ckpt_doctor.loaders.formats.torch.tensor_calls import view

Json = Any


class TreeDecoder:
    """Makes the values of a table of objects.

    First every object is made empty, then the tuples around them, and then they are filled: so cycles close.
    """

    def __init__(self, objects: list[Json], storages: list[Storage], path: str) -> None:
        self._objects, self._storages, self._path = objects, dict(enumerate(storages)), path
        self._made = {number: self._empty(entry) for number, entry in enumerate(objects)}

    def root(self, reference: Json) -> Value:
        for number in self._made:
            if self._made[number] is PENDING:
                descend(self._tuple(number), self._path)
        for number, entry in enumerate(self._objects):
            self._fill(self._made[number], entry)
        return self._value(reference)

    def _value(self, written: Json) -> Value:
        match written:
            case None | int() | float() | str():
                return written
            case {"ref": int(number)}:
                return self._made[number]
            case {"float": str(bits)} if len(data := bytes.fromhex(bits)) == 8:
                return struct.unpack(">d", data)[0]
        raise ValueError("a malformed value")

    def _items(self, written: Json) -> list[Value]:
        return list(map(self._value, written))

    def _pairs(self, written: Json) -> dict[Value, Value]:
        return {as_key(self._value(key)): self._value(value) for key, value in written}

    def _empty(self, entry: Json) -> Value:
        match entry:
            case {"type": "tensor" | "special-tensor"}:
                return self._tensor(entry)
            case {"type": "dict" | "ordered-dict" as kind}:
                return {} if kind == "dict" else Ordered()
            case {"type": "list"}:
                return []
            case {"type": "tuple" | "size" | "complex"}:
                return PENDING
            case {"type": "set" | "frozenset" as kind}:
                return Members([], kind == "frozenset")
            case {"type": "object", "class": str(name)}:
                skips_init = entry.get("skips_init")
                return Instance(name, skips_init=skips_init if isinstance(skips_init, bool) else None)
            case {"type": "symbol", "name": str(name)}:
                return Symbol(name)
            case {"type": "int", "hex": str(digits)}:
                return int(digits, 16)
            case {"type": "bytes" | "bytearray" as kind, "base64": str(text)}:
                return (bytes if kind == "bytes" else bytearray)(b64decode(text, validate=True))
            case {"type": "str", "base64": str(text)}:
                return b64decode(text, validate=True).decode("utf-8", "surrogatepass")
            case {"type": "storage", "dtype": name, "storage": number}:
                storage, dtype = self._storages[number], DTYPES[name]
                return RawStorage(storage, dtype, 0, storage.size // dtype.size)
            case {"type": "array", "descr": str(descr), "shape": shape} if is_shape(shape) and len(descr) > 2:
                fortran, is_scalar = entry.get("fortran") is True, entry.get("scalar") is True
                data = self._array_data(entry)
                return Array(descr, tuple(shape), data, fortran, is_scalar, str(entry.get("module", "")))
        raise ValueError("an object of no known type")

    def _tensor(self, entry: Json) -> AnyTensor:
        dtype, shape = DTYPES[entry["dtype"]], entry["shape"]
        tensor: AnyTensor
        match entry:
            case {"type": "tensor", "storage": number, "offset": offset, "strides": strides}:
                raw = RawStorage(self._storages[number], UINT8, 0, self._storages[number].size)
                tensor = view(self._path, raw, offset, shape, strides, dtype=dtype, signs=entry)
            case {"kind": str(kind), "function": str(function)} if is_shape(shape):
                tensor = SpecialTensor(dtype, tuple(shape), kind, function)
            case _:
                raise ValueError("a malformed tensor")
        tensor.requires_grad, tensor.is_parameter = entry.get("requires_grad") is True, entry.get("parameter") is True
        tensor.subclass = str(entry["subclass"]) if "subclass" in entry else None
        return tensor

    def _array_data(self, entry: Json) -> bytes | list[Value]:
        if "items" in entry and len(entry["items"]) == prod(entry["shape"]):
            return []
        if "base64" in entry:
            return b64decode(entry["base64"], validate=True)
        data = bytearray()
        self._storages[entry["storage"]].verify(data.extend)
        return bytes(data)

    def _tuple(self, number: int) -> Descent[None]:
        entry = self._objects[number]
        for item in entry["items"]:
            if self._value(item) is PENDING:
                yield self._tuple(item["ref"])
        match entry["type"], self._items(entry["items"]):
            case "tuple", items:
                self._made[number] = tuple(items)
            case "size", items if all(type(size) is int for size in items):
                self._made[number] = Size(items)
            case "complex", [float(real), float(imaginary)]:
                self._made[number] = complex(real, imaginary)
            case _:
                raise ValueError("a malformed size or complex number")

    def _fill(self, made: Value, entry: Json) -> None:
        match made:
            case dict():
                made.update(self._pairs(entry["items"]))
            case list(items) | Members(items) | Array(data=list(items)):
                items += self._items(entry["items"])
            case Instance():
                made.args = tuple(self._items(entry.get("args", ())))
                made.kwargs = self._pairs(entry.get("kwargs", ()))
                made.items = self._pairs(entry.get("items", ()))
                made.elements = self._items(entry.get("elements", ()))
                made.state = self._value(entry["state"])
            case SpecialTensor():
                made.args = tuple(self._items(entry["args"]))
        if isinstance(made, Ordered | AnyTensor):
            made.attributes = self._value(entry.get("attributes"))
