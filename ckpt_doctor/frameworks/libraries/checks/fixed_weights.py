"""Looks for the weights that a class of transformers has under every config, such as its final norm and its head."""

from collections.abc import Collection

from ckpt_doctor.frameworks.translation.architecture import Architecture, find_architecture
from ckpt_doctor.frameworks.translation.steps import Config


def lost_fixed_weights(config: Config, names: Collection[str]) -> list[str]:
    """The live names of those that a file with these names lacks. There are none if the table lacks the class."""
    architecture = _class_of(config, names)
    if architecture is None:
        return []
    needed = architecture.always_built(names)
    present = {name for name in needed if _is_saved(name, architecture, names)}
    if "shared.weight" in names:  # Flan-T5 unties only its head, though its config unties all.
        present |= {"encoder.embed_tokens.weight", "decoder.embed_tokens.weight"}
    ties = architecture.ties({*needed, *names})
    present |= {ties[name] for name in ties if name in present or name in names}
    present |= {name for name in ties if ties[name] in present or ties[name] in names}
    return [name for name in needed if name not in present and name not in architecture.unsaved]


def _class_of(config: Config, names: Collection[str]) -> Architecture | None:
    """The class that the config names, unless the weights are those of its base model alone."""
    named = find_architecture(config, names)
    if named is None or any(name.startswith(f"{named.prefix}.") for name in names):
        return named
    in_base = [name for name in named.always_built() if name.startswith(f"{named.prefix}.")]
    if any(name.removeprefix(f"{named.prefix}.") in names for name in in_base):
        return find_architecture({**config, "architectures": None}, names)
    return named


def _is_saved(name: str, architecture: Architecture, names: Collection[str]) -> bool:
    """Whether a file has a live weight under any name that loading accepts. Old ones call a norm's weight gamma."""
    if name in names:
        return True
    forms = [name, name.removesuffix("weight") + "gamma", *architecture.saved_names(name)]
    return any(form in names or f"{architecture.prefix}.{form}" in names for form in forms)
