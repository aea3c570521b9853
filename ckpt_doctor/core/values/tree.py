"""What a checkpoint holds, as inert Python values.

A tree is made of None, bool, int, float, complex, str, bytes, bytearray, list, tuple and dict, the tensors of
`core.tensors`, and the classes below. It can be shared, cyclic and deep: see `core.values.descent`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import DTYPES
from ckpt_doctor.core.tensors.recipes import Box, RawStorage, Shape, SpecialTensor, Tensor, row_major

Value = Any


@dataclass(frozen=True, slots=True)
class Symbol:
    """A class, function or constant that is only mentioned, such as `torch.float32`."""

    name: str


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


class Ordered(dict[Any, Any]):
    """An `OrderedDict`. That of a state_dict has `_metadata` among its attributes."""

    attributes: Value = None


@dataclass(eq=False, repr=False, slots=True)
class Members:
    """A set, in the file's order."""

    items: list[Value]
    frozen: bool = False


@dataclass(eq=False, repr=False, slots=True)
class OddKey:
    """A dict key that is unsafe to hash."""

    value: Value


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """Any other object: what would be called, and what would then be put into the result."""

    name: str
    args: tuple[Value, ...] = ()
    kwargs: dict[Value, Value] = field(default_factory=dict)
    state: Value = None
    items: dict[Value, Value] = field(default_factory=dict)
    elements: list[Value] = field(default_factory=list)
    skips_init: bool | None = None
    """Whether only the class's `__new__` is called. None where that was not recorded."""

    @property
    def fields(self) -> dict[Value, Value]:
        return fields_of(self.state)


@dataclass(eq=False, repr=False, slots=True)
class Array:
    """A numpy array or scalar whose dtype has no fields. `data` is bytes, or a list for dtype object."""

    descr: str
    """As `numpy.dtype.str` spells it: `<f8`, `|b1`, `<U3`, `|O8`, `<M8[ns]`."""
    shape: Shape
    data: bytes | list[Value]
    fortran: bool = False
    is_scalar: bool = False
    module: str = ""
    """The module of the function that rebuilds it, which numpy 2 renamed. Empty where that was not recorded."""

    def as_tensor(self, path: str) -> Tensor | None:
        """Give the same numbers as a tensor, or None if torch has no such dtype."""
        dtype = NUMPY_CODES.get(self.descr[1:])
        if dtype is None or not isinstance(self.data, bytes):
            return None
        storage = Storage.holding(self.data, path)
        storage.big_endian = self.descr[0] == ">"
        strides = row_major(self.shape[::-1])[::-1] if self.fortran else row_major(self.shape)
        return Tensor(dtype, self.shape, (Box(storage, 0, self.shape, strides, (0,) * len(self.shape)),), dtype)


NUMPY_CODES = {"b1": DTYPES["bool"]} | {
    f"{kind[0]}{size}": DTYPES[f"{kind}{size * 8}"]
    for kind, sizes in {"int": (1, 2, 4, 8), "uint": (1, 2, 4, 8), "float": (2, 4, 8), "complex": (8, 16)}.items()
    for size in sizes
}


def safe_to_hash(key: Any, most_parts: int = 64, accepts: Callable[[Any], bool] | None = None) -> bool:
    """Whether a value can be a key, and `accepts` holds for each thing in it that is no tuple.

    Hashing a deep tuple crashes CPython, and one that shares its parts can take forever.
    """
    parts = [key]
    for part in parts:
        if isinstance(part, tuple):
            if len(parts) + len(part) > most_parts:
                return False
            parts.extend(part)
        elif type(part).__hash__ is None or (accepts is not None and not accepts(part)):
            return False
    return True


def as_key(key: Value) -> Value:
    """Give a value as it is if it is safe to hash, and else wrapped in an `OddKey`."""
    return key if safe_to_hash(key) else OddKey(key)


def fields_of(state: Value) -> dict[Value, Value]:
    """The attributes in a pickled state, which is a dict or a pair of `__dict__` and slots."""
    if isinstance(state, dict):
        return state
    if isinstance(state, tuple) and len(state) == 2 and all(p is None or isinstance(p, dict) for p in state):
        return {**(state[0] or {}), **(state[1] or {})}
    return {}


def key_text(key: Value) -> str:
    """A dict key as one part of a dotted path."""
    if isinstance(key, str):
        return key
    if key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() < 256):
        return str(key)
    if isinstance(key, bytes):
        return key.decode("utf-8", "backslashreplace")
    if isinstance(key, tuple):
        return f"({', '.join(map(key_text, key))})"
    return key.name if isinstance(key, (Symbol, Instance)) else f"<{type(key).__name__}>"


def children(value: Value) -> Iterator[tuple[Value, Value]]:
    """What a value directly holds, each with its key, index or attribute name."""
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, (list, tuple)) and not isinstance(value, RawStorage):
        yield from enumerate(value)
    elif isinstance(value, Members):
        yield from enumerate(value.items)
    elif isinstance(value, Array) and isinstance(value.data, list):
        yield from enumerate(value.data)
    elif isinstance(value, Instance):
        yield from value.items.items()
        yield from enumerate(value.elements)
        yield from ((f"args.{i}", arg) for i, arg in enumerate(value.args))
        yield from value.kwargs.items()
        if fields := value.fields:
            yield from fields.items()
        elif value.state is not None:
            yield "state", value.state
    elif isinstance(value, SpecialTensor):
        yield from ((f"args.{i}", arg) for i, arg in enumerate(value.args))
        yield from fields_of(value.attributes).items()


_LEAVES = frozenset({type(None), bool, int, float, str, bytes, Symbol, Size})


def walk(root: Value) -> Iterator[tuple[str, Value]]:
    """Every value with its dotted path, in the file's order. A shared container is entered once."""
    seen = {id(root)}
    stack = [("", children(root))]
    yield "", root
    while stack:
        prefix, rest = stack[-1]
        for key, value in rest:
            # Paths are for messages. Uncut, a long key above many values would take their product in memory.
            path = prefix + key_text(key)[:500]
            yield path, value
            if type(value) not in _LEAVES and not isinstance(value, Tensor) and id(value) not in seen:
                seen.add(id(value))
                stack.append((f"{path[-1000:]}.", children(value)))
                break
        else:
            stack.pop()
