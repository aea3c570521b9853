"""The families of foreign names. A new one is one module and one row here."""

from collections.abc import Collection

from ckpt_doctor.core.tensors.names import unwrapping
from ckpt_doctor.frameworks.translation.architecture import find_architecture
from ckpt_doctor.frameworks.translation.foreign.decoders import CLASSES
from ckpt_doctor.frameworks.translation.foreign.family import Family
from ckpt_doctor.frameworks.translation.foreign.megatron import MEGATRON
from ckpt_doctor.frameworks.translation.foreign.native_llama import NATIVE_LLAMA
from ckpt_doctor.frameworks.translation.steps import Config

FAMILIES: tuple[Family, ...] = (MEGATRON, NATIVE_LLAMA)


def family_of(names: Collection[str], config: Config | None = None) -> Family | None:
    """The family that a checkpoint's weights are named by. None for transformers' own names, and for unknown ones.

    A config with code of its own may describe a class that has these very names, so that nothing is foreign.
    """
    if config is not None and config.get("auto_map") and config.get("model_type") not in tuple(CLASSES):
        return None
    renaming = unwrapping(names)
    plain = {renaming.apply(name) for name in names}
    family = next((family for family in FAMILIES if family.recognises(plain)), None)
    return None if family and config and _are_saved_names(plain, config) else family


def _are_saved_names(names: Collection[str], config: Config) -> bool:
    """Whether transformers itself saves the config's class under these names, as it does Ergo under Meta's."""
    architecture = find_architecture(config, names)
    saved = [architecture.saved_names(name)[0] for name in architecture.always_built()] if architecture else []
    in_layers = [name for name in saved if ".0." in name]
    return bool(in_layers) and all(name in names for name in in_layers)
