"""Where each global sits in a pickle, and which are handed around as values."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

from ckpt_doctor.analyzer.safety.aliases import importable
from ckpt_doctor.analyzer.safety.calls import FROM_TYPE, GETATTR, NUMPY_ARRAY, named, result_class
from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known import known
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, PersistentId, Pickle, Set, pairs

_MOST_PLACES = 10
_MOST_STEPS = 40
_HOLDERS = frozenset({Call, Global, Mapping, PersistentId, Set, list, tuple})
# These are judged together with their first argument, which is thus not loose.
_TAKE_A_CLASS = FROM_TYPE | {
    GETATTR,
    NUMPY_ARRAY,
    Global("copyreg", "_reconstructor"),
    Global("copyreg", "__newobj__"),
}
_MASKED_ARRAY = Global("numpy.ma.core", "_mareconstruct")
_ARRAY_CLASSES = {Global("numpy", name) for name in ("ndarray", "matrix", "memmap")}
_MOST_WRAPPER_FIELDS = 16
_NO_KEY = object()
Trail = tuple["Trail", Node] | None
"""The keys that lead to a node, last first. Text is made only for the few that are reported."""


class Places:
    def __init__(self) -> None:
        self.where: dict[Global, list[str]] = {}
        self.loose: set[Global] = set()
        """Stored or passed as a value, so that whatever gets hold of it may call it."""
        self.made: list[Node] = []
        """Nodes made during the search. It knows nodes by their id, so none may be freed before it ends."""

    def add(self, name: Global | None, trail: Trail) -> None:
        if name is not None and len(places := self.where.setdefault(name, [])) < _MOST_PLACES:
            places.append(_dotted(trail))


def find_places(pickle: Pickle, unusual: list[Call]) -> Places:
    """Find the dotted paths of each global. The search is breadth first, so that the shortest are reported."""
    places = Places()
    seen = set(map(id, pickle.calls)).difference(map(id, unusual))  # Plain tensors hold nothing.
    dropped = chain(unusual, (tampering.values for tampering in pickle.tamperings))
    for start, label in chain([(pickle.root, None)], ((node, (None, "(dropped)")) for node in dropped)):
        queue: deque[tuple[Node, Trail]] = deque([(start, label)])
        while queue:
            node, trail = queue.popleft()
            if type(node) in (Global, PersistentId):
                if (name := named(node)) is not None:
                    places.add(name, trail)
                    places.loose.add(name)
            elif type(node) in _HOLDERS and id(node) not in seen:
                seen.add(id(node))
                held = _in_call(node, places, trail) if type(node) is Call else _in_container(node)
                queue.extend(
                    (child, trail if key is _NO_KEY else (trail, key)) for key, child in held if type(child) in _HOLDERS
                )
    places.where = {name: list(dict.fromkeys(paths)) for name, paths in places.where.items()}
    return places


def _in_container(node: Node) -> Iterator[tuple[Node, Node]]:
    if type(node) is Mapping:
        return _in_entries(node.entries)
    return enumerate(node.elements if type(node) is Set else node)


def _in_entries(entries: list[Node]) -> Iterator[tuple[Node, Node]]:
    return chain(pairs(entries), ((_NO_KEY, key) for key in entries[::2]))


def _in_call(call: Call, places: Places, trail: Trail) -> Iterator[tuple[Node, Node]]:
    args = call.args
    callee = named(call.callee)
    places.add(callee, trail)
    if call.states and (kind := result_class(call)) != callee:
        places.add(kind, trail)
    if type(call.callee) is not Global and type(call.callee) is not PersistentId:
        yield _NO_KEY, call.callee
    parts = list(args) if type(args) is tuple and len(args) <= 8 else [args]
    if callee and importable(callee) in _TAKE_A_CLASS and parts and type(parts[0]) is Global:
        places.add(named(parts.pop(0)), trail)
    states = call.states or []
    if callee == _MASKED_ARRAY and usage.masked_array(call):
        places.add(named(parts.pop(1)), trail)
    elif callee and callee.name == "NumpyArrayWrapper" and known(callee) and usage.filled(call):
        states = [_without_array_class(state) for state in states]
        places.made.extend(states)
    for state in states:
        parts.extend(state if type(state) is tuple and len(state) <= 8 else [state])
    yield from ((_NO_KEY, part) for part in (*parts, call.kwargs))
    yield from _in_entries(call.entries or [])
    yield from enumerate(call.elements or ())


def _without_array_class(state: Node) -> Node:
    """The state of joblib's wrapper, less the array's class. joblib compares that class and never calls it."""
    if type(state) is not Mapping or len(state.entries) > 2 * _MOST_WRAPPER_FIELDS:
        return state
    entries = []
    for key, value in pairs(state.entries):
        if not (type(key) is str and key == "subclass" and named(value) in _ARRAY_CLASSES):
            entries += [key, value]
    return Mapping(entries)


def _dotted(trail: Trail) -> str:
    steps: list[str] = []
    for _ in range(_MOST_STEPS):
        if trail is None:
            break
        trail, key = trail
        is_plain = isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 64)
        if not (is_plain and key == "_modules"):  # Without it, a layer has its name in the state_dict.
            steps.append(key[:100] if isinstance(key, str) else str(key) if is_plain else "?")
    return ("..." if trail else "") + ".".join(reversed(steps)) or "(top level)"
