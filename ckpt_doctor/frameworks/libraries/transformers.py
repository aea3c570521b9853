"""What `from_pretrained` of transformers makes of a folder."""

from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import warning
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.libraries.checks.families import Config
from ckpt_doctor.frameworks.libraries.checks.fixed_weights import lost_fixed_weights
from ckpt_doctor.frameworks.libraries.checks.layers import check_experts, check_layers
from ckpt_doctor.frameworks.libraries.checks.prefixes import check_names
from ckpt_doctor.frameworks.libraries.checks.tokenizer import TOKENIZER_FILES, read_tokenizer
from ckpt_doctor.frameworks.libraries.checks.vocabulary import check_classifier, check_vocabulary
from ckpt_doctor.frameworks.libraries.library import Blueprint, Identity, Library
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder
from ckpt_doctor.frameworks.translation.architecture import find_architecture
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG, CONFIG

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
OTHER_FILES = regex(
    rf"(?:\w+_)?config\.json|{TOKENIZER_FILES}|(?:modeling|configuration|tokenization|processing|image_processing)_\w+\.py"
)
"""The names of the files beside the weights that belong to a model."""
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def with_sub_configs(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config, and those of the models inside it, such as `text_config`."""
    return [config, *(value for value in config.values() if isinstance(value, dict) and "model_type" in value)]


def _check(model: ModelFolder) -> Identity | None:
    model.open_weights(WEIGHTS_FILES)
    if not model.has_weights:
        return None
    fields = model.read(CONFIG)
    if fields is None:
        return Identity(None)
    if not isinstance(fields.get("model_type"), str):
        return None
    config = Config(fields)
    tokenizer = read_tokenizer(model)
    _check_other_configs(model)
    _check_leftover_adapter(model)
    if not model.weights or not check_names(model, is_own_code=config.is_own_code):
        return Identity(config.architecture)
    blueprint = Blueprint(model.weights_path, fields, model.weights, files_load=model.loads)
    if config.is_own_code or config.is_quantized:
        model.doubt()
    if not config.is_own_code and check_layers(model, config):
        check_vocabulary(model, config, tokenizer)
        check_classifier(model, config)
        check_experts(model, config)
    # A lost weight is no fault if another class opens the folder than the one that the config names.
    if model.loads and (not find_architecture(fields, model.weights) or lost_fixed_weights(fields, model.weights)):
        model.doubt()
    return Identity(config.architecture, blueprint=blueprint)


def _check_other_configs(model: ModelFolder) -> None:
    for name in _PROCESSOR_CONFIGS:
        model.read(name)
    loads = model.loads
    model.read("generation_config.json")
    if loads is not False and model.loads is False:
        model.loads = None  # from_pretrained goes on without that file, and generates with other settings.


def _check_leftover_adapter(model: ModelFolder) -> None:
    """Where PEFT is installed, from_pretrained takes any folder with an adapter's config for an adapter."""
    names = model.folder.files
    if ADAPTER_CONFIG in names and not any(name.startswith("adapter_model") for name in names):
        message = "no adapter lies beside it, and from_pretrained fails to find one wherever PEFT is installed"
        help = "if the adapter is merged into these weights, move this file away"
        model.report(warning(Code.MODEL_MISMATCH, model.folder.join(ADAPTER_CONFIG), message, help))
        model.doubt()


TRANSFORMERS = Library(
    "transformers",
    config=CONFIG,
    weights_files=WEIGHTS_FILES,
    recognises=lambda folder: CONFIG in folder.files,
    check=_check,
)
