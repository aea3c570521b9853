"""A family of foreign names, and how its table is applied and checked."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, refusal
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.frameworks.translation.foreign.decoders import HEAD, Decoder
from ckpt_doctor.frameworks.translation.rules import Rule, translate_with_origins
from ckpt_doctor.frameworks.translation.steps import Config
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

OWN_CONFIG = "give --config the config.json of the model that was trained"


@dataclass(frozen=True)
class Translation:
    """How one checkpoint becomes a model of transformers."""

    config: Config
    """The output's config.json. Its type is one of `decoders.CLASSES`."""
    passes: Sequence[Sequence[Rule]]
    """Each pass takes what the one before made, since a tensor meets at most one rule with steps in a pass."""
    remarks: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    unneeded: re.Pattern[str] | None = None
    """The names of tensors that transformers computes by itself, and that are left out."""


@dataclass(frozen=True)
class Family:
    title: str
    """Whose names they are, as in "these are Megatron's names"."""
    recognises: Callable[[Collection[str]], bool]
    """Whether all the names of a checkpoint's weights, without wrappers' prefixes, are this family's."""
    plan: Callable[[Checkpoint, Config | None], Translation]
    """Takes the config from `--config` or from beside the weights, if any. Raises `CheckpointError` to refuse."""


def translated(
    tensors: Mapping[str, AnyTensor], translation: Translation, path: str, excluded: Mapping[str, AnyTensor]
) -> dict[str, AnyTensor]:
    """Apply the rules, and refuse unless the result is exactly what the config describes.

    `excluded` has the tensors that the user left out. Only what they would have become may be missing.
    """
    decoder = Decoder.of(translation.config, path)
    if translation.config.get("quantization_config"):
        message = "the config has a quantization_config, but the export has plain weights"
        raise refusal(Code.MODEL_MISMATCH, path, message, "give --config that of the model before it was quantized")
    tensors, origins = _apply(translation, tensors, decoder)
    shapes = decoder.shapes()
    if unplaced := [name for name in tensors if name not in shapes]:
        raise _without_place(unplaced, origins, decoder)
    _require_shapes(tensors, shapes, origins, path)
    missing = [name for name in shapes if name not in tensors and not (name == HEAD and decoder.is_tied)]
    if missing and excluded:
        unwanted, _ = _apply(translation, excluded, decoder)
        missing = [name for name in missing if name not in unwanted]
    if missing:
        message = f"the config asks for {listed(fold_numbers(missing), 3)}, which the checkpoint has nothing for"
        raise refusal(Code.MODEL_MISMATCH, path, message, OWN_CONFIG)
    return {name: tensors[name] for name in shapes if name in tensors}


def _apply(
    translation: Translation, tensors: Mapping[str, AnyTensor], decoder: Decoder
) -> tuple[Mapping[str, AnyTensor], dict[str, str]]:
    """The tensors after all passes, and for each the name that it was made from."""
    origins = {name: name for name in tensors}
    for rules in translation.passes:
        tensors, made_from = translate_with_origins(tensors, rules, decoder.fields, decoder.path)
        origins = {name: origins[earlier] for name, earlier in made_from.items()}
    return tensors, origins


def _without_place(unplaced: list[str], origins: Mapping[str, str], decoder: Decoder) -> CheckpointError:
    sources = fold_numbers(dict.fromkeys(origins[name] for name in unplaced))
    layers = counted(decoder.size("num_hidden_layers"), "layer")
    message = f"a {decoder.model_type} model of {layers} has no place for {listed(sources, 6)}"
    if origins[unplaced[0]] != unplaced[0]:
        message += f": there is no {unplaced[0]}"
    help = (
        "check that the config is this model's. If the model does not need those tensors, leave them out with "
        "--exclude; --to safetensors writes all as they are"
    )
    return refusal(Code.MODEL_MISMATCH, decoder.path, message, help)


def _require_shapes(
    tensors: Mapping[str, AnyTensor], shapes: Mapping[str, Shape], origins: Mapping[str, str], path: str
) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            made = f"{origins[name]} gives {name} the shape {list(tensor.shape)}"
            raise refusal(
                Code.MODEL_MISMATCH, path, f"{made}, but the config asks for {list(shapes[name])}", OWN_CONFIG
            )
