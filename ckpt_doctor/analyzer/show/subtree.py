"""What a dotted key leads to, among a checkpoint's weights or anywhere in its files."""

from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.recipes import SpecialTensor, Tensor
from ckpt_doctor.core.text import fold_numbers
from ckpt_doctor.core.values.keys import follow, is_under
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.flattening import is_module
from ckpt_doctor.loaders.layouts.state_dicts import find_step, find_weights


class Subtree(NamedTuple):
    weights: Checkpoint
    """The tensors under the key."""
    values: list[Value]
    """The value there, unless it is nothing but those tensors."""


def subtree(key: str, checkpoint: Checkpoint, files: list[File]) -> Subtree:
    """Look among the weights, then in the checkpoint's tree, then in each file. Raises if the key is nowhere."""
    if under := {name: tensor for name, tensor in checkpoint.weights.items() if is_under(name, key)}:
        return Subtree(replace(checkpoint, weights=under), [])
    whole = Checkpoint(
        checkpoint.path,
        checkpoint.kind,
        checkpoint.title,
        checkpoint.files,
        step=checkpoint.step,
        state=checkpoint.state,
    )
    if found := _in_state(key, whole):
        return found
    by_path = {file.path: file for file in files}
    for first, *_ in fold_numbers(by_path).values():  # One rank's file stands for the others.
        file = by_path[first]
        alone = Checkpoint(
            file.path, file.format, f"{file.format} file", [file], step=find_step(file.root), state=file.root
        )
        if found := _in_state(key, alone):
            return found
    if checkpoint.faults:
        raise CheckpointError(checkpoint.faults[0])
    help = Help("see what it holds", command("show", checkpoint.path))
    raise refusal(Code.NO_SUCH_KEY, checkpoint.path, f"it holds nothing under {key}", help)


def _in_state(key: str, owner: Checkpoint) -> Subtree | None:
    try:
        tensors = owner.holding(find_weights(owner.state, key, owner.path))
    except CheckpointError as failure:
        tensors = owner.stopped_by(failure.finding)
    followed = follow(owner.state, key)
    values = [] if followed.rest else [followed.value]
    if tensors.weights and all(map(_is_state_dict, values)):
        return Subtree(tensors, [])
    return Subtree(tensors, values) if values else None


def _is_state_dict(value: Value) -> bool:
    is_flat = isinstance(value, dict) and all(isinstance(each, (Tensor, SpecialTensor)) for each in value.values())
    return is_flat or is_module(value)
