"""One file, as far as it could be read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ckpt_doctor.core.findings import CheckpointError, Finding, Severity
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.pickles.nodes import Pickle


@dataclass(eq=False, repr=False)
class File:
    source: Source
    format: str
    """torch-zip, torch-legacy, torch-tar, torchscript, pickle, safetensors, shard-index, trainer-state,
    dcp-metadata, dcp-data or unknown."""
    findings: list[Finding] = field(default_factory=list)
    pickles: list[Pickle] = field(default_factory=list)
    """Every pickle in it, broken ones too. Files with the same pickle share one object."""
    get_root: Callable[[], Value] = lambda: None
    """Lazy, since of 512 rank files with one pickle only a few are ever looked into."""
    get_storages: Callable[[], Iterable[Storage]] = tuple
    inner_name: str = ""
    """The folder inside a zip, which spells the file's name at the time of saving."""
    torch_refuses: str = ""
    """Why torch cannot open this intact container, whatever its pickle holds."""
    is_unwritten: bool = False
    """Its tensors' bytes look like holes that were never filled."""
    metadata: dict[str, str] = field(default_factory=dict)
    """A safetensors file's `__metadata__`."""

    @property
    def path(self) -> str:
        return self.source.path

    @property
    def root(self) -> Value:
        """What it holds, as inert values; None if that could not be read. In a cut file, see `Tensor.is_whole`."""
        return self.get_root()

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]

    def require_intact(self) -> None:
        """Raise the first error, if there is one."""
        if errors := self.errors:
            raise CheckpointError(errors[0])


def size_of(files: Iterable[File]) -> int:
    """The bytes that the files take together."""
    return sum(file.source.size for file in files)
