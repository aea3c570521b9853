"""What the installed torch really does under weights_only=True. Only for files that the tests made themselves."""

import pickle
import types
import warnings
from contextlib import contextmanager, suppress

import torch

RELEASE = ".".join(torch.__version__.split(".")[:2])
# What `import torch` registers. Later imports add more, and a verdict must not count on those.
_REGISTERED_BY_TORCH = [
    entry
    for entry in torch.serialization.get_safe_globals()
    if getattr(entry, "__module__", "") in ("torch.nested._internal.nested_tensor", "torch.distributed._mesh_layout")
]


@contextmanager
def fresh_allowlist():
    # A failed load leaves its half-read sparse tensors queued, and torch would fail the next load for them.
    with suppress(RuntimeError):
        torch._utils._validate_loaded_sparse_tensors()
    before = list(torch.serialization.get_safe_globals())
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(_REGISTERED_BY_TORCH)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def loads(path, allowed=()):
    """Whether it loads with exactly the `allowed` entries on top of torch's own."""
    with fresh_allowlist():
        torch.serialization.add_safe_globals(list(allowed))
        try:
            torch.load(path, map_location="cpu", weights_only=True)
        except Exception:
            return False
    return True


def load_after(code, path):
    """What torch.load returns once `code` has run."""
    with fresh_allowlist():
        exec(code, {})
        return torch.load(path, map_location="cpu", weights_only=True)


def candidates(path):
    """Every global that the file names, and the class of every object that a full load gives a state."""
    found = {}

    class Watcher(pickle._Unpickler):
        dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012

        def find_class(self, module, name):
            value = super().find_class(module, name)
            module, name = torch._utils.NAME_MAPPING.get((module, name), (module, name))
            found[f"{torch._utils.IMPORT_MAPPING.get(module, module)}.{name}"] = value
            return value

        def load_build(self):
            kind = type(self.stack[-2])
            if not any(kind is value for value in found.values()):
                found[f"{kind.__module__}.{kind.__qualname__}"] = kind
            super().load_build()

        dispatch[pickle.BUILD[0]] = load_build

    module = types.SimpleNamespace(Unpickler=Watcher, load=pickle.load, __name__="watcher")
    with fresh_allowlist():
        torch.load(path, map_location="cpu", weights_only=False, pickle_module=module)
    return found


def truth(path):
    """The verdict, and the smallest set of names that makes the file load."""
    if loads(path):
        return "loads", []
    needs = candidates(path)
    if not loads(path, [(value, name) for name, value in needs.items()]):
        return "needs-rewrite", []
    for spare in sorted(needs):
        if loads(path, [(value, name) for name, value in needs.items() if name != spare]):
            del needs[spare]
    return "needs-allowlist", sorted(needs)
