"""From the names of a live PEFT model to those of an adapter file."""

import re
from collections import Counter

from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors import AnyTensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.checkpoint import Checkpoint
from ckpt_doctor.loaders.json_files import read_json_object

ADAPTER_CONFIG = "adapter_config.json"
_LIVE_NAME = re.compile(r"(?P<module>.*)\.(?P<part>lora_[A-Za-z_]+|modules_to_save)\.(?P<adapter>[^.]+)(?P<rest>\..*)?")
_LEAVES = ("weight", "bias")


def adapter_names(checkpoint: Checkpoint) -> dict[str, str] | None:
    """The file's name for each weight that belongs in it. None unless this is a live LoRA model with its config."""
    config = next((home.files[ADAPTER_CONFIG] for home in checkpoint.homes if ADAPTER_CONFIG in home.files), None)
    matches = [m for name in checkpoint.weights if (m := _LIVE_NAME.fullmatch(name)) and m["adapter"] not in _LEAVES]
    if config is None or not matches:
        return None
    adapters = Counter(match["adapter"] for match in matches)
    # PEFT saves the adapter named default at the top, beside this config, and others in subfolders.
    if len(adapters) > 1 and "default" not in adapters:
        message = f"it holds several adapters, and none is named default: {listed(adapters)}"
        raise refusal("ambiguous", checkpoint.path, message, f"move {ADAPTER_CONFIG} away to get the live names")
    adapter = "default" if "default" in adapters else next(iter(adapters))
    matches = [match for match in matches if match["adapter"] == adapter]
    names = {match[0]: _file_name(match) for match in matches}
    embeddings = {f"{m['module']}.base_layer.weight" for m in matches if m["part"].startswith("lora_embedding")}
    bias = read_json_object(config, "corrupt", "restore it from the run's output folder").get("bias")
    targeted = {f"{match['module']}.base_layer.bias" for match in matches}
    for name in checkpoint.weights:
        is_trained = name in (checkpoint.trainable or ()) and ".original_module." not in name
        is_kept_bias = (bias == "all" and name.endswith(".bias")) or (bias == "lora_only" and name in targeted)
        if not _LIVE_NAME.fullmatch(name) and (is_trained or is_kept_bias or name in embeddings):
            names[name] = name
    return names


def _file_name(match: re.Match[str]) -> str:
    module, part, rest = match["module"], match["part"], match["rest"] or ""
    if part == "modules_to_save":
        return module + rest
    return f"{module}.{part}{'' if part == 'lora_magnitude_vector' else rest}"


def adapter_weights(checkpoint: Checkpoint) -> dict[str, AnyTensor] | None:
    names = adapter_names(checkpoint)
    return None if names is None else {new: checkpoint.weights[old] for old, new in names.items()}
