"""The whole merge, from an adapter's tensors and a base to the weights and the config that are written."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckpt_doctor.converters.merging.base import UNQUANTIZED, Base, align
from ckpt_doctor.converters.merging.config import for_task, merged_config
from ckpt_doctor.converters.merging.formulas import AsHeld
from ckpt_doctor.converters.merging.live import Written
from ckpt_doctor.converters.merging.model import MergedModel, merge_model
from ckpt_doctor.converters.merging.parts import sort_parts
from ckpt_doctor.converters.merging.settings import LoraSettings
from ckpt_doctor.converters.precision import cast_weights, main_dtype
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.operations import zeros
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import counted

_PRETRAINING_HEADS = ("lm_head.", "cls.")


@dataclass(frozen=True)
class Merged:
    weights: Written
    config: dict[str, Any]
    left_out: list[str]
    changes: list[str]
    has_new_tokens: bool

    @cached_property
    def outline(self) -> dict[str, AnyTensor]:
        """The weights with zeros for those that are computed, for whatever asks only for names, shapes and dtypes."""
        return {
            name: zeros(weight.dtype, weight.shape) if isinstance(weight, Computed) else weight
            for name, weight in self.weights.items()
        }


def merge(
    adapter: Mapping[str, AnyTensor], settings: LoraSettings, base: Base, dtype: DType | None, path: str
) -> Merged:
    """Add an adapter file's tensors to a base. No value is read, except to see whether tied weights stay equal."""
    parts = sort_parts(adapter, path, settings.is_dora)
    saved = _cast(base.tensors, dtype)
    config = for_task(base.config, settings)
    aligned = align(saved, config, parts, path)
    weights = _with_both_names(aligned.live.tensors, aligned.ties)
    # A formula reads the values as they are stored, so that --dtype does not round them first.
    exact = {name: tensor.cast(tensor.stored) for name, tensor in weights.items()}
    model = merge_model(exact, aligned.ties, parts, settings, aligned.prefix, path)
    _require_unquantized(weights, model, base.checkpoint.path)

    changed = {*model.replaced, *model.formulas, *(aligned.ties if model.untied else ())}
    dropped = [] if model.untied else _tied_copies(aligned.ties, aligned.live.tensors)
    changes = [f"{counted(len(model.formulas), 'weight')} merged"]
    if model.replaced:
        changes[0] += f", and {len(model.replaced):,} taken from the adapter"
    if config != base.config:
        dropped += [name for name in weights if name.startswith(_PRETRAINING_HEADS) and name not in changed]
        changes.append(f"architectures became {config['architectures'][0]}, the adapter's task")
    usual = main_dtype(saved)
    updated = {
        name: _written(name, model, weights[name].dtype if name in weights else usual)
        for name in model.weights
        if name in changed and name not in dropped
    }
    config, config_changes = merged_config(config, model, path)
    return Merged(
        weights=aligned.live.saving(updated, dict.fromkeys(dropped)),
        config=config,
        left_out=[name for name in dropped if name in aligned.live.tensors],
        changes=changes + config_changes,
        has_new_tokens=model.vocabulary is not None,
    )


def _cast(tensors: dict[str, Tensor], dtype: DType | None) -> dict[str, Tensor]:
    if dtype is None:
        return tensors
    return {name: each for name, each in cast_weights(tensors, dtype, {}).tensors.items() if isinstance(each, Tensor)}


def _with_both_names(tensors: Mapping[str, Tensor], ties: Mapping[str, str]) -> dict[str, Tensor]:
    weights = dict(tensors)
    for name, source in ties.items():
        if name in weights:
            weights.setdefault(source, weights[name])
    return weights | {name: weights[source] for name, source in ties.items() if name not in weights}


def _tied_copies(ties: Mapping[str, str], tensors: Mapping[str, Tensor]) -> list[str]:
    """The tied names that are not written: all but those that the base's file has bytes of their own for."""
    copies = []
    for name, source in ties.items():
        if name not in tensors or (source in tensors and tensors[name].identity == tensors[source].identity):
            copies.append(name)
    return copies


def _written(name: str, model: MergedModel, dtype: DType | None) -> Tensor | Computed:
    """A changed weight in the dtype that the base has for it."""
    weight = model.weights[name]
    if name in model.formulas:
        return Computed(dtype or weight.dtype, weight.shape, model.formulas[name])
    if dtype is None or not weight.dtype.is_float:
        return weight
    if name in model.replaced and weight.dtype not in (weight.stored, dtype):
        return Computed(dtype, weight.shape, AsHeld(weight))
    return weight.cast(dtype)


def _require_unquantized(weights: Mapping[str, Tensor], model: MergedModel, path: str) -> None:
    """Refuse to add to codes or to replace them, in a base whose config does not say that it is quantized."""
    for name in (*model.formulas, *model.replaced):
        held = weights.get(name, model.weights[name]).stored
        is_changed_as_float = name in model.formulas or model.weights[name].dtype.is_float
        if is_changed_as_float and not (held.is_float and held.size > 1):
            message = f"{name} is held as {held}, so it is quantized, and an adapter cannot be added to its codes"
            raise refusal(Code.UNSUPPORTED_ADAPTER, path, message, UNQUANTIZED)
