"""What a dotted key leads to, among a checkpoint's weights or anywhere in its files."""

from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.recipes import SpecialTensor, Tensor
from ckpt_doctor.core.text import fold_numbers
from ckpt_doctor.core.values.tree import Value, children, key_text
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.state_dicts import is_module, take_weights


class Subtree(NamedTuple):
    weights: Checkpoint
    """The tensors under the key."""
    values: list[Value]
    """The value there, unless it is nothing but those tensors."""


def subtree(key: str, checkpoint: Checkpoint, files: list[File]) -> Subtree:
    if under := {name: tensor for name, tensor in checkpoint.weights.items() if f"{name}.".startswith(f"{key}.")}:
        return Subtree(replace(checkpoint, weights=under), [])
    if found := _in_tree(key, checkpoint.state, checkpoint):
        return found
    by_path = {file.path: file for file in files}
    for first, *_ in fold_numbers(by_path).values():  # One rank's file stands for the others.
        file = by_path[first]
        if found := _in_tree(key, file.root, Checkpoint(file.path, file.format, f"{file.format} file", [file])):
            return found
    if checkpoint.faults:
        raise CheckpointError(checkpoint.faults[0])
    help = Help("see what it holds", command("show", checkpoint.path))
    raise refusal(Code.NO_SUCH_KEY, checkpoint.path, f"it holds nothing under {key}", help)


def _in_tree(key: str, root: Value, owner: Checkpoint) -> Subtree | None:
    tensors = Checkpoint(owner.path, owner.kind, owner.title, owner.files, step=owner.step, state=root)
    take_weights(tensors, key)
    values = _value_at(root, key)
    if tensors.weights and all(map(_is_state_dict, values)):
        return Subtree(tensors, [])
    return Subtree(tensors, values) if values else None


def _value_at(value: Value, key: str) -> list[Value]:
    """Empty if there is none, since None is a value too. Names may hold dots, so the longest that fits is taken."""
    while key:
        named = ((key_text(name), child) for name, child in children(value))
        if not (fitting := [(name, child) for name, child in named if f"{key}.".startswith(f"{name}.")]):
            return []
        name, value = max(fitting, key=lambda each: len(each[0]))
        key = key[len(name) + 1 :]
    return [value]


def _is_state_dict(value: Value) -> bool:
    is_flat = isinstance(value, dict) and all(isinstance(each, (Tensor, SpecialTensor)) for each in value.values())
    return is_flat or is_module(value)
