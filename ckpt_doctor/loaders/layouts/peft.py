"""From the names of a live PEFT model to those of an adapter file."""

import re

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_LORA_ADAPTER = re.compile(r"\.(?:lora_[A-Za-z_]+|modules_to_save)\.(?!(?:weight|bias)$)([^.]+)")


def adapter_names(checkpoint: Checkpoint) -> dict[str, str] | None:
    """The file's name for each weight that belongs in it. None unless this is a live PEFT model with its config."""
    home = next((home for home in checkpoint.model_folders if ADAPTER_CONFIG in home.files), None)
    if home is None:
        return None
    adapter = _adapter_of(checkpoint, home)
    names = {name: spelled for name in checkpoint.weights if (spelled := _file_name(name, adapter)) != name}
    if not names:
        return None
    config = read_json_object(home.files[ADAPTER_CONFIG], Code.CORRUPT, "restore it from the run's output folder")
    if "num_virtual_tokens" in config:  # Prompt learning saves what its encoder computes, not its weights.
        return None
    return names | {name: name for name in _base_weights(checkpoint, names, config.get("bias"))}


def _adapter_of(checkpoint: Checkpoint, home: Folder) -> str:
    """PEFT saves the adapter named default at the top, and others in subfolders of their names."""
    if home.parent and home.parent.identity in (other.identity for other in checkpoint.model_folders):
        return home.name
    adapters = {match[1] for name in checkpoint.weights if (match := _LORA_ADAPTER.search(name))}
    if len(adapters) > 1 and "default" not in adapters:
        message = f"it holds several adapters, and none is named default: {listed(sorted(adapters))}"
        raise refusal(Code.AMBIGUOUS, checkpoint.path, message, f"move {ADAPTER_CONFIG} away to get the live names")
    return adapters.pop() if len(adapters) == 1 else "default"


def _file_name(name: str, adapter: str) -> str:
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
    return [n for n in checkpoint.weights if n in kept and n not in adapter and not _LORA_ADAPTER.search(n)]


def adapter_weights(checkpoint: Checkpoint) -> dict[str, AnyTensor] | None:
    names = adapter_names(checkpoint)
    return None if names is None else {new: checkpoint.weights[old] for old, new in names.items()}
