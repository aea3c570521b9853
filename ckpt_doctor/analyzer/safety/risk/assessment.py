"""The risk of each name in a file, judged by everything that its pickles do with it."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from ckpt_doctor.analyzer.safety.aliases import as_torch_spells, importable
from ckpt_doctor.analyzer.safety.calls import (
    FROM_TYPE,
    GETATTR,
    LOAD_FROM_BYTES,
    NUMPY_ARRAY,
    OBJECT,
    attribute_lookup,
    bytes_of,
    named,
    outermost,
    result_class,
    through_partial,
    unusual_calls,
)
from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.dangerous import danger_of
from ckpt_doctor.analyzer.safety.risk.known import known
from ckpt_doctor.analyzer.safety.risk.locations import find_places
from ckpt_doctor.core.io.sources import InMemory
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import FileFormat
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, starts_like_a_checkpoint
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, Pickle

_BYTES_IO = Global("_io", "BytesIO")
_CREATORS = (Global("copyreg", "_reconstructor"), Global("copyreg", "__newobj__"))
_METHODS_OF_ENUMS = {*dir(str), *dir(int), "mro"}


class Risk(IntEnum):
    KNOWN = 0
    UNKNOWN = 1
    DANGEROUS = 2

    def __str__(self) -> str:
        return self.name.lower()


class Use:
    """What the files do with one name. At first, only what the name alone tells."""

    def __init__(self, name: Global) -> None:
        self.risk, self.reason = Risk.KNOWN, ""
        if not known(name):
            danger = danger_of(name)
            self.risk = Risk.DANGEROUS if danger else Risk.UNKNOWN
            self.reason = f"it {danger}" if danger else ""
        self.implicit = True
        self.where: list[str] = []


class Lookup(NamedTuple):
    """A call of `getattr` on a global or on an instance of it."""

    owner: Global
    attribute: str

    @property
    def result(self) -> Global:
        return Global(self.owner.module, f"{self.owner.name}.{self.attribute}")

    @property
    def is_known(self) -> bool:
        entry = known(self.owner)
        is_member = self.attribute[:1] != "_" and self.attribute not in _METHODS_OF_ENUMS
        return known(self.result) is not None or (entry is not None and entry.usage is usage.member and is_member)


class Assessment:
    """Judges every call in a file's pickles.

    `uses` has every name of the pickles, and the classes that their calls return and then give a state.
    """

    def __init__(self, pickles: Iterable[Pickle], release: Release, *, is_nested: bool = False) -> None:
        self.uses: dict[Global, Use] = {}
        self.lookups: dict[Lookup, None] = {}
        self.tensor_classes: set[Global | None] = set()
        self.indispensable: set[Global | None] = set()
        """What torch or numpy computes with, so that no stand-in will do: an array's class, a tensor's maker."""
        self.bases: dict[Global, str] = {}
        """The built-in class that a class derives from, which protocols 0 and 1 spell out."""
        self.text_enums: set[Global] = set()
        """The known enums whose members are looked up by a string."""
        self.loose: set[Global] = set()
        """What is kept or passed on as a value, and not only called."""
        self._release, self._is_nested = release, is_nested
        self._carried: set[tuple[int, bool]] = set()
        for pickle in pickles:
            self._read(pickle)

    def _read(self, pickle: Pickle) -> None:
        names = [as_torch_spells(name) for name in pickle.globals.values()]
        for name in names:
            self._use(name).implicit = False
        unusual = unusual_calls(pickle)
        self._judge_calls(unusual)
        for tampering in pickle.tamperings:
            if (target := named(tampering.target)) is not None:
                self._blame(target, Risk.DANGEROUS, "the file changes the class or function itself")
        if any(not self._release.allows(str(name)) or self.uses[name].risk for name in names):
            self._locate(pickle, unusual)

    def _use(self, name: Global) -> Use:
        if name not in self.uses:
            self.uses[name] = Use(name)
        return self.uses[name]

    def _blame(self, name: Global, risk: Risk, reason: str) -> None:
        """Raise the risk of a name, unless it is as high already."""
        use = self._use(name)
        if risk > use.risk:
            use.risk, use.reason = risk, reason

    def _judge_calls(self, calls: list[Call]) -> None:
        """Judge a call of a partial as one of what it wraps. A `__new__` that it fetches to do so is part of that."""
        direct = {call: through_partial(call) for call in calls}
        creations = (call for call, inner in direct.items() if inner and inner.opcode.startswith("NEWOBJ"))
        constructors = {id(call.callee.states[0][0]) for call in creations}
        for call in calls:
            if id(call) not in constructors:
                self._judge_call(direct[call] or call)

    def _judge_call(self, call: Call) -> None:
        callee = self._judge_callee(call)
        if call.states and (kind := result_class(call)) is not None:
            self._use(kind)
        if callee == GETATTR:
            self._judge_lookup(call)
        elif callee in FROM_TYPE:
            self._judge_from_type(callee, call)
        elif callee in _CREATORS and type(call.args) is tuple and call.args:
            kind = self._judge_callee(_as_newobj(callee, call))
            if kind and usage.reconstructor(call) and (base := named(call.args[1])):
                self.bases[kind] = base.name
        elif callee and importable(callee) == NUMPY_ARRAY and usage.numpy_array(call):
            _, _, dtype, _, _ = _first(call.states)
            self.indispensable.update((named(call.args[0]), named(dtype.callee)))
        elif callee and callee.module == "torch._utils" and type(data := _first(call.args)) is Call:
            self.indispensable.add(named(data.callee))
        elif callee == LOAD_FROM_BYTES:
            self._judge_carried(callee, _first(call.args), is_loaded=True)
        elif callee == _BYTES_IO:
            self._judge_carried(callee, _first(_first(call.states)), is_loaded=False)

    def _judge_callee(self, call: Call) -> Global | None:
        callee = named(call.callee)
        if callee is None:
            if type(call.callee) is Call and (maker := named(call.callee.callee)) is not None:
                self._blame(maker, Risk.DANGEROUS, "the file calls what it returns")
            return None
        self._use(callee)
        entry = known(callee)
        if entry is None:
            if "." in callee.name and known(outermost(callee)):
                self._blame(callee, Risk.DANGEROUS, "the file calls a method of its choice")
        elif not entry.usage(call):
            if entry.call_does:
                self._blame(callee, Risk.DANGEROUS, f"called as the file does, it {entry.call_does}")
            else:
                self._blame(callee, Risk.UNKNOWN, "it is not used as it is normally pickled")
        elif entry.usage is usage.member and isinstance(call.args[0], str):
            self.text_enums.add(callee)
        return callee

    def _judge_lookup(self, call: Call) -> None:
        node, attribute = attribute_lookup(call) or (None, "")
        owner = named(node) or (result_class(node) if type(node) is Call else None)
        if owner is None or not attribute.isidentifier() or attribute.startswith("__"):
            self._blame(GETATTR, Risk.DANGEROUS, "the file uses it to reach any object of the process")
            return
        lookup = Lookup(owner, attribute)
        if lookup in self.lookups:
            return
        self.lookups[lookup] = None
        if not lookup.is_known:
            danger = danger_of(lookup.result)
            reason = f"the file uses it to fetch {str(lookup.result)[:200]}"
            self._blame(GETATTR, Risk.DANGEROUS if danger else Risk.UNKNOWN, reason)

    def _judge_from_type(self, callee: Global, call: Call) -> None:
        """Judge the call that `_rebuild_from_type` makes of its first argument, which torch does not check."""
        match call.args:
            case (function, kind, args, _) if (name := named(function)) not in FROM_TYPE:
                self._judge_call(Call("REDUCE", function, args))
                self.tensor_classes.add(named(kind))
                self.indispensable.add(name)
                if name is None or name.name == "_rebuild_wrapper_subclass":
                    self.indispensable.add(named(kind))
                if name is not None and not name.name.startswith("_rebuild_"):
                    self._blame(name, Risk.UNKNOWN, f"{callee.name} is made to call it")
            case _:
                self._blame(callee, Risk.DANGEROUS, "the file hides what it is made to call")

    def _judge_carried(self, carrier: Global, node: Node, *, is_loaded: bool) -> None:
        """Judge a checkpoint that the pickle carries as bytes.

        `_load_from_bytes` loads it at once and other code may load it later, both without restrictions.
        """
        if type(node) is Call and named(node.callee) is None:
            self._blame(carrier, Risk.UNKNOWN, "the file computes what it carries")
        content = node.args[0] if type(node) is Call and type(node.args) is tuple and node.args else node
        if (id(content), is_loaded) in self._carried:
            return
        self._carried.add((id(content), is_loaded))
        data = bytes_of(node) or b""
        inner = None if self._is_nested else FileCache().load(InMemory("", data))
        # Protocols 0 and 1 have no magic number, so only a call tells such a pickle from other data.
        has_calls = inner is not None and any(pickle.calls for pickle in inner.pickles)
        if not (is_loaded or has_calls or starts_like_a_checkpoint(data[:HEAD_SIZE])):
            return
        if inner is None or inner.errors or inner.format == FileFormat.TORCHSCRIPT:
            self._blame(carrier, Risk.DANGEROUS, "it carries a pickle that cannot be examined")
        if inner is None:
            return
        for name, use in Assessment(inner.pickles, self._release, is_nested=True).uses.items():
            if use.risk:
                self._blame(carrier, use.risk, f"it carries a pickle that names {str(name)[:200]}")
                self._blame(name, use.risk, use.reason)
                self.uses[name].implicit, self.uses[name].where = False, [f"(inside {carrier.name})"]

    def _locate(self, pickle: Pickle, unusual: list[Call]) -> None:
        """Record where each name sits, and blame those that can do harm and are passed on as values."""
        places = find_places(pickle, unusual)
        for name, where in places.where.items():
            if name in self.uses and not self.uses[name].where:
                self.uses[name].where = where
        self.loose |= places.loose
        for name in places.loose:
            if (entry := known(name)) and entry.call_does:
                risk = Risk.DANGEROUS if name in (GETATTR, LOAD_FROM_BYTES) or danger_of(name) else Risk.UNKNOWN
                self._blame(name, risk, f"the file passes it on, and a call of it {entry.call_does}")


def _first(values: Node) -> Node:
    return values[0] if isinstance(values, (tuple, list)) and values else None


def _as_newobj(creator: Global, call: Call) -> Call:
    """The same creation as protocol 2 would spell it."""
    kind, args = call.args[0], call.args[1:300]
    created = Call("NEWOBJ", kind, args)
    created.states, created.entries, created.elements = call.states, call.entries, call.elements
    if creator.name == "_reconstructor" and len(args) == 2:
        base, content = args
        if type(content) is Mapping:
            created.args, created.entries = (), content.entries or None
        else:
            created.args = () if named(base) == OBJECT else (content,)
    return created
