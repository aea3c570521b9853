"""Finds weights whose names are those of a wrapper around the model, so that the library recognises none of them."""

from ckpt_doctor.core.tensors.names import Renaming, unwrapping
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder

PEFT_PREFIX = "base_model.model."
_AT_RANDOM = "so from_pretrained would start those weights at random"
_PEFT_LAYERS = (".base_layer.", ".original_module.")
"""Where PEFT keeps the layers that it has wrapped."""
_PEFT_ADDITIONS = (".lora_", ".modules_to_save.")


def check_names(model: ModelFolder, *, is_own_code: bool) -> bool:
    """Whether a whole model's weights are named as it names them. If not, that is reported.

    With `is_own_code` the class is the user's, which may well have an attribute `module` or a PEFT model inside.
    """
    if is_own_code:
        is_compiled = "_orig_mod." in unwrapping(model.weights).parts
        return check_wrappers(model) if is_compiled else True
    return _check_peft_names(model) and check_wrappers(model)


def check_wrappers(model: ModelFolder) -> bool:
    """Whether the names are free of what DDP, torch.compile and FSDP add, and lie at the top of the file."""
    renaming = unwrapping(model.weights)
    if renaming.parts:
        where = "its names start with" if renaming.prefixes else "its names have"
        added = "".join(renaming.prefixes) or listed(renaming.parts)
        message = f"{where} `{added}`, which a wrapper around the model added, {_AT_RANDOM}"
        model.mismatch(message, model.converting("write it without", *renaming.flags))
    elif model.key:
        message = f"its weights lie under the key {model.key} and not at the top of the file, {_AT_RANDOM}"
        model.mismatch(message, model.converting("write the weights alone"))
    return not renaming.parts and not model.key


def _check_peft_names(model: ModelFolder) -> bool:
    wrappers = unwrapping(model.weights)
    names = [wrappers.apply(name) for name in model.weights]
    has_prefix = all(name.startswith(PEFT_PREFIX) for name in names)
    layers = [part for part in _PEFT_LAYERS if any(part in name for name in names)]
    if not has_prefix and not layers:
        return True
    renaming = Renaming(
        (*wrappers.prefixes, PEFT_PREFIX) if has_prefix else wrappers.prefixes,
        (*wrappers.replacements, *((part, ".") for part in layers)),
    )
    flags = renaming.flags
    words = "write it under the model's own names"
    for part in _PEFT_ADDITIONS:
        if any(part in name for name in names):
            flags += ["--exclude", f"*{part}*"]
            words = (
                "the adapter is not merged: load this into the PEFT model, and save its merge_and_unload(). "
                "For the base model alone, without what the adapter learned"
            )
    marks = [PEFT_PREFIX, *layers] if has_prefix else layers
    message = f"its names are those of a PEFT model, with {listed(f'`{mark}`' for mark in marks)}, {_AT_RANDOM}"
    model.mismatch(message, model.converting(words, *flags))
    return False
