"""Saving a live model's weights from a hand-written training loop."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpt_doctor.converters.commit_order import rivals_of
from ckpt_doctor.converters.destination import SUFFIXES
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.io.staging import staged
from ckpt_doctor.core.tensors.dtypes import DTYPES
from ckpt_doctor.core.tensors.names import Renaming
from ckpt_doctor.core.text import listed

logger = logging.getLogger("ckpt_doctor")

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class SavedModel:
    path: str
    tensors: int
    parameters: int
    bytes: int


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    accelerator: Any = None,
    trainable_only: bool = False,
    strip_prefix: str | None = None,
    transform: Transform | None = None,
) -> SavedModel:
    """Write the whole weights of a model that may be wrapped or sharded. Call it on every rank.

    `path` is a `.safetensors` file, a torch file (`.pt`, `.pth`, `.bin`, `.ckpt`), or a folder for `model.safetensors`.
    `transform` runs last, on the main process, and gets a state dict of CPU copies. If the save fails there, every
    rank raises, and an earlier file stays as it was.
    """
    import torch.distributed as distributed

    from ckpt_doctor.training.live_weights import gather_weights

    file = Path(path)
    if file.suffix not in (*SUFFIXES["safetensors"], *SUFFIXES["torch"]):
        file /= "model.safetensors"
    in_group = distributed.is_available() and distributed.is_initialized()
    is_main = not in_group or distributed.get_rank() == 0
    if accelerator is not None:
        is_main = accelerator.is_main_process
        accelerator.wait_for_everyone()
    elif in_group:
        distributed.barrier()
    weights = gather_weights(model, trainable_only=trainable_only, keep=is_main)
    outcome: list[SavedModel | str] = ["it was interrupted"]
    try:
        if is_main:
            weights = _without_prefix(weights, strip_prefix or "")
            outcome[0] = _write(transform(weights) if transform else weights, file)
    except Exception as failure:
        outcome[0] = f"{type(failure).__name__}: {failure}"
        raise
    finally:
        if in_group:
            distributed.broadcast_object_list(outcome, src=0)  # Also the closing barrier.
    if isinstance(outcome[0], str):
        message = f"the main process could not save: {outcome[0]}"
        raise refusal(Code.UNFINISHED_SAVE, str(file), message, "see the error of rank 0")
    return outcome[0]


def _without_prefix(weights: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Take a prefix off as `convert --strip-prefix` does, and refuse a clash."""
    names = Counter(map(Renaming((prefix,)).apply, weights))
    if clashes := [name for name, count in names.items() if count > 1]:
        raise misuse("strip_prefix", f"two weights would be named {listed(clashes)}", "rename them in a transform")
    return dict(zip(names, weights.values(), strict=True))


def _write(weights: Mapping[str, Any], file: Path) -> SavedModel:
    import torch
    from safetensors.torch import save_file

    tensors = _standalone_tensors(weights, file)
    with staged(file, size=sum(tensor.nbytes for tensor in tensors.values())) as stage:
        partial = stage.folder / file.name
        if file.suffix in SUFFIXES["torch"]:
            torch.save(tensors, partial)
        else:
            save_file(tensors, partial, metadata={"format": "pt"})
            partial.chmod(stage.folder.stat().st_mode & 0o666)  # The library makes it 0600, whatever the umask.
        stage.commit_file()
    if rivals := rivals_of(file):
        logger.warning("from_pretrained would prefer %s to the new %s: move that away", listed(rivals), file)
    parameters = sum(tensor.numel() for tensor in tensors.values())
    return SavedModel(str(file), len(tensors), parameters, file.stat().st_size)


def _standalone_tensors(weights: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """Make each tensor contiguous and alone in its storage, whatever a transform has made of it."""
    import torch

    if not isinstance(weights, Mapping):
        raise misuse("transform", f"it returned {type(weights).__name__}", "return a dict of names and tensors")
    if not weights:
        raise refusal(
            Code.HOLLOW_WEIGHTS, str(file), "no weights are left to save", "check trainable_only and transform"
        )
    if unfit := [name for name, value in weights.items() if not _is_dense(value)]:
        message = f"these are not dense tensors with data, of a dtype that safetensors has: {listed(unfit)}"
        raise refusal(Code.UNSUPPORTED_TENSOR, str(file), message, "convert or remove them in a transform")
    tensors, storages = {}, set()
    for name, value in weights.items():
        tensor = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = tensor.untyped_storage()
        is_alone = storage.data_ptr() not in storages and storage.nbytes() == tensor.nbytes
        storages.add(storage.data_ptr())
        tensors[name] = tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def _is_dense(value: Any) -> bool:
    import torch

    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    dtype = DTYPES.get(str(value.dtype).removeprefix("torch."))
    return value.layout == torch.strided and not value.is_meta and dtype is not None and dtype.safetensors is not None
