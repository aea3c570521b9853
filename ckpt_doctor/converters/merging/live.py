"""A base's weights as the live model holds them, and changes to those as `save_pretrained` writes them.

An adapter names live weights. On disk these may have other names, or be split or fused.
"""

from collections.abc import Iterable, Mapping

from ckpt_doctor.converters.merging.formulas import LowRank, Rearranged
from ckpt_doctor.converters.merging.settings import USE_PEFT
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.sources import Zeros
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.frameworks.translation.architecture import Architecture
from ckpt_doctor.frameworks.translation.inverse import LiveGroup, to_live

Written = dict[str, Tensor | Computed]


class LiveWeights:
    """Without an architecture the live names are the saved ones, as they were under transformers 4."""

    def __init__(self, saved: Mapping[str, Tensor], architecture: Architecture | None, path: str) -> None:
        self._saved, self._architecture, self._path = saved, architecture, path
        if architecture:
            groups = list(to_live(saved, architecture))
        else:
            groups = [LiveGroup({name: tensor}, [name]) for name, tensor in saved.items()]
        self.tensors = {name: tensor for group in groups for name, tensor in group.tensors.items()}
        self._groups = {name: group for group in groups for name in group.tensors}

    def saving(self, changes: Written, dropped: Iterable[str]) -> Written:
        """The saved weights, with some live ones changed or added and some dropped."""
        result: Written = dict(self._saved)
        for name in dropped:
            if name in self._groups and not self._groups[name].is_rearranged:
                del result[self._groups[name].saved_names[0]]
        for name, weight in changes.items():
            group = self._groups.get(name)
            if group is None:
                result |= self._translated({name: weight})
            elif not group.is_rearranged:
                result[group.saved_names[0]] = weight
            else:
                saved = self._translated({each: changes.get(each, tensor) for each, tensor in group.tensors.items()})
                if saved.keys() != set(group.saved_names):
                    message = f"{name} is saved in a way that the merge cannot reproduce"
                    raise refusal(Code.UNSUPPORTED_ADAPTER, self._path, message, USE_PEFT)
                result |= saved
        return result

    def _translated(self, live: Written) -> Written:
        """Translate live weights. A computed one goes as a placeholder, whose pieces then show where its items went."""
        if self._architecture is None:
            return live
        placeholders: dict[Storage, Computed] = {}
        recipes = {}
        for name, weight in live.items():
            if isinstance(weight, Computed):
                stored = self.tensors.get(name, weight.formula.inputs[0]).stored
                storage = Storage(Zeros(weight.numel * stored.size), 0, weight.numel * stored.size, name)
                placeholders[storage] = weight
                recipes[name] = Tensor.filling(storage, stored, weight.shape).cast(weight.dtype)
            else:
                recipes[name] = weight
        saved = self._architecture.to_saved(recipes, self._path)
        return {name: self._filled(each, placeholders) for name, each in saved.items() if isinstance(each, Tensor)}

    def _filled(self, recipe: Tensor, placeholders: dict[Storage, Computed]) -> Tensor | Computed:
        used = {piece.storage: placeholders[piece.storage] for piece in recipe.pieces if piece.storage in placeholders}
        if not used:
            return recipe
        first = next(iter(used.values()))
        if len(recipe.pieces) == 1 and recipe.runs() and recipe.numel == first.numel:
            return Computed(recipe.dtype, recipe.shape, first.formula)
        formulas = {storage: each.formula for storage, each in used.items() if isinstance(each.formula, LowRank)}
        if len(formulas) < len(used):
            message = (
                f"{next(iter(used)).name} is split or fused on disk, and only a plain LoRA can be merged into that"
            )
            raise refusal(Code.UNSUPPORTED_ADAPTER, self._path, message, USE_PEFT)
        return Computed(recipe.dtype, recipe.shape, Rearranged(recipe, formulas))
