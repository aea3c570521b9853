"""Allowlist entries as Python that runs as it stands. Every name in it was checked to be made of plain identifiers."""

import builtins
import keyword
import re
from collections.abc import Iterator
from itertools import count

from ckpt_doctor.analyzer.safety.aliases import importable
from ckpt_doctor.analyzer.safety.allowlist.entries import Entries
from ckpt_doctor.analyzer.safety.calls import DTYPE_CODES, GETATTR, outermost
from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.analyzer.safety.risk.known import known
from ckpt_doctor.core.text import counted, printable, quote
from ckpt_doctor.pickles.nodes import Global

# A bare entry is looked up by the installed object's own name. For these packages that is the file's name too.
_KEEP_THEIR_NAMES = (
    *("argparse", "collections", "datetime", "torch.nn.modules."),
    *("deepspeed.", "transformers.", "accelerate.", "omegaconf."),
)
_VARY_BY_ENVIRONMENT = ("numpy.core.", "numpy._core.", "pathlib.")
_RESERVED = {
    *dir(builtins),
    *("torch", "numpy", "checkpoint", "stand_in", "registered_as", "lenient"),
    *("narrow_getattr", "owner", "name", "kind", "attribute"),
}
# Names that old files have and today's packages lack, each with what took its place.
_SUCCESSORS = {
    "torch._UntypedStorage": "torch.storage.UntypedStorage",
    "torch.storage._UntypedStorage": "torch.storage.UntypedStorage",
    "torch._utils._rebuild_sparse_csr_tensor": "torch._utils._rebuild_sparse_tensor",
    "torch.tensor._rebuild_from_type": "torch._tensor._rebuild_from_type",
    "torch.nn.modules.linear._LinearWithBias": "torch.nn.modules.linear.NonDynamicallyQuantizableLinear",
    "torch.cuda.amp.grad_scaler._refresh_per_optimizer_state": "torch.amp.grad_scaler._refresh_per_optimizer_state",
    "torch.distributed._tensor.placement_types._Partial": "torch.distributed.tensor.placement_types.Partial",
    "transformers.deepspeed.HfDeepSpeedConfig": "transformers.integrations.deepspeed.HfDeepSpeedConfig",
    "transformers.deepspeed.HfTrainerDeepSpeedConfig": "transformers.integrations.deepspeed.HfTrainerDeepSpeedConfig",
    "transformers.trainer_utils.EvaluationStrategy": "transformers.trainer_utils.IntervalStrategy",
}

_STAND_IN = '''
def stand_in(name, base=object):
    """An inert class that keeps what the file gives it, under the file's name for the real one."""

    class StandIn(base):
        def __new__(cls, *args):
            self = base.__new__(cls)
            if args:
                self.args = args
            return self

        def __init__(self, *args):
            pass

        def __setstate__(self, state):
            parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
            if not all(part is None or isinstance(part, dict) for part in parts):
                parts = ({"state": state},)
            for part in parts:
                self.__dict__.update(part or {})

    StandIn.__module__, _, StandIn.__name__ = name.rpartition(".")
    StandIn.__qualname__ = StandIn.__name__
    return StandIn
'''
_REGISTERED_AS = '''
def registered_as(function, name):
    """Before torch 2.6, an entry goes by its own name, which may differ from the file's."""

    def wrapper(*args):
        return function(*args)

    wrapper.__module__, _, wrapper.__name__ = name.rpartition(".")
    wrapper.__qualname__ = wrapper.__name__
    return wrapper
'''
_LENIENT = '''
def lenient(enum):
    """Look up a member by its value. One that the library has since removed loads as that value."""

    def look_up(value):
        try:
            return enum(value)
        except ValueError:
            return value

    look_up.__module__, look_up.__name__, look_up.__qualname__ = enum.__module__, enum.__name__, enum.__qualname__
    return look_up
'''
_NARROW_GETATTR = '''
def narrow_getattr(owner, name):
    """The real getattr would let a file reach any object. This one fetches only what these files do."""
    for kind, attribute in [
{pairs}
    ]:
        if (owner is kind or type(owner) is kind) and name == attribute:
            if hasattr(kind, "_member_map_"):  # An enum's member that has since been removed loads as its name.
                return getattr(owner, attribute, attribute)
            return getattr(owner, attribute)
    raise AttributeError(f"{{name!r}} of {{owner!r}} is not allowlisted")
'''


def python_code(entries: Entries, release: Release, file_count: int, *, around_load_of: str | None = None) -> str:
    """The code that registers the entries with torch.

    With `around_load_of` it is a `with` block around the load of that file, if the release has such a block.
    """
    left_out = "\n".join(_left_out(entries))
    # No text from a file may stand in the first two lines, where Python takes "coding: ..." for the file's encoding.
    checked = f"# For torch {release.name}, checked only for the {counted(file_count, 'file')} given.\n"
    if left_out and not entries.allowed:
        return f"{checked}# All that is needed is left out.\n{left_out}\n"
    if not entries.allowed:
        return f"# An allowlist adds nothing for these files under torch {release.name}.\n"
    module = _Module(entries, release)
    listing = "".join(map(module.entry, sorted(entries.allowed, key=str)))
    if around_load_of is not None and release.has_safe_globals_context:
        scope = "It holds for every thread of the process until the block ends."
        load = f'checkpoint = torch.load({around_load_of!a}, map_location="cpu", weights_only=True)'
        registration = f"with torch.serialization.safe_globals([\n{listing}]):\n    {load}"
    else:
        scope = "It affects every torch.load in the process."
        registration = f"torch.serialization.add_safe_globals([\n{listing}])"
    definitions = module.definitions()
    header = f"{checked}# {scope}\n"
    sections = [header + module.imports(), *definitions, "\n".join(filter(None, [left_out, registration]))]
    return ("\n\n\n" if definitions else "\n\n").join(sections) + "\n"


def _left_out(entries: Entries) -> Iterator[str]:
    for name in sorted(entries.untrusted, key=str):
        yield f"# Unknown, so left out. To let the file call it: --trust {quote(str(name))}"
    for name in sorted(entries.refused, key=str):
        yield f"# Left out ({entries.refused[name]}): {printable(str(name)[:200])}"


class _Module:
    """Gives each global a variable, and gathers the imports and helpers that the entries turn out to need."""

    def __init__(self, entries: Entries, release: Release) -> None:
        self._entries, self._release = entries, release
        self._variables: dict[Global, str] = {}
        self._taken = set(_RESERVED)
        self._imports: dict[str, list[str]] = {}
        self._assignments: list[str] = []
        self._needs_numpy = self._needs_wrapper = False

    def entry(self, name: Global) -> str:
        """The line of the allowlist for one name."""
        entry = None if name in self._entries.stand_ins else known(name)
        value = "narrow_getattr" if name == GETATTR else self._value(name)
        if name in self._entries.lenient:
            value = f"lenient({value})"
        remark = f"  # {entry.about}" if entry else ""
        keeps_its_name = entry and name.module.startswith(_KEEP_THEIR_NAMES) and str(name) not in _SUCCESSORS
        if self._release.has_named_entries and not (keeps_its_name or name in self._entries.stand_ins):
            value = f'({value}, "{name}")'
        elif entry and (name == GETATTR or str(name).startswith(_VARY_BY_ENVIRONMENT)):
            self._needs_wrapper = True
            value = f'registered_as({value}, "{name}")'
        return f"    {value},{remark}\n"

    def definitions(self) -> list[str]:
        """The helpers and stand-ins that the entries so far need."""
        lookups = sorted(self._entries.lookups, key=lambda lookup: str(lookup.result))
        pairs = [f'        ({self._value(lookup.owner)}, "{lookup.attribute}"),' for lookup in lookups]
        for lookup in lookups:
            if outermost(lookup.owner) in self._entries.stand_ins:
                result = lookup.result
                value = self._value(result) if result in self._entries.stand_ins else f'stand_in("{result}")'
                self._assignments.append(f"{self._value(lookup.owner)}.{lookup.attribute} = {value}")
        parts = (
            _STAND_IN if self._entries.stand_ins else "",
            _LENIENT if self._entries.lenient else "",
            _REGISTERED_AS if self._needs_wrapper else "",
            _NARROW_GETATTR.format(pairs="\n".join(pairs)) if pairs else "",
            "\n".join(self._assignments),
        )
        return [part.strip() for part in parts if part]

    def imports(self) -> str:
        lines = ["import numpy", "import torch"] if self._needs_numpy else ["import torch"]
        lines += [f"from {module} import {', '.join(names)}" for module, names in sorted(self._imports.items())]
        return "\n".join(lines)

    def _value(self, name: Global) -> str:
        """The expression that stands for a global in the code."""
        if name in DTYPE_CODES and name not in self._entries.stand_ins:  # numpy.dtypes came only with numpy 1.25.
            self._needs_numpy = True
            return f'type(numpy.dtype("{DTYPE_CODES[name]}"))'
        root = name if name in self._entries.stand_ins else outermost(name)
        source = root if root in self._entries.stand_ins else _source_of(root, self._release)
        if source not in self._variables:
            self._variables[source] = self._define(source)
        return self._variables[source] + name.name[len(root.name) :]

    def _define(self, name: Global) -> str:
        """Import a global or make its stand-in, and return the variable that holds it."""
        base = self._entries.stand_ins.get(name)
        if name.module == "builtins" and not base:
            return name.name
        # Inside a class, Python would mangle a name that starts with two underscores.
        variable = stem = re.sub("^_+", "_", name.name.rpartition(".")[2].rstrip("_")) or "value"
        suffixes = count(len(self._taken))
        while variable in self._taken or keyword.iskeyword(variable):
            variable = f"{stem}_{next(suffixes)}"
        self._taken.add(variable)
        if base:
            self._assignments.append(f'{variable} = stand_in("{name}"{"" if base == "object" else ", " + base})')
        else:
            alias = "" if variable == name.name else f" as {variable}"
            self._imports.setdefault(name.module, []).append(name.name + alias)
        return variable


def _source_of(name: Global, release: Release) -> Global:
    """Where today's packages keep what the file calls `name`."""
    if release.has_named_entries and str(name) in _SUCCESSORS:
        return Global(*_SUCCESSORS[str(name)].rsplit(".", 1))
    source = importable(name)
    # The real WindowsPath cannot be created on Linux or macOS.
    return Global("pathlib", "PureWindowsPath") if source == Global("pathlib", "WindowsPath") else source
