"""A torch file that keeps objects such as DeepSpeed's `LossScaler`, and so needs its allowlist.

It names only known classes, used as they are normally pickled. The judge of that is the one that `scan` asks.
"""

from collections.abc import Mapping, Set
from pathlib import PurePosixPath

from ckpt_doctor.analyzer.safety.aliases import as_torch_spells
from ckpt_doctor.analyzer.safety.calls import GETATTR
from ckpt_doctor.analyzer.safety.releases import RELEASES
from ckpt_doctor.analyzer.safety.risk.assessment import Assessment
from ckpt_doctor.converters.writers.torch.pickler import Pickler, call_of, global_named
from ckpt_doctor.converters.writers.torch.zip import TorchZip
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import SpecialTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.descent import Descent, collector_paused
from ckpt_doctor.core.values.tree import Array, Instance, OddKey, Symbol, Value
from ckpt_doctor.pickles.nodes import Call, Global, Node
from ckpt_doctor.pickles.reader import read_pickle
from ckpt_doctor.pickles.writer import write_pickle

_NEWEST = RELEASES[-1]
_PYTHON2_MODULES = {"builtins": "__builtin__", "copyreg": "copy_reg"}
_DESCR = regex(r"(?P<order>[<>|])(?P<kind>[biufcOSUV])(?P<count>[0-9]{1,9})")
_NUMPY_FLAGS = {"O": 63, "U": 8}


class PickledTree:
    """A tree of values as a pickle and its storages. `path` is the input, for messages."""

    reduced: list[str]
    """The classes and functions that were not written. Their objects became plain data."""

    def __init__(self, root: Value, path: str) -> None:
        barred: set[Global] = set()
        with collector_paused():
            while True:
                self._pickler = _ObjectPickler(path, barred)
                self._pickle = write_pickle(self._pickler.rewrite(root), path)
                risky = _risky_names(self._pickle, path)
                if not risky:
                    break
                if risky <= barred:
                    raise _refusal(path, sorted(map(str, risky)))
                # `getattr` is blamed for what it fetches, and may be harmless once that is gone.
                barred |= (risky - barred - {GETATTR}) or risky
        self.reduced = list(self._pickler.reduced)
        self._labels = self._pickler.labels(root)

    @classmethod
    def exactly(cls, root: Value, path: str) -> "PickledTree":
        """The pickled tree, or a refusal if any of it would have to change."""
        pickled = cls(root, path)
        if pickled.reduced:
            raise _refusal(path, pickled.reduced)
        return pickled

    def file(self, name: str, replacing: Mapping[Tensor, Tensor] | None = None) -> TorchZip:
        """The torch file. Ranks can share one pickle: `replacing` swaps tensors that fill a storage of their own."""
        storages = self._pickler.buffers | {self._pickler.key_of(old): new for old, new in (replacing or {}).items()}
        return TorchZip(name, self._pickle, storages, self._labels, inner_name=PurePosixPath(name).stem)


def _risky_names(pickle: bytes, path: str) -> set[Global]:
    parsed = read_pickle(pickle, path)
    if parsed.fault:
        raise CheckpointError(parsed.fault)
    return {name for name, use in Assessment([parsed], _NEWEST).uses.items() if use.risk}


def _refusal(path: str, names: list[str]) -> CheckpointError:
    message = f"it holds {listed(names)}, and only known classes, used as they are normally pickled, are written"
    help = Help("have the run save plain data in its place; to see where it lies", command("scan", path))
    return refusal(Code.UNKNOWN_GLOBAL, path, message, help)


def _spelled(name: str) -> Global:
    """A name as protocol 2 spells it."""
    named = global_named(name)
    return Global(_PYTHON2_MODULES.get(named.module, named.module), named.name)


class _ObjectPickler(Pickler):
    """Writes objects as they were pickled. What is barred, or has no exact spelling, becomes plain data."""

    def __init__(self, path: str, barred: Set[Global]) -> None:
        super().__init__(path)
        self.reduced: dict[str, None] = {}
        self._barred = barred

    def visit(self, value: Value) -> Descent[Node]:
        if obstacle := self._obstacle(value):
            self.reduced[obstacle[:200]] = None
            return (yield from self._as_plain_data(value))
        match value:
            case OddKey():
                return (yield from self.each([value.value]))[0]
            case Symbol(name):
                return _spelled(name)
            case Instance():
                return (yield from self._instance(value))
            case ("MT19937", Array(module=""), *_) if type(value) is tuple:
                # Trainer allows only the running numpy's spelling of an array, and `set_state` takes a list as well.
                return (yield from self._as_plain_data(value))
            case Array():
                return (yield from self._array(value))
        return (yield from super().visit(value))

    def _obstacle(self, value: Value) -> str | None:
        """The name of what keeps a value from being written as it was."""
        match value:
            case Instance("builtins.getattr", [Symbol(owner), *_]) if self._is_barred(owner):
                return owner
            case Instance(name) if value.kwargs or self._is_barred(name):
                return name
            case Symbol(name) if self._is_barred(name):
                return name
            case Array() if not _DESCR.fullmatch(value.descr):
                return f"a numpy array of {value.descr}"
            case Tensor() | SpecialTensor() if value.subclass:
                return value.subclass
            case SpecialTensor() if value.kind in ("wrapped", "opaque") or self._is_barred(value.function):
                return value.function
        return None

    def _is_barred(self, name: str) -> bool:
        return "\n" in name or as_torch_spells(_spelled(name)) in self._barred

    def _as_plain_data(self, value: Value) -> Descent[Node]:
        from ckpt_doctor.converters.writers.torch.plain import make_plain  # It imports numpy.

        plain, _ = make_plain(value, _NEWEST, self.path)
        return (yield from self.each([plain]))[0]

    def _instance(self, made: Instance) -> Descent[Node]:
        args = tuple((yield from self.each(made.args)))
        call = self.record(made, Call("NEWOBJ" if _skips_init(made) else "REDUCE", _spelled(made.name), args))
        if made.elements:
            call.elements = yield from self.each(made.elements)
        if made.items:
            call.entries = yield from self.each(part for entry in made.items.items() for part in entry)
        if made.state is not None:
            call.states = yield from self.each([made.state])
        return call

    def _array(self, array: Array) -> Descent[Node]:
        # numpy 2 still reads the older spelling, and numpy 1 may not read the newer one.
        module = "numpy._core.multiarray" if array.module.startswith("numpy._core.") else "numpy.core.multiarray"
        dtype = _numpy_dtype(array.descr)
        if array.is_scalar:
            return call_of(f"{module}.scalar", dtype, *(yield from self.each([array.data])))
        call = self.record(array, call_of(f"{module}._reconstruct", Global("numpy", "ndarray"), (0,), b"b"))
        call.states = [(1, array.shape, dtype, array.fortran, *(yield from self.each([array.data])))]
        return call


def _skips_init(made: Instance) -> bool:
    """Where it was not recorded, go by Python's default: a class with no arguments and no `__reduce__` does."""
    if made.skips_init is not None:
        return made.skips_init
    return not made.args and not made.name.startswith(("builtins.", "collections."))


def _numpy_dtype(descr: str) -> Call:
    parts = _DESCR.fullmatch(descr)
    assert parts is not None
    kind, count = parts["kind"], int(parts["count"])
    size, alignment = {"S": (count, 1), "V": (count, 1), "U": (4 * count, 4)}.get(kind, (-1, -1))
    dtype = call_of("numpy.dtype", descr[1:], False, True)
    dtype.states = [(3, parts["order"], None, None, None, size, alignment, _NUMPY_FLAGS.get(kind, 0))]
    return dtype
