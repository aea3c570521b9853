"""A library that opens models, and what it would make of one folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.loaded import Loaded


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


@dataclass(frozen=True, eq=False)
class Library:
    name: str
    recognises: Callable[[Folder], bool]
    """Whether the folder is one of its models, going by the names in it."""
    examine: Callable[[Loaded], Model | None]
    """Hold the weights against the other files. None if the folder turns out to be no model of this library."""
