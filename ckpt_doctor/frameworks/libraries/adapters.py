"""From the weights of a live PEFT model to those of its adapter file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.names import unwrapping
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG, ADAPTER_FILES, CONFIG
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_LORA_ADAPTER = regex(r"\.(?:lora_[A-Za-z_]+|modules_to_save)\.(?!(?:weight|bias)$)([^.]+)")
_LIVE_LORA = regex(r"\.lora_A\.[^.]+\.weight$|\.lora_embedding_A\.")
_SAVED_LORA = regex(r"\.lora_(?:A\.weight|embedding_A)$")
_FACTOR = regex(r"(?P<module>.+)\.(?P<factor>(?:lora|hada)_\w+(?:\.weight)?)")
_FACTOR_SETS = (
    ("lora_A.weight", "lora_B.weight"),
    ("lora_embedding_A", "lora_embedding_B"),
    ("lora_A", "lora_B", "lora_E"),
    ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"),
)
"""What one module has all of, or none of, in LoRA, AdaLoRA and LoHa."""
_PEFT_MODEL = "base_model."
_BESIDE_RANK_FILES = "lora_adapter"
_RESTORE_CONFIG = "restore it from the run's output folder"


class Adapter(NamedTuple):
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
    config: Source | None
    """Its adapter_config.json, if there is one."""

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
                f"copy {ADAPTER_FILES[0]} from any other save of this run next to {ADAPTER_CONFIG}, "
                "or convert only the trained part with --trainable-only"
            )
            raise refusal(Code.PARTIAL_WEIGHTS, self.path, message, help)


def find_adapter(checkpoint: Checkpoint, files: FileCache, config: Source | None = None) -> Adapter | None:
    """The adapter in the checkpoint of a PEFT model. None for any other, and for a file that PEFT itself saved.

    `config` is an adapter_config.json to use in place of the one beside the checkpoint.
    """
    own_name = checkpoint.files[0].source.name if checkpoint.files else ""
    if own_name in ADAPTER_FILES and not any(map(_LIVE_LORA.search, checkpoint.weights)):
        return None
    folder = _adapter_folder(checkpoint)
    if config is None and folder is not None:
        config = folder.files[ADAPTER_CONFIG]
    if config is None and not _is_lora_model(checkpoint):
        return None
    settings = read_json_object(config, Code.CORRUPT, _RESTORE_CONFIG) if config else {}
    names = _saved_names(checkpoint, folder, settings)
    if not names:
        return None
    present = set(names.values())
    source, beside = _adapter_file(folder, files) if folder else (None, {})
    absent = {name: tensor for name, tensor in beside.items() if name not in present}
    if present.isdisjoint(beside):  # It is another adapter's file.
        absent = {}
    frozen = {name: tensor for name, tensor in absent.items() if tensor.numel and tensor.is_whole}
    held = present | frozen.keys()
    expected = {name for name in absent if not _is_copy_of_base(name, settings)} | _implied(held, settings)
    if not any(".base_layer." in name for name in checkpoint.weights):
        expected |= _absent_modules(held, settings)
    return Adapter(checkpoint.path, names, frozen, source if frozen else None, sorted(expected - held), config)


def is_whole_peft_model(names: Iterable[str]) -> bool:
    """Whether tensors have the names that PEFT's wrapper gives them, under which no plain model finds them."""
    return any(name.startswith(("base_model.model.", "prompt_encoder.")) for name in names)


def adapter_weights(checkpoint: Checkpoint, live: Mapping[str, AnyTensor] | None = None) -> dict[str, AnyTensor] | None:
    """The whole adapter under the names that PEFT saves, from the checkpoint's weights or a cast of them.

    None if the checkpoint is no live PEFT model. Raises `CheckpointError` if part of the adapter is lost.
    """
    adapter = find_adapter(checkpoint, FileCache())
    if adapter is None or adapter.config is None:
        return None
    adapter.require_whole()
    return adapter.tensors(checkpoint.weights if live is None else live)


def _adapter_folder(checkpoint: Checkpoint) -> Folder | None:
    """Where the adapter's config lies. verl keeps it in a folder beside that of the base model's config."""
    for folder in checkpoint.model_folders:
        if ADAPTER_CONFIG in folder.files:
            return folder
    for folder in checkpoint.model_folders:
        home = folder.parent if folder.name == "huggingface" else folder
        inside = home.folders.get(_BESIDE_RANK_FILES) if home else None
        if inside is not None and ADAPTER_CONFIG in inside.files:
            return inside
    return None


def _is_lora_model(checkpoint: Checkpoint) -> bool:
    """Whether the names alone show a LoRA model, and not some larger module that contains one."""
    names = list(map(unwrapping(checkpoint.weights).apply, checkpoint.weights))
    if not any(_LIVE_LORA.search(name) or _SAVED_LORA.search(name) for name in names):
        return False
    has_base_config = any(CONFIG in folder.files for folder in checkpoint.model_folders)
    is_injected = has_base_config and any(map(_LIVE_LORA.search, names))
    return is_injected or all(name.startswith(_PEFT_MODEL) for name in names)


def _saved_names(checkpoint: Checkpoint, folder: Folder | None, settings: Mapping[str, Any]) -> dict[str, str]:
    """The adapter file's name for each weight that belongs in it."""
    adapter = _adapter_name(checkpoint, folder)
    unwrapped = unwrapping(checkpoint.weights).apply
    every = {name: _saved_name(name, adapter) for name in checkpoint.weights}
    names = {name: saved for name, saved in every.items() if saved != name}
    if "num_virtual_tokens" in settings:
        names = _prompt_names(names)
    elif names:
        names |= {name: name for name in _base_weights(checkpoint, names, settings.get("bias"))}
    elif _has_saved_names(list(map(unwrapped, every))):
        names = every
    names = {name: unwrapped(saved) for name, saved in names.items()}
    if "num_virtual_tokens" in settings or any(_PEFT_MODEL in saved for saved in names.values()):
        return names
    return {name: f"{_PEFT_MODEL}model.{saved}" for name, saved in names.items()}  # It was added with add_adapter.


def _has_saved_names(names: list[str]) -> bool:
    """Whether these are of `get_peft_model_state_dict` already, as FSDP's saves of only the adapter are."""
    if any(map(_SAVED_LORA.search, names)):
        return True
    return bool(names) and all(name.startswith(_PEFT_MODEL) and ".base_layer." not in name for name in names)


def _prompt_names(names: dict[str, str]) -> dict[str, str]:
    """Prompt learning saves what its encoder computes. We have that only if the encoder is a bare embedding."""
    encoder = [name for name in names if "prompt_encoder." in name]
    if len(encoder) != 1 or not encoder[0].endswith(".embedding.weight"):
        return {}
    return names | {encoder[0]: "prompt_embeddings"}


def _adapter_name(checkpoint: Checkpoint, folder: Folder | None) -> str:
    """The name of the adapter whose config is in `folder`. PEFT saves all but `default` in subfolders."""
    homes = {other.identity for other in checkpoint.model_folders}
    if folder and folder.parent and folder.identity in homes and folder.parent.identity in homes:
        return folder.name
    adapters = {match[1] for match in map(_LORA_ADAPTER.search, checkpoint.weights) if match}
    if len(adapters) > 1 and "default" not in adapters:
        message = f"it holds several adapters, and none is named default: {listed(sorted(adapters))}"
        raise refusal(Code.AMBIGUOUS, checkpoint.path, message, "convert the adapter's own folder")
    return adapters.pop() if len(adapters) == 1 else "default"


def _saved_name(name: str, adapter: str) -> str:
    """A live name without the adapter's name in it."""
    if f".modules_to_save.{adapter}." in name:
        return name.replace(f".modules_to_save.{adapter}.", ".")
    if f"prompt_encoder.{adapter}." in name:
        return name.replace(f".{adapter}.", ".", 1)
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
    for name in ADAPTER_FILES:
        if name not in folder.files:
            continue
        file = files.load(folder.files[name])
        is_usable = all(finding.code == Code.TRUNCATED for finding in file.errors) and not file.is_unwritten
        if is_usable and isinstance(file.root, dict):
            return file.source, {
                key: value for key, value in file.root.items() if isinstance(key, str) and isinstance(value, Tensor)
            }
    return None, {}


def _is_copy_of_base(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether PEFT saved this only in case the vocabulary was resized. Frozen, it equals the base model's."""
    is_embedding = re.search(r"(?:embed_tokens|lm_head|base_layer)\.weight$", name) is not None
    return is_embedding and not any(f".{module}." in name for module in _modules_to_save(settings))


def _modules_to_save(settings: Mapping[str, Any]) -> list[str]:
    modules = settings.get("modules_to_save")
    return [module for module in modules if isinstance(module, str)] if isinstance(modules, list) else []


def _implied(names: set[str], settings: Mapping[str, Any]) -> set[str]:
    """What an adapter with these weights and settings must also have."""
    implied = set()
    for match in filter(None, map(_FACTOR.fullmatch, names)):
        factors: tuple[str, ...] = next((factors for factors in _FACTOR_SETS if match["factor"] in factors), ())
        if factors and settings.get("use_dora") is True:
            factors = (*factors, "lora_magnitude_vector")
        implied |= {f"{match['module']}.{factor}" for factor in factors}
    # Older releases of PEFT kept the `.weight`.
    implied -= {name.removesuffix(".weight") for name in names if name.endswith("lora_magnitude_vector.weight")}
    return implied


def _absent_modules(names: set[str], settings: Mapping[str, Any]) -> set[str]:
    """The `modules_to_save`, if none is here. PEFT lists all the usual names of a head, and a model has only one."""
    modules = _modules_to_save(settings)
    if modules and not any(f"{module}." in name for module in modules for name in names):
        return {" or ".join(modules)}
    return set()
