"""From the weights of a live PEFT model to those of its adapter file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_LORA_ADAPTER = re.compile(r"\.(?:lora_[A-Za-z_]+|modules_to_save)\.(?!(?:weight|bias)$)([^.]+)")
_LORA_FACTOR = re.compile(r"(?P<before>.+\.lora_(?:embedding_)?)(?P<factor>[AB])(?P<after>\.weight|)")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Adapter:
    """What PEFT would save of a live model."""

    path: str
    names: dict[str, str]
    """The adapter file's name for each live weight that belongs in it."""
    frozen: dict[str, Tensor]
    """What the checkpoint lacks and the adapter file beside it has. Trainer keeps frozen weights out of ZeRO shards."""
    frozen_source: Source | None
    """That file, if anything is taken from it."""
    missing: list[str]
    """What belongs to the adapter, and is in neither."""

    def tensors(self, live: Mapping[str, AnyTensor]) -> dict[str, AnyTensor]:
        """The adapter file's tensors, given the checkpoint's weights or a cast of them."""
        return {**{saved: live[name] for name, saved in self.names.items()}, **self.frozen}

    def require_whole(self) -> None:
        """Refuse an adapter with a part missing, which PEFT would load with random values in its place."""
        if self.missing:
            message = (
                f"the adapter lacks {counted(len(self.missing), 'frozen weight')}, which no intact adapter file "
                f"beside it holds either: {listed(fold_numbers(self.missing))}"
            )
            help = (
                f"copy {_ADAPTER_FILES[0]} from any other save of this run next to {ADAPTER_CONFIG}, "
                "or convert only the trained part with --trainable-only"
            )
            raise refusal(Code.PARTIAL_WEIGHTS, self.path, message, help)


def find_adapter(checkpoint: Checkpoint, files: FileCache) -> Adapter | None:
    """The adapter in a checkpoint. None unless that is a live PEFT model with its config."""
    folder = next((folder for folder in checkpoint.model_folders if ADAPTER_CONFIG in folder.files), None)
    if folder is None:
        return None
    names = _saved_names(checkpoint, folder)
    if not names:
        return None
    present = set(names.values())
    source, beside = _adapter_file(folder, files)
    absent = {name: tensor for name, tensor in beside.items() if name not in present}
    if present.isdisjoint(beside):  # It is another adapter's file.
        absent = {}
    frozen = {name: tensor for name, tensor in absent.items() if tensor.numel and tensor.is_whole}
    expected = {name for name in absent if ".lora_" in name} | _other_factors(present | frozen.keys())
    missing = sorted(expected - present - frozen.keys())
    return Adapter(checkpoint.path, names, frozen, source if frozen else None, missing)


def adapter_weights(checkpoint: Checkpoint, live: Mapping[str, AnyTensor] | None = None) -> dict[str, AnyTensor] | None:
    """The whole adapter under the names that PEFT saves, from the checkpoint's weights or a cast of them.

    None if the checkpoint is no live PEFT model. Raises `CheckpointError` if part of the adapter is lost.
    """
    adapter = find_adapter(checkpoint, FileCache())
    if adapter is None:
        return None
    adapter.require_whole()
    return adapter.tensors(checkpoint.weights if live is None else live)


def _saved_names(checkpoint: Checkpoint, folder: Folder) -> dict[str, str]:
    """The adapter file's name for each live weight that belongs in it."""
    adapter = _adapter_name(checkpoint, folder)
    every = {name: _saved_name(name, adapter) for name in checkpoint.weights}
    names = {name: saved for name, saved in every.items() if saved != name}
    if not names:
        return {}
    config = read_json_object(folder.files[ADAPTER_CONFIG], Code.CORRUPT, "restore it from the run's output folder")
    if "num_virtual_tokens" in config:  # Prompt learning saves what its encoder computes, not its weights.
        return {}
    return names | {name: name for name in _base_weights(checkpoint, names, config.get("bias"))}


def _adapter_name(checkpoint: Checkpoint, folder: Folder) -> str:
    """The name of the adapter whose config is in `folder`. PEFT saves all but `default` in subfolders."""
    if folder.parent and folder.parent.identity in (other.identity for other in checkpoint.model_folders):
        return folder.name
    adapters = {match[1] for match in map(_LORA_ADAPTER.search, checkpoint.weights) if match}
    if len(adapters) > 1 and "default" not in adapters:
        message = f"it holds several adapters, and none is named default: {listed(sorted(adapters))}"
        raise refusal(Code.AMBIGUOUS, checkpoint.path, message, f"move {ADAPTER_CONFIG} away to get the live names")
    return adapters.pop() if len(adapters) == 1 else "default"


def _saved_name(name: str, adapter: str) -> str:
    """A live name without the adapter's name in it."""
    if f".modules_to_save.{adapter}." in name:
        return name.replace(f".modules_to_save.{adapter}.", ".")
    module, _, leaf = name.rpartition(".")
    if leaf == adapter:
        return module
    if module.endswith(f".lora_magnitude_vector.{adapter}"):
        return module.removesuffix(f".{adapter}")
    return f"{module.removesuffix(f'.{adapter}')}.{leaf}" if module else name


def _base_weights(checkpoint: Checkpoint, adapter: dict[str, str], bias: object) -> list[str]:
    """What an adapter file holds of the base model: targeted embeddings, biases if asked, and whatever was trained."""
    targets = [name.partition(".lora_") for name in adapter]
    kept = {f"{module}.base_layer.weight" for module, _, part in targets if part.startswith("embedding")}
    if bias == "all":
        kept |= {name for name in checkpoint.weights if name.endswith(".bias")}
    elif bias == "lora_only":
        kept |= {f"{module}.base_layer.bias" for module, _, _ in targets}
    kept |= {name for name in checkpoint.trainable or () if ".original_module." not in name}
    kept -= adapter.keys()
    return [name for name in checkpoint.weights if name in kept and not _LORA_ADAPTER.search(name)]


def _adapter_file(folder: Folder, files: FileCache) -> tuple[Source | None, dict[str, Tensor]]:
    """The adapter file in a folder, and its tensors. A cut file counts, as each tensor tells if it is whole."""
    for name in _ADAPTER_FILES:
        if name not in folder.files:
            continue
        file = files.load(folder.files[name])
        is_usable = all(finding.code == Code.TRUNCATED for finding in file.errors) and not file.is_unwritten
        if is_usable and isinstance(file.root, dict):
            return file.source, {
                key: value for key, value in file.root.items() if isinstance(key, str) and isinstance(value, Tensor)
            }
    return None, {}


def _other_factors(names: set[str]) -> set[str]:
    """The name of lora_B for each lora_A, and the reverse."""
    factors = (match for match in map(_LORA_FACTOR.fullmatch, names) if match)
    return {f"{match['before']}{'B' if match['factor'] == 'A' else 'A'}{match['after']}" for match in factors}
