"""Which weights are written, under which names and in which dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ckpt_doctor.converters.precision import Cast, Protection, cast_weights
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.names import Renaming, unwrapping
from ckpt_doctor.core.tensors.portability import why_unfit
from ckpt_doctor.core.tensors.recipes import AnyTensor, SpecialTensor
from ckpt_doctor.core.text import counted, fold_numbers, listed, quote
from ckpt_doctor.frameworks.libraries.adapters import Adapter
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.weights import find_aliases


@dataclass(frozen=True)
class Selection:
    """The flags that choose, rename and cast weights."""

    dtype: DType | None = None
    renaming: Renaming = field(default_factory=Renaming)
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    trainable_only: bool = False
    drop_tied: bool = False

    @property
    def narrows(self) -> bool:
        """Whether it may take only a part of the model."""
        return bool(self.include or self.exclude or self.trainable_only)


@dataclass
class Selected:
    tensors: dict[str, AnyTensor] = field(default_factory=dict)
    dropped_ties: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def select(
    checkpoint: Checkpoint, selection: Selection, adapter: Adapter | None = None, *, hints_at_wrappers: bool = True
) -> Selected:
    """Apply the flags to a checkpoint's weights, or only to those of its `adapter`, under the names that PEFT saves."""
    if selection.trainable_only and checkpoint.trainable is None:
        message = "it does not record which weights were trainable"
        raise refusal(Code.NO_WEIGHTS, checkpoint.path, message, "name them with --include GLOB")
    if adapter is None and selection == Selection() and checkpoint.weights:  # With many tensors, this saves seconds.
        hints = _wrapper_hint(list(checkpoint.weights)) if hints_at_wrappers else []
        return Selected(dict(checkpoint.weights), remarks=hints)
    weights, saved_names = dict(checkpoint.weights), {name: name for name in checkpoint.weights}
    if adapter:
        if not selection.trainable_only:
            adapter.require_whole()
        weights |= adapter.frozen
        saved_names = adapter.names | {name: name for name in adapter.frozen}
    cast = Cast({name: weights[name] for name in saved_names}, {})
    if selection.dtype:
        cast = cast_weights(cast.tensors, selection.dtype, checkpoint.held_dtypes)

    selected = Selected()
    originals: dict[str, str] = {}
    new_names = {name: selection.renaming.apply(saved_names.get(name, name)) for name in weights}
    for name, new_name in new_names.items():
        if name not in saved_names or not _is_wanted(name, new_name, checkpoint, selection):
            selected.left_out.append(name)
        elif new_name in originals:
            message = f"{originals[new_name]} and {name} would both be named {new_name}"
            raise refusal(Code.NAME_CLASH, checkpoint.path, message, "rename less, or leave one out with --exclude")
        else:
            originals[new_name] = name
            selected.tensors[new_name] = cast.tensors[name]
    if not selected.tensors:
        help = Help("see their names", command("show", checkpoint.path))
        message = f"none of its {counted(len(checkpoint.weights), 'weight')} is selected"
        raise refusal(Code.NO_WEIGHTS, checkpoint.path, message, help)
    if selection.drop_tied:
        _drop_ties(selected)

    selected.remarks += _idle_flags(list(saved_names.values()), new_names, selection)
    if hints_at_wrappers:
        selected.remarks += _wrapper_hint(list(selected.tensors))
    selected.remarks += _cast_remarks(originals, weights, cast)
    if adapter and adapter.frozen_source and not adapter.frozen.keys().isdisjoint(originals.values()):
        frozen, path = counted(len(adapter.frozen), "frozen weight"), adapter.frozen_source.path
        selected.remarks.append(f"took {frozen} of the adapter, which the checkpoint lacks, from {path}")
    return selected


def _matches(name: str, new_name: str, patterns: Sequence[str]) -> bool:
    return any(each == pattern or fnmatchcase(each, pattern) for pattern in patterns for each in (name, new_name))


def _is_wanted(name: str, new_name: str, checkpoint: Checkpoint, selection: Selection) -> bool:
    if selection.trainable_only and name not in (checkpoint.trainable or ()):
        return False
    if selection.include and not _matches(name, new_name, selection.include):
        return False
    return not _matches(name, new_name, selection.exclude)


def _drop_ties(selected: Selected) -> None:
    selected.dropped_ties = find_aliases(selected.tensors)
    for name in selected.dropped_ties:
        del selected.tensors[name]
        selected.left_out.append(name)


def _idle_flags(saved_names: list[str], new_names: dict[str, str], selection: Selection) -> list[str]:
    """A remark for each flag that changed nothing, which is most likely mistyped."""
    idle = [("--strip-prefix", prefix) for prefix in selection.renaming.idle_prefixes(saved_names)]
    idle += [("--rename", old) for old in selection.renaming.idle_replacements(saved_names)]
    for flag, patterns in (("--include", selection.include), ("--exclude", selection.exclude)):
        for pattern in patterns:
            if not any(_matches(name, new_name, [pattern]) for name, new_name in new_names.items()):
                idle.append((flag, pattern))
    return [f"{flag} {quote(value)} matches no name" for flag, value in idle]


def _wrapper_hint(names: list[str]) -> list[str]:
    flags = unwrapping(names).flags
    if not flags:
        return []
    return [f"the names carry a wrapper's prefix, which a plain model rejects; to remove it, add {' '.join(flags)}"]


def _cast_remarks(originals: dict[str, str], weights: Mapping[str, AnyTensor], cast: Cast) -> list[str]:
    """Name what the cast left alone, and tell if it widened 8-bit floats. `originals` maps new names to old ones."""
    remarks = []
    for protection in Protection:
        spared = [new_name for new_name, name in originals.items() if cast.left_alone.get(name) is protection]
        if spared:
            remarks.append(f"--dtype left alone {protection.value}: {listed(fold_numbers(spared), 12)}")
    if any(weights[name].dtype.size == 1 < cast.tensors[name].dtype.size for name in originals.values()):
        remarks.append("8-bit floats were widened as they are: no scale of a quantized model was applied")
    return remarks


def require_data(selected: Selected, path: str) -> None:
    """Refuse the weights that the checkpoint names and never saved, since no format can hold those."""
    special = {name: tensor for name, tensor in selected.tensors.items() if isinstance(tensor, SpecialTensor)}
    unsaved = [name for name, tensor in special.items() if tensor.kind == "unsaved"]
    if unsaved:
        message = f"it has no values for {listed(unsaved, 8)}: ZeRO-3 did not save them, and scan says why"
        help = "leave them out with --exclude, and take them from the base model"
        raise refusal(Code.HOLLOW_WEIGHTS, path, message, help)


def require_fit(selected: Selected, path: str) -> None:
    """Refuse by name whatever safetensors cannot hold as it is."""
    unfit = [f"{name} ({reason})" for name, tensor in selected.tensors.items() if (reason := why_unfit(name, tensor))]
    if unfit:
        cure = command("convert", path, "--to", "torch")
        help = Help("leave them out with --exclude, or keep them in a torch file", cure)
        message = f"safetensors cannot hold {counted(len(unfit), 'tensor')}: {listed(unfit, 8)}"
        raise refusal(Code.UNSUPPORTED_TENSOR, path, message, help)
