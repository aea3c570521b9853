"""The rules of `weights_only=True` in each torch release. A new release is one more row of `_CHANGES`."""

import builtins
import os
import re
import sys
from _compat_pickle import PYTHON2_EXCEPTIONS
from collections.abc import Set
from typing import Any, NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, misuse, warning


def names(prefix: str, words: str) -> frozenset[str]:
    """Each of the space-separated words, with the prefix before it."""
    return frozenset(prefix + word for word in words.split())


class Release(NamedTuple):
    """What the restricted unpickler of one torch release accepts."""

    version: tuple[int, int]
    defaults: frozenset[str]
    """The names that the unpickler itself allows."""
    registered: frozenset[str] = frozenset()
    """The names that `import torch` adds to the user's list."""
    blocked_modules: frozenset[str] = frozenset()
    """No allowlist lets a name from these through."""
    opens_legacy: bool = True
    opens_tar_and_torchscript: bool = True
    renames_at_any_protocol: bool = False
    has_safe_globals_context: bool = False
    has_named_entries: bool = False
    """Whether an allowlist takes `(object, "module.name")`."""
    builds_defaults: bool = False
    """Whether NEWOBJ and BUILD work on a default class that is not in the user's list."""
    sets_slots: bool = False
    sets_items_of_anything: bool = True
    appends_to_list_subclasses: bool = False
    goes_by_safetensors_suffix: bool = False
    validates_sparse_indices: bool = True

    @property
    def name(self) -> str:
        return "{}.{}".format(*self.version)

    def allows(self, name: str) -> bool:
        return name in self.defaults or name in self.registered


_NUMBERS = "Double Float Half BFloat16 Long Int Short Char Byte"
_OLDEST = Release(
    (2, 4),
    frozenset().union(
        names("collections.", "OrderedDict Counter"),
        names("torch.", "Tensor Size device nn.parameter.Parameter serialization._get_layout"),
        names("torch.", "_tensor._rebuild_from_type_v2 storage.TypedStorage storage.UntypedStorage"),
        names("torch._utils._rebuild_", "tensor tensor_v2 tensor_v3 parameter parameter_with_state qtensor"),
        names("torch._utils._rebuild_", "sparse_tensor meta_tensor_no_storage nested_tensor wrapper_subclass"),
        names("torch.", "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool"),
        names("torch.", "complex128 complex64 complex32 qint8 qint32 quint8 quint4x2 quint2x4"),
        names("torch.", "float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz"),
        names("torch.bits", "8 16 1x8 2x4 4x2"),
        names("torch.per_", "tensor_affine tensor_symmetric channel_affine channel_symmetric"),
        names("torch.", "per_channel_affine_float_qparams"),
        names("torch.", "QInt8Storage QInt32Storage QUInt8Storage QUInt4x2Storage QUInt2x4Storage"),
        *(
            {f"torch.{place}{number}{kind}" for place in places for number in numbers.split()}
            for kind, places, numbers in (
                ("Storage", ("", "cuda."), f"{_NUMBERS} Bool ComplexDouble ComplexFloat"),
                ("Tensor", ("", "cuda."), f"{_NUMBERS} Bool"),
                ("Tensor", ("sparse.", "cuda.sparse."), _NUMBERS),
            )
        ),
    ),
)

EXCEPTIONS = frozenset(
    f"builtins.{kind.__name__}"
    for kind in vars(builtins).values()
    if isinstance(kind, type) and issubclass(kind, BaseException)
)
_JAGGED = names("torch.nested._internal.nested_tensor.", "NestedTensor _rebuild_njt")
# The release that registers the exceptions also renames them from how protocol 2 spells them.
_FAILURES = (
    EXCEPTIONS
    | names("traceback.", "StackSummary FrameSummary")
    | {
        f"exceptions.{name}"
        for name in (*PYTHON2_EXCEPTIONS, "StandardError")
        if name not in ("IOError", "EnvironmentError")
    }
)


class _Edit(NamedTuple):
    """How a set of names differs from that of the release before."""

    adds: Set[str] = frozenset()
    drops: Set[str] = frozenset()


# The fields of `Release` that each release changed.
_CHANGES: dict[tuple[int, int], dict[str, _Edit | bool]] = {
    (2, 5): {
        "defaults": _Edit(
            adds={"_codecs.encode", "builtins.bytearray", "torch._utils._rebuild_device_tensor_from_numpy"}
        ),
        "blocked_modules": _Edit(adds={"sys", "os", "posix", "nt"}),
        "has_safe_globals_context": True,
    },
    (2, 6): {
        "defaults": _Edit(
            adds=names("builtins.", "set complex")
            | names("torch.", "uint16 uint32 uint64 _utils._rebuild_device_tensor_from_cpu_tensor")
        ),
        "registered": _Edit(adds=_JAGGED),
        "opens_tar_and_torchscript": False,
        "renames_at_any_protocol": True,
        "has_named_entries": True,
        "builds_defaults": True,
        "sets_slots": True,
    },
    (2, 7): {
        "defaults": _Edit(
            adds={"torch.float8_e8m0fnu"} | names("torch.uint", "1 2 3 4 5 6 7") | names("torch.int", "1 2 3 4 5 6 7")
        )
    },
    (2, 8): {"defaults": _Edit(adds={"torch.float4_e2m1fn_x2"}), "validates_sparse_indices": False},
    (2, 9): {},
    (2, 10): {
        "registered": _Edit(adds={"torch.distributed._mesh_layout._MeshLayout"}),
        "sets_items_of_anything": False,
    },
    (2, 11): {},
    (2, 12): {},
    (2, 13): {
        "registered": _Edit(adds={"torch.distributed._mesh_layout._FlatLayout"}),
        "goes_by_safetensors_suffix": True,
    },
    (2, 14): {
        "defaults": _Edit(adds={"torch.bcomplex32"}),
        "registered": _Edit(adds=_FAILURES),
        "appends_to_list_subclasses": True,
        "validates_sparse_indices": True,
    },
    (2, 15): {
        "defaults": _Edit(drops={"torch._utils._rebuild_nested_tensor"}),
        "registered": _Edit(drops=_FAILURES | _JAGGED),
        "appends_to_list_subclasses": False,
    },
    (2, 16): {
        "defaults": _Edit(adds={"torch.float8_e5m3fnu"}),
        "blocked_modules": _Edit(adds={"traceback", "linecache"}),
        "opens_legacy": False,
    },
}


def _history() -> list[Release]:
    """Every release, oldest first, each made by applying its changes to the one before."""
    releases = [_OLDEST]
    for version, changes in _CHANGES.items():
        previous = releases[-1]
        fields: dict[str, Any] = {}
        for field, change in changes.items():
            if isinstance(change, _Edit):
                fields[field] = (getattr(previous, field) | change.adds) - change.drops
            else:
                fields[field] = change
        releases.append(previous._replace(version=version, **fields))
    return releases


RELEASES = _history()


def choose_release(flag: str | None) -> tuple[Release, str, list[Finding]]:
    """The release to judge by, where it came from (flag, environment or newest), and warnings about it."""
    wanted = _installed_version() if flag is None else str(flag)
    if wanted is None:
        return RELEASES[-1], "newest", []
    match = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})(?![0-9])", wanted.strip())
    if match is None:
        known = f"{RELEASES[0].name} to {RELEASES[-1].name}"
        raise misuse("--torch", f"{flag!r} is no torch release", f"give one from {known}, such as --torch 2.6")
    version = int(match[1]), int(match[2])
    release = next((each for each in reversed(RELEASES) if each.version <= version), RELEASES[0])
    asked, warnings = f"torch {match[1]}.{match[2]}", []
    if release.version != version:
        message = f"the rules of {asked} are not known, so those of {release.name}, the nearest, are used"
        warnings.append(warning(Code.UNKNOWN_TORCH, asked, message, "confirm a verdict with allowlist --verify"))
    if version < (2, 6):
        message = "before torch 2.6, weights_only=True is no security boundary: a crafted file can run code"
        warnings.append(warning(Code.OLD_TORCH, asked, message, "upgrade torch before you load a stranger's file"))
    return release, "environment" if flag is None else "flag", warnings


def active_environments() -> list[str]:
    """The folders of the activated virtual and conda environments."""
    return [os.environ[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]


def _installed_version() -> str | None:
    """The version of the user's torch, or None if there is none.

    It is read from the name of the metadata folder, as importing importlib.metadata adds a quarter to a scan's time.
    """
    libraries = [os.path.join(prefix, "lib") for prefix in active_environments()]
    folders = [os.path.join(lib, python, "site-packages") for lib in libraries for python in _entries(lib, "python")]
    for folder in [*folders, *sys.path]:
        for name in _entries(folder, "torch-"):
            version = name.removeprefix("torch-")
            if name.endswith("-info") and version[:1].isdigit():
                return version
    return None


def _entries(folder: str, prefix: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.startswith(prefix)]
    except OSError:
        return []
