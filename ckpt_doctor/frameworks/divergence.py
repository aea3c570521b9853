"""Finds weights and optimizer moments that have become NaN, from a few values of each."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.parallel import reading_each
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import LazyPieces, Tensor
from ckpt_doctor.core.tensors.sampling import first_values, spread_values
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.core.values.tree import Value, walk
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.shortfalls import use_another_save
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.megatron import torch_dist
from ckpt_doctor.loaders.layouts.optimizer_state import optimizers_in

_MOST_TENSORS = 4096
_MOST_UNREAD_MOMENTS = 4
"""Of a distributed checkpoint, in which finding a moment takes a read for each rank."""
_PARAMETER = regex(r"(?:.*[._])?(?:weight|bias|kernel|embed(?:ding)?s?|proj)(?:_[a-z0-9_]+)?|.*lora_.*")
_BUFFER = regex(r"mask|running_|cache|buffer|queue|observer|_scale|m(?:in|ax)_val")
_MOMENT = regex(r"(?:.*\.)?(?:\w*exp_avg\w*|momentum_buffer|square_avg|sum|exp_inf|acc_delta|grad_avg|[mv]|[mn]u)")
_GO_BACK = "go back to an earlier checkpoint"


class Sampled(NamedTuple):
    paths: set[str]
    """Those of the checkpoints of which some values were read."""
    findings: list[Finding]


def sample_values(loaded: Loaded, finite: Set[Storage] | None = None) -> Sampled:
    """Sample every checkpoint and optimizer.

    `finite` has the storages that `--deep` has cleared. Without it remote files are left alone, as each sample is a
    request.
    """
    remote = set() if finite is not None else {file.path for file in loaded.files if file.source.is_remote}
    remote |= {each.path for each in (*loaded.checkpoints, *loaded.states) if any(f.path in remote for f in each.files)}
    sampled = Sampled(set(), [])
    for checkpoint in loaded.checkpoints:
        if checkpoint.path not in remote and not checkpoint.faults and _parameters(checkpoint):
            sampled.paths.add(checkpoint.path)
            sampled.findings.extend(check_divergence(checkpoint, loaded.cache, finite))
    moments = {each.path: each.moments() for each in loaded.checkpoints if each.path in sampled.paths}
    for path, root in loaded.trees():
        if path not in remote:
            moments[path] = _moments_in(root)
    # NaN weights make every moment NaN in the next step, which is no second event.
    diverged = {finding.path for finding in sampled.findings}
    diverged_folders = {
        each.model_folders[0].path for each in loaded.checkpoints if each.path in diverged and each.model_folders
    }
    for path, tensors in moments.items():
        if path in diverged or (path.rpartition("/")[0] or ".") in diverged_folders:
            continue
        if spoiled := _not_finite(tensors, finite):
            message = (
                f"{counted(len(spoiled), 'moment')} of the optimizer, such as {spoiled[0]}, became NaN or infinite"
            )
            sampled.findings.append(error(Code.DIVERGED, path, message, _GO_BACK))
    return sampled


def check_divergence(checkpoint: Checkpoint, files: FileCache, finite: Set[Storage] | None = None) -> Iterator[Finding]:
    """Yield a finding if every sampled value of some parameter is NaN or infinite."""
    parameters = _parameters(checkpoint)
    spoiled = _not_finite(parameters, finite)
    if not spoiled:
        return
    which = (
        "the weights are"
        if len(spoiled) == len(parameters)
        else f"{listed(spoiled, 1)} {'is' if len(spoiled) == 1 else 'are'}"
    )
    message, help = f"{which} NaN or infinite", Help(_GO_BACK)
    if checkpoint.model_folders:
        folder = checkpoint.model_folders[0]
        help = use_another_save(folder, "do not train on from it")
        if onset := TrainerFolder(folder, files).state.onset_of_divergence:
            message += f"; {onset}"
    yield error(Code.DIVERGED, checkpoint.path, message, help if help.command else _GO_BACK)


def _parameters(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The floating-point weights that were trained. A mask or a running minimum may rightly be infinite."""
    floats = {name: t for name, t in checkpoint.weights.items() if isinstance(t, Tensor) and t.dtype.is_float}
    if checkpoint.trainable:
        return {name: tensor for name, tensor in floats.items() if name in checkpoint.trainable}
    return {name: tensor for name, tensor in floats.items() if _PARAMETER.fullmatch(name) and not _BUFFER.search(name)}


def _moments_in(root: Value) -> dict[str, Tensor]:
    moments = {
        name: value
        for optimizer in optimizers_in(root)
        for name, value in walk(optimizer)
        if isinstance(value, Tensor) and value.dtype.is_float and _MOMENT.fullmatch(name)
    }
    moments |= torch_dist.moments_in(root)
    if any(isinstance(tensor.pieces, LazyPieces) for tensor in moments.values()):
        return {name: moments[name] for name in _spread(list(moments), _MOST_UNREAD_MOMENTS)}
    return moments


def _not_finite(tensors: Mapping[str, Tensor], finite: Set[Storage] | None) -> list[str]:
    """The names of those in which no sampled value is finite. Most are cleared by their first values alone."""
    names = _spread(list(tensors), _MOST_TENSORS)
    try:
        if finite:
            names = [name for name in names if any(piece.storage not in finite for piece in tensors[name].pieces)]
        firsts = first_values([tensors[name] for name in names])
        suspects = [name for name, values in zip(names, firsts, strict=True) if _none_is_finite(values)]
        is_remote = any(tensors[name].pieces[0].storage.source.is_remote for name in suspects)
        spread = reading_each(spread_values, [tensors[name] for name in suspects], is_remote)
        return [name for name, values in zip(suspects, spread, strict=True) if _none_is_finite(values)]
    except CheckpointError:
        return []  # Damage is for the other checks to report.


def _none_is_finite(values: Sequence[float]) -> bool:
    return bool(values) and not any(map(math.isfinite, values))


def _spread(names: list[str], most: int) -> list[str]:
    return names[:: -(-len(names) // most) or 1]
