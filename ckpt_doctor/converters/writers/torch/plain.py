"""A tree reduced to what one torch release loads with no allowlist, and what had to change."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.analyzer.safety.releases import RELEASES, Release
from ckpt_doctor.converters.writers.torch.substitutes import (
    Modules,
    Substitute,
    for_array,
    for_config_node,
    for_instance,
    for_special,
)
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, RawStorage, SpecialTensor, Tensor
from ckpt_doctor.core.text import fold_numbers
from ckpt_doctor.core.values import omegaconf
from ckpt_doctor.core.values.descent import Allowance, Descent, Rewriter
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
    key_text,
    safe_to_hash,
)
from ckpt_doctor.loaders.layouts.flattening import is_module
from ckpt_doctor.pickles.writer import fits_long1

_ALWAYS_PLAIN = frozenset({type(None), bool, float, str})
_LISTED_KEY = "the same state with a list in place of its array"
_SPARSE = "torch._utils._rebuild_sparse_tensor"
_TENSOR_PROPERTIES = frozenset({"data", "device", "dtype", "grad", "layout", "name", "requires_grad", "shape", "T"})


class Alteration(NamedTuple):
    """One line of the report on a rewritten file."""

    text: str
    is_lossless: bool
    """Whether the program that loads the file can use the new value as it used the old one."""


def make_plain(root: Value, release: Release, path: str) -> tuple[Value, list[Alteration]]:
    """Make a new tree, shared and cyclic as the old one is, and list its changes. Refuses a dtype the release lacks."""
    reducer = _Reducer(release, path)
    plain = reducer.rewrite(root)
    changes = [
        Alteration(f"{label or 'the whole file'}: {change.text}", change.is_lossless)
        for change, places in reducer.changes.items()
        for label in fold_numbers(places)
    ]
    return plain, changes


class _Reducer(Rewriter):
    leaves = tuple(_ALWAYS_PLAIN)

    def __init__(self, release: Release, path: str) -> None:
        super().__init__(path)
        self.changes: dict[Alteration, list[str]] = {}
        self._release = release
        self._allowance = Allowance(path)
        self._modules = Modules(path, self._allowance)
        self._place: tuple[str, Value] = "", ""
        """The dotted path above the value that is visited next, and its key there."""

    def at_once(self, value: Value) -> Value:
        return value if type(value) is int and fits_long1(value) else super().at_once(value)

    def _each_named(self, named: Iterable[tuple[Value, Value]], above: str) -> Descent[list[Value]]:
        """Rewrite values that come with their keys, so that a change can say where it was made."""

        def values() -> Iterator[Value]:
            for key, value in named:
                self._place = above, key
                yield value

        return self.each(values())

    def _changed(self, where: str, what: str, is_lossless: bool = False) -> None:
        self.changes.setdefault(Alteration(what, is_lossless), []).append(where)

    def visit(self, value: Value) -> Descent[Value]:
        above, key = self._place
        where = ".".join(filter(None, (above[-500:], key_text(key)[:500])))
        replaced = []
        while (substitute := self._substitute(value)) is not None:
            self._changed(where, f"{_name(value)} became {substitute.described}", substitute.is_lossless)
            replaced.append(value)
            value = substitute.value
            if id(value) in self.results:
                return self.results[id(value)]
            if len(replaced) > 100:  # A forged object can be its own argument.
                value = _name(value)
        if isinstance(value, (list, dict)):
            # Recorded before its contents, since they may refer back to it, or to an object that it stands for.
            plain = type(value)()
            for original in (*replaced, value):
                self.record(original, plain)
            return (yield from self._fill(plain, value, where))
        return (yield from self._rebuild(value, where))

    def _substitute(self, value: Value) -> Substitute | None:
        """Choose what replaces a value that the release would refuse. What it holds is looked at later."""
        allows = self._release.allows
        match value:
            case int() if not fits_long1(value):
                return Substitute(hex(value), "a hexadecimal string")
            case bytes() | bytearray() if not allows("builtins.bytearray"):
                return Substitute(value.decode("latin-1"), "a Latin-1 string")
            case complex() if not allows("builtins.complex"):
                return Substitute((value.real, value.imag), "a pair of floats")
            case Members() if not (allows("builtins.set") and all(map(_stays_hashable, value.items))):
                return Substitute(value.items, "a list")
            case Members(frozen=True):
                return Substitute(Members(value.items), "a set")
            case Symbol(name) if name not in self._release.defaults:
                return Substitute(name, "its name")
            case ("MT19937", Array() as key, *rest) if type(value) is tuple:
                # numpy's `set_state` takes a list in any release, and Trainer calls it on resuming.
                words = for_array(key, self.path, self._allowance).value
                return Substitute(("MT19937", words, *rest), _LISTED_KEY, is_lossless=True)
            case {"bit_generator": "MT19937", "state": {"key": Array() as key} as state} if type(value) is dict:
                words = for_array(key, self.path, self._allowance).value
                return Substitute(value | {"state": state | {"key": words}}, _LISTED_KEY, is_lossless=True)
            case Array():
                tensor = None if value.is_scalar else value.as_tensor(self.path)
                if tensor is not None and allows(f"torch.{tensor.dtype}"):
                    return Substitute(tensor, "a tensor")
                return for_array(value, self.path, self._allowance)
            case SpecialTensor() if value.kind != "sparse" and (value.kind == "wrapped" or not self._rebuilds(value)):
                return for_special(value)
            case Instance() if omegaconf.is_node(value):
                return for_config_node(value, self._allowance)
            case Instance() if not (is_torch_constant(value) or is_counter(value)):
                return self._modules.substitute(value) if is_module(value) else for_instance(value)
        return None

    def _rebuilds(self, tensor: SpecialTensor) -> bool:
        return tensor.kind != "opaque" and self._release.allows(tensor.function)

    def _fill(self, plain: Value, value: list[Value] | dict[Value, Value], where: str) -> Descent[Value]:
        if isinstance(value, list):
            plain += yield from self._each_named(enumerate(value), where)
            return plain
        keys = yield from self._keys(value, where)
        plain.update(
            zip(keys, (yield from self._each_named(zip(keys, value.values(), strict=True), where)), strict=True)
        )
        if isinstance(value, Ordered):
            plain.attributes = yield from self._attributes(fields_of(value.attributes), where)
        return plain

    def _keys(self, mapping: dict[Value, Value], where: str) -> Descent[list[Value]]:
        """Rewrite a dict's keys. One that becomes unhashable, or equal to another, is replaced by a unique string."""
        keys: list[Value] = list(mapping)
        if _ALWAYS_PLAIN.issuperset(map(type, keys)):
            return keys
        keys, taken = [], set(keys)
        for key in mapping:
            original = key.value if isinstance(key, OddKey) else key
            [plain] = yield from self._each_named([(key, original)], where)
            if isinstance(plain, (list, dict, Members)):
                plain = tuple(plain.items if isinstance(plain, Members) else _contents(plain))
                self._changed(where, f"a key that is {_name(original)} became a tuple")
            if not _stays_hashable(plain) or (plain in taken and plain is not key and plain != key):
                plain = f"{key_text(key)[:500]} #{len(keys)}"
                while plain in taken:
                    plain += "'"
                self._changed(where, f"a key that is {_name(original)} became a string")
            taken.add(plain)
            keys.append(plain)
        return keys

    def _attributes(self, fields: dict[Value, Value], where: str) -> Descent[Value]:
        return (yield from self._fill({}, {key_text(name): each for name, each in fields.items()}, where)) or None

    def _rebuild(self, value: Value, where: str) -> Descent[Value]:
        match value:
            case Tensor() | SpecialTensor():
                return (yield from self._tensor(value, where))
            case tuple() if not isinstance(value, (Size, RawStorage)):
                return tuple((yield from self._each_named(enumerate(value), where)))
            case Members():
                return Members((yield from self._each_named(enumerate(value.items), where)))
            case Instance():
                return Instance(value.name, tuple((yield from self._each_named((("", a) for a in value.args), where))))
        return value

    def _tensor(self, tensor: AnyTensor, where: str) -> Descent[AnyTensor]:
        self._require(tensor.dtype, where)
        fields = fields_of(tensor.attributes)
        if tensor.attributes and not fields:
            fields = {"state": tensor.attributes}
        if tensor.subclass:
            self._changed(where, f"{tensor.subclass} became a plain tensor")
            # Setting one of these on a plain tensor would fail, or replace its values.
            fields = {f"saved_{name}" if name in _TENSOR_PROPERTIES else name: each for name, each in fields.items()}
        plain = replace(tensor, subclass=None, attributes=(yield from self._attributes(fields, where)))
        if isinstance(plain, SpecialTensor):
            plain.args = tuple((yield from self._each_named(enumerate(plain.args), where)))
            plain.function = _SPARSE if plain.kind == "sparse" else plain.function
        return plain

    def _require(self, dtype: DType, where: str) -> None:
        name = f"torch.{dtype}"
        if not self._release.allows(name):
            message = f"{where or 'the tensor'} has dtype {dtype}, which torch {self._release.name} does not load"
            first = next(release.name for release in RELEASES if release.allows(name))
            raise refusal(Code.UNSUPPORTED_TENSOR, self.path, message, f"choose a release that does: --torch {first}")


def _contents(container: list[Value] | dict[Value, Value]) -> Iterable[Value]:
    return container.items() if isinstance(container, dict) else container


def _stays_hashable(value: Value) -> bool:
    """Whether a value can be a key, or be in a set, as it is and once it is loaded."""
    return safe_to_hash(value, accepts=_loads_hashable)


def _loads_hashable(value: Value) -> bool:
    if isinstance(value, Instance):
        return is_torch_constant(value)
    return value is None or isinstance(value, (int, float, complex, str, bytes, Symbol, Tensor))


def _name(value: Value) -> str:
    match value:
        case Instance(name) | Symbol(name):
            return name[:200]
        case Array():
            return f"a numpy {'scalar' if value.is_scalar else 'array'}"
        case Members():
            return "a frozenset" if value.frozen else "a set"
        case SpecialTensor():
            return (value.subclass or value.function)[:200]
        case ("MT19937", *_) | {"bit_generator": "MT19937"}:
            return "a numpy RNG state"
        case int():
            return "a huge int"
    return f"a {type(value).__name__} value"
