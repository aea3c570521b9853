"""The names by which libraries open weights, such as `model.fp16.safetensors`."""

from typing import NamedTuple

from ckpt_doctor.frameworks.libraries.library import Library
from ckpt_doctor.frameworks.libraries.registry import LIBRARIES
from ckpt_doctor.loaders.discovery.names import unsharded_name

_FORMATS = ("safetensors", "torch")


class ModelFile(NamedTuple):
    """One set of weights in a folder, whether it is one file or shards with an index."""

    library: Library
    format: str
    variant: str = ""

    @property
    def is_adapter(self) -> bool:
        return self.library.opens_adapters

    @property
    def name(self) -> str:
        stem, _, suffix = self.library.weights_file(self.format).partition(".")
        return f"{stem}.{self.variant}.{suffix}" if self.variant else f"{stem}.{suffix}"


def model_file(name: str) -> ModelFile | None:
    """The weights that a file is, or is a shard or the index of. None if no library would look for its name."""
    stem, *variant, suffix = (unsharded_name(name) or name).split(".") if "." in name else ("", "")
    if len(variant) > 1 or variant in (["safetensors"], ["bin"], [""]):
        return None
    for library in reversed(LIBRARIES):  # Where two share a name, it goes to the more general, which comes later.
        for format in _FORMATS:
            if library.weights_file(format) == f"{stem}.{suffix}":
                return ModelFile(library, format, "".join(variant))
    return None


def index_name(weights: str) -> str:
    """The name of the index for the shards of these weights. A variant goes between `index` and `json`."""
    file = model_file(weights)
    if file is None or not file.variant:
        return f"{weights}.index.json"
    return f"{file._replace(variant='').name}.index.{file.variant}.json"
