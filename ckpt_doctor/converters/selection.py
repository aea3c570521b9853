"""Which weights are written, under which names and in which dtype."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.dtypes import FLOAT4_PAIR, DType
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import counted, listed, quote
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, find_aliases
from ckpt_doctor.loaders.layouts.peft import adapter_names

_WRAPPERS = ("module.", "_orig_mod.", "_forward_module.")
_SURROGATE = re.compile("[\ud800-\udfff]")
_INNER_WRAPPERS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")


@dataclass(frozen=True)
class Selection:
    dtype: DType | None = None
    strip_prefix: Sequence[str] = ()
    rename: Sequence[tuple[str, str]] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    trainable_only: bool = False
    drop_tied: bool = False


@dataclass
class Selected:
    tensors: dict[str, AnyTensor] = field(default_factory=dict)
    is_adapter: bool = False
    dropped_ties: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def select(checkpoint: Checkpoint, selection: Selection) -> Selected:
    if selection.trainable_only and checkpoint.trainable is None:
        message = "it does not record which weights were trainable"
        raise refusal(Code.NO_WEIGHTS, checkpoint.path, message, "name them with --include GLOB")
    adapter = adapter_names(checkpoint)
    selected = Selected(is_adapter=adapter is not None or checkpoint.files[0].source.name.startswith("adapter_model"))
    originals: dict[str, str] = {}
    cast: dict[int, AnyTensor] = {}
    for name, tensor in checkpoint.weights.items():
        spelled = name if adapter is None else adapter.get(name)
        renamed = _renamed(spelled or name, selection)
        if spelled is None or not _is_wanted(name, renamed, checkpoint, selection):
            selected.left_out.append(name)
        elif originals.setdefault(renamed, name) != name:
            message = f"{originals[renamed]} and {name} would both be named {renamed}"
            raise refusal(Code.NAME_CLASH, checkpoint.path, message, "rename less, or leave one out with --exclude")
        else:
            selected.tensors[renamed] = cast.setdefault(id(tensor), _cast(tensor, selection.dtype))
    if not selected.tensors:
        help = Help("see their names", command("show", checkpoint.path))
        message = f"none of its {counted(len(checkpoint.weights), 'weight')} is selected"
        raise refusal(Code.NO_WEIGHTS, checkpoint.path, message, help)
    if selection.drop_tied:
        selected.dropped_ties = find_aliases(selected.tensors)
        selected.tensors = {name: t for name, t in selected.tensors.items() if name not in selected.dropped_ties}
        selected.left_out += selected.dropped_ties
    selected.remarks = _idle_flags(list(checkpoint.weights), selection) + _wrapper_hints(list(selected.tensors))
    if selection.dtype and any(_is_float8(checkpoint.weights[originals[name]]) for name in selected.tensors):
        selected.remarks.append("8-bit floats were widened as they are: no scale of a quantized model was applied")
    return selected


def _is_float8(tensor: AnyTensor) -> bool:
    return tensor.dtype.is_float and tensor.dtype.has_numbers and tensor.dtype.size == 1


def _renamed(name: str, selection: Selection) -> str:
    unused = [prefix for prefix in selection.strip_prefix if prefix]
    # Wrappers stack in either order, so each prefix comes off once, whenever it is in front.
    while prefix := next((prefix for prefix in unused if name.startswith(prefix)), None):
        name = name.removeprefix(prefix).removeprefix(".")
        unused.remove(prefix)
    for old, new in selection.rename:
        name = name.replace(old, new)
    return name


def _matches(name: str, renamed: str, patterns: Sequence[str]) -> bool:
    return any(each == pattern or fnmatchcase(each, pattern) for pattern in patterns for each in (name, renamed))


def _is_wanted(name: str, renamed: str, checkpoint: Checkpoint, selection: Selection) -> bool:
    if selection.trainable_only and name not in (checkpoint.trainable or ()):
        return False
    is_included = not selection.include or _matches(name, renamed, selection.include)
    return is_included and not (selection.exclude and _matches(name, renamed, selection.exclude))


def _cast(tensor: AnyTensor, dtype: DType | None) -> AnyTensor:
    is_castable = tensor.dtype.is_float and tensor.dtype.has_numbers
    return tensor.cast(dtype) if dtype and isinstance(tensor, Tensor) and is_castable else tensor


def _idle_flags(names: list[str], selection: Selection) -> list[str]:
    idle = [("--strip-prefix", p) for p in selection.strip_prefix if not _strips_any(p, names, selection)]
    idle += [("--rename", old) for old, _ in selection.rename if not any(old in name for name in names)]
    for flag, patterns in (("--include", selection.include), ("--exclude", selection.exclude)):
        idle += [(flag, p) for p in patterns if not any(_matches(n, _renamed(n, selection), [p]) for n in names)]
    return [f"{flag} {quote(value)} matches no name" for flag, value in idle]


def _strips_any(prefix: str, names: list[str], selection: Selection) -> bool:
    without = replace(selection, strip_prefix=[other for other in selection.strip_prefix if other != prefix])
    return any(_renamed(name, selection) != _renamed(name, without) for name in names)


def _wrapper_hints(names: list[str]) -> list[str]:
    flags = []
    while prefix := next((p for p in _WRAPPERS if all(name.startswith(p) for name in names)), None):
        flags.append(f"--strip-prefix {prefix}")
        names = [name.removeprefix(prefix) for name in names]
    flags += [f"--rename {part}=" for part in _INNER_WRAPPERS if any(part in name for name in names)]
    if not flags:
        return []
    return [f"the names carry a wrapper's prefix, which a plain model rejects; to remove it, add {' '.join(flags)}"]


def require_fit(selected: Selected, path: str) -> None:
    """Refuses by name whatever safetensors cannot hold as it is."""
    unfit = {name: reason for name, tensor in selected.tensors.items() if (reason := _why_unfit(name, tensor))}
    if unfit:
        described = listed((f"{name} ({reason})" for name, reason in unfit.items()), 8)
        cure = command("convert", path, "--to", "torch")
        help = Help("leave them out with --exclude, or keep them in a torch file", cure)
        message = f"safetensors cannot hold {counted(len(unfit), 'tensor')}: {described}"
        raise refusal(Code.UNSUPPORTED_TENSOR, path, message, help)


def _why_unfit(name: str, tensor: AnyTensor) -> str | None:
    if not isinstance(tensor, Tensor):
        held_by = tensor.subclass or (tensor.function if tensor.kind == "opaque" else "")
        return f"{tensor.kind} in {held_by}" if held_by else tensor.kind
    if tensor.dtype.safetensors is None or (tensor.dtype == FLOAT4_PAIR and not tensor.shape):
        return tensor.dtype.name
    if name == "__metadata__" or _SURROGATE.search(name):
        return "its name is not allowed"
    return None
