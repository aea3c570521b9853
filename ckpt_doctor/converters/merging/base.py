"""The base model, and how its names line up with an adapter's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.converters.merging.live import LiveWeights
from ckpt_doctor.converters.merging.parts import AdapterParts
from ckpt_doctor.converters.precision import as_held
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import printable
from ckpt_doctor.frameworks.translation.architecture import Architecture, find_architecture, table
from ckpt_doctor.loaders.discovery.names import CONFIG
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice

UNQUANTIZED = "give --merge-into the 16-bit model that it was made from, and quantize the result if you need to"
_QUANTIZATION = ("quantization_config", "compression_config", "quantization")
_USUAL_HEAD = "lm_head.weight"
_USUAL_EMBEDDING = regex(r"(?:.*\.)?(?:embed_tokens|embed_in|word_embeddings|tok_embeddings|wte)\.weight")
_NEW_NORM = {"gamma": "weight", "beta": "bias"}
_OLD_NORM = regex(r"(?<=LayerNorm\.)(?:gamma|beta)$")
"""The published BERT has these names. transformers renames them as it loads, and never back."""
_PLAIN_NAME = regex(r"[\w.]+")


@dataclass(frozen=True)
class Base:
    checkpoint: Checkpoint
    tensors: dict[str, Tensor]
    folder: Folder | None
    """Where its config lies."""
    config: dict[str, Any]
    """Empty if it has none."""

    def remarks(self, trained_on: str) -> list[str]:
        """What may surprise about this base. `trained_on` is the name that the adapter records for its own."""
        remarks = []
        if not self.config:
            remarks.append(f"the base has no {CONFIG}, so from_pretrained cannot open the output until you add one")
        name = trained_on.rstrip("/").rpartition("/")[2]
        folders = [folder.identity for folder in self.checkpoint.model_folders]
        # The Hub's cache has a repository's name after two dashes.
        if name and not any(name in re.split("/|--|@", path) for path in (self.checkpoint.path, *folders)):
            remarks.append(f"the adapter was trained on {trained_on[:200]}; check that the base is that model")
        return remarks


@dataclass(frozen=True)
class Alignment:
    """The base under the names that an adapter has for it."""

    live: LiveWeights
    prefix: str
    """What those names have in front of the adapter's, if that was trained on the body of the base alone."""
    ties: dict[str, str]
    """Each name that loading fills from another, with that other."""


def open_base(path: str, files: FileCache) -> Base:
    """Refuses a base that is damaged, quantized, or itself has an adapter in it."""
    checkpoint = choose([path], files, WeightChoice())
    checkpoint.require_weights()
    folder = next((folder for folder in checkpoint.model_folders if CONFIG in folder.files), None)
    config = read_json_object(folder.files[CONFIG], Code.BAD_CONFIG, "copy or download it again") if folder else {}
    for setting in _QUANTIZATION:
        if quantization := config.get(setting):
            method = quantization.get("quant_method", setting) if isinstance(quantization, dict) else setting
            message = f"it is quantized ({printable(str(method))[:100]}), and an adapter cannot be added to its codes"
            raise refusal(Code.UNSUPPORTED_ADAPTER, checkpoint.path, message, UNQUANTIZED)
    tensors = {}
    for name, tensor in as_held(checkpoint).items():
        if not isinstance(tensor, Tensor):
            raise refusal(Code.UNSUPPORTED_TENSOR, checkpoint.path, f"{name} is a {tensor.kind} tensor", UNQUANTIZED)
        if ".lora_A." in name:
            message = f"it has LoRA weights itself, such as {name}, so it is no base model"
            help = "give the adapter as PATH, and its base after --merge-into"
            raise refusal(Code.UNSUPPORTED_ADAPTER, checkpoint.path, message, help)
        tensors[_OLD_NORM.sub(lambda old: _NEW_NORM[old[0]], name)] = tensor
    return Base(checkpoint, tensors, folder, config)


def align(saved: Mapping[str, Tensor], config: dict[str, Any], parts: AdapterParts, path: str) -> Alignment:
    """Find the reading of the base's names under which most of the adapter's modules are there.

    The adapter has the live names of transformers 5, or the saved ones. Either side may lack the body's prefix, as
    GPT-2's published file does.
    """
    modules = {lora.module for lora in parts.loras}
    readings = [(saved, "")]
    body = min(modules - {"lm_head"} or modules).partition(".")[0] + "."
    if not any(name.startswith(body) for name in saved):
        readings.append(({name if name == _USUAL_HEAD else body + name: each for name, each in saved.items()}, ""))
    readings += [(saved, f"{first}.") for first in sorted({name.partition(".")[0] for name in saved})]

    best: tuple[int, Alignment] | None = None
    for tensors, prefix in readings:
        architecture = find_architecture(config, tensors)
        if architecture:
            architecture = replace(architecture, loaded_from=list(tensors))
        for translation in (architecture, None) if architecture else (None,):
            live = LiveWeights(tensors, translation, path)
            present = {name.rpartition(".")[0] for name in live.tensors}
            wanted = {prefix + name for name in parts.weight_names}
            ties = _find_ties(live, wanted, config, architecture, is_translated=translation is not None)
            present |= {name.rpartition(".")[0] for name in ties}
            count = sum(prefix + module in present for module in modules)
            if count == len(modules):
                return Alignment(live, prefix, ties)
            if best is None or count > best[0]:
                best = count, Alignment(live, prefix, ties)
    assert best is not None
    return best[1]


def _find_ties(
    live: LiveWeights,
    wanted: Collection[str],
    config: dict[str, Any],
    architecture: Architecture | None,
    is_translated: bool,
) -> dict[str, str]:
    """The base's ties. The file has only one name of most, so the class says which others there are."""
    names = live.tensors.keys()
    if architecture is None:
        embeddings = list(filter(_USUAL_EMBEDDING.fullmatch, names))
        has_head = _USUAL_HEAD in names or _USUAL_HEAD in wanted or "CausalLM" in str(config.get("architectures"))
        is_tied = config.get("tie_word_embeddings", _USUAL_HEAD not in names)
        return {_USUAL_HEAD: embeddings[0]} if is_tied and has_head and len(embeddings) == 1 else {}

    declared: dict[str, str] = table()["classes"][architecture.name].get("ties", {})
    plain = {name: source for name, source in declared.items() if _PLAIN_NAME.fullmatch(name + source)}
    ties = architecture.ties({*names, *wanted, *plain, *plain.values()})

    def known_as(name: str) -> str:
        return name if is_translated else architecture.saved_names(name)[0]

    # A name that the file lacks can only be filled by its tie, whatever the config says.
    ties = {name: source for name, source in plain.items() if known_as(name) not in names} | ties
    ties = {known_as(name): known_as(source) for name, source in ties.items()}
    return {name: source for name, source in ties.items() if name in names or source in names}
