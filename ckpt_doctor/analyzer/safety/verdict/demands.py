"""What a file asks of the restricted unpickler, whatever the release."""

from collections.abc import Iterable

from ckpt_doctor.analyzer.safety.aliases import as_torch_spells
from ckpt_doctor.analyzer.safety.calls import attribute_lookup, named, result_class, unusual_calls
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, Pickle


class Demands:
    """The opcodes and names of a file's pickles, and the classes that they create, give a state or fill with items."""

    def __init__(self, pickles: Iterable[Pickle]) -> None:
        self.opcodes: set[int] = set()
        self.protocol = 0
        self.names: set[Global] = set()
        """What it names, and what it fetches with getattr and calls."""
        self.renamed: set[Global] = set()
        self.created: set[Global] = set()
        self.built: set[Global] = set()
        self.with_slots: set[Global] = set()
        self.keyed: set[Global] = set()
        self.appended: dict[Global, str] = {}
        """With the opcode that made the instance."""
        self.fills_results_of: dict[Global, set[str]] = {}
        self.calls_results_of: set[Global] = set()
        self.calls_data = self.has_module_ids = self.has_binary_text = self.is_tampered = False
        for pickle in pickles:
            self._read(pickle)

    def _read(self, pickle: Pickle) -> None:
        self.opcodes |= pickle.opcodes
        self.protocol = max(self.protocol, pickle.protocol or 0)
        self.names.update(map(as_torch_spells, pickle.globals.values()))
        self.renamed.update(name for name in pickle.globals.values() if as_torch_spells(name) != name)
        self.has_binary_text |= pickle.has_binary_python2_text
        self.is_tampered |= bool(pickle.tamperings)
        self.has_module_ids |= any(
            type(id.value) is tuple and id.value[:1] == ("module",) for id in pickle.persistent_ids
        )
        for call in unusual_calls(pickle):
            callee = named(call.callee)
            if callee is None:
                self._computed(call.callee)
                continue
            self.names.add(callee)
            if call.opcode == "NEWOBJ":
                self.created.add(callee)
            if call.is_filled:
                self._filled(call, callee)

    def _computed(self, callee: Node) -> None:
        """Record a call of something that is no global.

        No allowlist can hold an object that the file makes. A function, though, may return an allowed one.
        """
        is_result = type(callee) is Call and not attribute_lookup(callee) and result_class(callee) is None
        if is_result and (function := named(callee.callee)):
            self.calls_results_of.add(function)
        else:
            self.calls_data = True

    def _filled(self, call: Call, callee: Global) -> None:
        """Record a call whose result is then given a state or items."""
        kind = result_class(call)
        if kind is None:
            parts = {"states": call.states, "entries": call.entries, "elements": call.elements}
            self.fills_results_of.setdefault(callee, set()).update(k for k, v in parts.items() if v is not None)
            return
        if call.states is not None:
            self.built.add(kind)
            match call.states:
                case [(None | Mapping(), Mapping())]:
                    self.with_slots.add(kind)
        if call.entries is not None:
            self.keyed.add(kind)
        if call.elements is not None:
            self.appended[kind] = call.opcode
