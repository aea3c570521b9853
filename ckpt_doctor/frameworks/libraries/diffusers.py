"""What `from_pretrained` of diffusers makes of a pipeline, or of one of its models."""

from collections.abc import Mapping
from typing import Any

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.libraries.checks.layers import Layers, check_depth, stacks_in
from ckpt_doctor.frameworks.libraries.checks.parts import check_parts
from ckpt_doctor.frameworks.libraries.checks.prefixes import check_names
from ckpt_doctor.frameworks.libraries.library import Identity, Library
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder, has_weights_file, size_in
from ckpt_doctor.loaders.discovery.names import CONFIG

MODEL_INDEX = "model_index.json"
_WEIGHTS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
_OFTEN_LEFT_OUT = ("safety_checker", "feature_extractor")
"""Users delete these, and pass None for them."""
_CORRECT = f"correct {CONFIG}, or take it from the save that the weights came from"
_UNET = {"down_blocks": "down_block_types", "up_blocks": "up_block_types"}
_TRANSFORMER = {"transformer_blocks": "num_layers"}
_STACKS = {
    "UNet2DModel": _UNET,
    "UNet2DConditionModel": _UNET,
    "ControlNetModel": {"down_blocks": "down_block_types"},
    "AutoencoderKL": {"encoder.down_blocks": "down_block_types", "decoder.up_blocks": "up_block_types"},
    "Transformer2DModel": _TRANSFORMER,
    "DiTTransformer2DModel": _TRANSFORMER,
    "PixArtTransformer2DModel": _TRANSFORMER,
    "SD3Transformer2DModel": _TRANSFORMER,
    "QwenImageTransformer2DModel": _TRANSFORMER,
    "FluxTransformer2DModel": {**_TRANSFORMER, "single_transformer_blocks": "num_single_layers"},
    "WanTransformer3DModel": {"blocks": "num_layers"},
}
"""For each class, its lists of blocks, with the field of the config that counts or lists them."""
_FIRST_CONVOLUTIONS = {
    "UNet2DModel": "conv_in.weight",
    "UNet2DConditionModel": "conv_in.weight",
    "ControlNetModel": "conv_in.weight",
    "AutoencoderKL": "encoder.conv_in.weight",
}


def _recognises(folder: Folder) -> bool:
    return MODEL_INDEX in folder.files or (CONFIG in folder.files and has_weights_file(folder, _WEIGHTS_FILES))


def _check(model: ModelFolder) -> Identity | None:
    if MODEL_INDEX in model.folder.files:
        return _check_pipeline(model)
    model.open_weights(_WEIGHTS_FILES)
    config = model.read(CONFIG)
    if config is None:
        return Identity(None)
    name = _class_name(config)
    if name is None:
        return None
    if model.weights and check_names(model, is_own_code="auto_map" in config):
        _check_blocks(model, config, name)
    return Identity(name)


def _class_name(config: Mapping[str, Any]) -> str | None:
    name = config.get("_class_name")
    return name if isinstance(name, str) else None


def _check_pipeline(model: ModelFolder) -> Identity | None:
    index = model.read(MODEL_INDEX)
    if index is None:
        return Identity(None)
    components = []
    for name, entry in index.items():
        match entry:
            case [str(), str()] if not name.startswith("_"):
                components.append(name)
    absent = [name for name in components if name in _OFTEN_LEFT_OUT and name not in model.folder.folders]
    if absent or not components:
        model.doubt()
    parts = check_parts(model, MODEL_INDEX, [name for name in components if name not in absent])
    return Identity(_class_name(index), parts=parts)


def _check_blocks(model: ModelFolder, config: Mapping[str, Any], name: str) -> None:
    if name not in _STACKS or config.get("quantization_config"):
        model.doubt()
        return
    stacks = stacks_in(model.weights)
    if stacks.keys().isdisjoint(_STACKS[name]):
        model.doubt()
        return
    for stack, field in _STACKS[name].items():
        depth = len(config[field]) if isinstance(config.get(field), list) else size_in(config, field)
        layers = stacks.get(stack, {})
        if depth is None or (check_depth(model, stack, layers, depth) and len(layers) > depth):
            model.doubt()
    if name in _FIRST_CONVOLUTIONS:
        _check_first_convolution(model, config, _FIRST_CONVOLUTIONS[name])
    if _STACKS[name] is _UNET:
        _check_unet(model, config, stacks)


def _check_unet(model: ModelFolder, config: Mapping[str, Any], stacks: Mapping[str, Layers]) -> None:
    """Hold its last convolution, and the depth and the width of each block on the way down, against the config."""
    last, channels = model.weights.get("conv_out.weight"), size_in(config, "out_channels")
    if last is None:
        model.mismatch("it lacks conv_out.weight, which from_pretrained needs", _CORRECT)
    elif channels and last.shape[:1] != (channels,):
        message = f"conv_out.weight has shape {list(last.shape)}, but {CONFIG} asks for {channels} channels out"
        model.mismatch(message, _CORRECT)
    needed = ["time_embedding."]
    if config.get("mid_block_type", "the default") is not None:
        needed.append("mid_block.")
    if not all(any(name.startswith(start) for name in model.weights) for start in needed):
        model.doubt()
    depth, widths = config.get("layers_per_block"), config.get("block_out_channels")
    if type(depth) is int and isinstance(widths, list):
        for number, width in enumerate(widths):
            shape = stacks.get("down_blocks", {}).get(number, {}).get(f"resnets.{depth - 1}.conv1.weight", ())
            if shape[:1] != (width,):
                model.doubt()


def _check_first_convolution(model: ModelFolder, config: Mapping[str, Any], name: str) -> None:
    """Fine-tunes for inpainting or editing widen it, and often leave the config as it was."""
    match model.weights.get(name), config:
        case None, _:
            model.mismatch(f"it lacks {name}, which from_pretrained needs", _CORRECT)
        case tensor, {"block_out_channels": [int(width), *_], "in_channels": int(channels)} if tensor is not None:
            if tensor.shape[:2] != (width, channels):
                asked = f"{channels} channels in and {width} out"
                model.mismatch(f"{name} has shape {list(tensor.shape)}, but {CONFIG} asks for {asked}", _CORRECT)


DIFFUSERS = Library(
    "diffusers",
    config=CONFIG,
    weights_files=_WEIGHTS_FILES,
    recognises=_recognises,
    check=_check,
)
