"""Which weights each of the two paths of a diff stands for."""

import os
from dataclasses import dataclass, replace

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.analyzer.diff.pairing import NamedTensors
from ckpt_doctor.analyzer.show.inventory import other_tensors
from ckpt_doctor.core.help import command
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.names import Renaming
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.values.tree import walk
from ckpt_doctor.frameworks.libraries.adapters import find_adapter
from ckpt_doctor.frameworks.translation.foreign.registry import family_of
from ckpt_doctor.frameworks.translation.saving import as_foreign_model
from ckpt_doctor.loaders.discovery.survey import PathLike
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import size_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice


@dataclass(frozen=True)
class Side:
    label: str
    checkpoint: Checkpoint
    choice: WeightChoice
    weights: NamedTensors
    remarks: list[str]

    def nearest_to(self, other: "Side") -> "Side":
        """This side, or only its adapter if that is more like the other side.

        `convert` writes only the adapter of a PEFT run, and under other names than the live model's.
        """
        adapter = find_adapter(self.checkpoint, FileCache())
        if adapter is None:
            return self
        tensors, theirs = adapter.tensors(self.checkpoint.weights), other.weights.keys()
        if len(tensors.keys() ^ theirs) >= len(self.weights.keys() ^ theirs):
            return self
        remarks = [*self.remarks, "only its adapter is compared, under the names that PEFT saves"]
        if adapter.frozen_source:
            remarks.append(f"the frozen part of the adapter is that in {adapter.frozen_source.path}")
        return replace(self, weights=tensors, remarks=remarks)

    def translated_for(self, other: "Side") -> "Side":
        """This side as `convert --to hf` would write it, if it has a trainer's own names.

        So a Megatron save can be held against its export, or against a save in Megatron's other format.
        """
        family = family_of(self.weights)
        if family is None or self.weights is not self.checkpoint.weights:
            return self
        model = as_foreign_model(self.checkpoint, family, other.checkpoint)
        if model is None:
            return self
        remark = f"{family.title}'s tensors are compared as convert --to hf writes them"
        return replace(self, weights=model.tensors, remarks=[*self.remarks, remark])

    def fixes(self, renaming: Renaming) -> list[str]:
        """The command that renames this side so, if that changes anything."""
        if not renaming.flags:
            return []
        flags = ["--to", "safetensors"]
        if self.choice.key:
            flags += ["--key", self.choice.key]
        if self.choice.weights != "auto":
            flags += ["--weights", self.choice.weights]
        flags += [*renaming.flags, "-o", f"renamed-{self.label.lower()}"]
        return [command("convert", self.checkpoint.path, *flags)]


def in_common_names(left: Side, right: Side) -> tuple[Side, Side]:
    """Both sides under transformers' names, if that lets more of their tensors meet."""
    if left.weights.keys() == right.weights.keys():
        return left, right
    first, second = left.translated_for(right), right.translated_for(left)
    strays = len(left.weights.keys() ^ right.weights.keys())
    return (first, second) if len(first.weights.keys() ^ second.weights.keys()) < strays else (left, right)


def load_side(label: str, path: PathLike, choice: WeightChoice) -> Side:
    """The weights at a path. Of a file without any, such as an optimizer's, all the tensors."""
    checkpoint = choose([os.fspath(path)], FileCache(), choice)
    if choice.key is None:
        checkpoint = other_tensors(checkpoint) or checkpoint
    checkpoint.require_weights()
    # Loading weighed the dense tensors only, not the parts of sparse ones.
    size = sum(part.nbytes for _, part in walk(checkpoint.weights) if isinstance(part, Tensor))
    require_proportionate(size, size_of(checkpoint.files), checkpoint.path)
    return Side(label, checkpoint, choice, checkpoint.weights, list(checkpoint.remarks))
