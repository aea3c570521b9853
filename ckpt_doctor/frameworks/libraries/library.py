"""A library that opens models, and what it would make of one folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder


class Blueprint(NamedTuple):
    """What transformers needs to build a model, and the weights that it would then be given."""

    path: str
    config: Mapping[str, Any]
    weights: Mapping[str, AnyTensor]
    files_load: bool | None
    """Whether it loads, leaving aside the names and shapes of those weights."""


@dataclass(frozen=True)
class Model:
    """A folder as its library would open it."""

    path: str
    library: str
    architecture: str | None
    loads: bool | None
    """None if we cannot tell."""
    findings: Sequence[Finding] = ()
    is_adapter: bool = False
    description: str = ""
    """What the report says of it beyond its architecture, such as an adapter's rank, targets and base."""
    blueprint: Blueprint | None = None
    """What `--verify` builds, for a model of transformers whose files could be read."""
    parts: Sequence["Model"] = ()
    """The models that it is made of. Its own `loads` and `findings` cover theirs."""
    loads_but_for_parts: bool | None = None


class Identity(NamedTuple):
    """What a library's config says that a folder is."""

    architecture: str | None
    description: str = ""
    blueprint: Blueprint | None = None
    parts: Sequence[Folder] = ()
    """The folders of the models that it is made of. Its own is among them if another library opens that too."""


@dataclass(frozen=True, eq=False)
class Library:
    name: str
    config: str
    """The name of the file that describes one of its models."""
    weights_files: tuple[str, str]
    """What it calls the weights in safetensors, which it prefers, and in torch's format."""
    recognises: Callable[[Folder], bool]
    """Whether the folder may be one of its models, going by the names in it."""
    check: Callable[[ModelFolder], Identity | None]
    """Hold the weights against the other files, and report to the folder. None if it is no model of this library."""
    opens_adapters: bool = False

    def weights_file(self, to: str) -> str:
        """The name that it opens weights by, in the format `safetensors` or `torch`."""
        return self.weights_files[0 if to == "safetensors" else 1]
