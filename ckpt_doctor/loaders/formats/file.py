"""One file, as far as it could be read."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from enum import Enum

from ckpt_doctor.core.findings import CheckpointError, Finding, Severity
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.pickles.nodes import Pickle


class FileFormat(str, Enum):
    """How one file's bytes are laid out. The values are those of the JSON report."""

    TORCH_ZIP = "torch-zip"
    TORCH_LEGACY = "torch-legacy"
    TORCH_TAR = "torch-tar"
    TORCHSCRIPT = "torchscript"
    PICKLE = "pickle"
    SAFETENSORS = "safetensors"
    TORCH_EXPORT = "torch-export"
    NUMPY = "numpy"
    SHARD_INDEX = "shard-index"
    TRAINER_STATE = "trainer-state"
    DCP_METADATA = "dcp-metadata"
    DCP_DATA = "dcp-data"
    UNKNOWN = "unknown"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def is_pickled(self) -> bool:
        """Whether opening such a file can run code. An unknown one may."""
        return not self.has_own_reader and self not in (
            FileFormat.SAFETENSORS,
            FileFormat.SHARD_INDEX,
            FileFormat.TRAINER_STATE,
        )

    @property
    def has_own_reader(self) -> bool:
        """Whether it is opened by `torch.export.load` or `numpy.load`. Any pickle in it is a member of its own."""
        return self in (FileFormat.TORCH_EXPORT, FileFormat.NUMPY)

    @property
    def is_distributed(self) -> bool:
        """Whether it is read by `torch.distributed.checkpoint`, and not by `torch.load`."""
        return self in (FileFormat.DCP_METADATA, FileFormat.DCP_DATA)


@dataclass(eq=False, repr=False)
class File:
    source: Source
    format: FileFormat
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
    devices: Set[str] = frozenset()
    """Those that torch.load would put its storages on, such as `cuda:0`."""
    other_members: Set[int] | None = None
    """For a torch zip, the header offsets of the members that are no part of the checkpoint. None if unknown."""
    end: int | None = None
    """Where its loader stops reading, in a format that lets a second call go on from there."""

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
