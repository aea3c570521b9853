"""What a scan returns. The fields are those of the JSON report."""

from dataclasses import dataclass, field

from ckpt_doctor.core.findings import Finding, Severity

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class GlobalReport:
    """A class or function that a pickle names."""

    name: str
    allowed: bool
    risk: str
    implicit: bool
    where: list[str]


@dataclass(frozen=True)
class FileReport:
    """One file, and what `torch.load` would do with it."""

    path: str
    format: str
    verdict: str
    needs: list[str] = field(default_factory=list)
    globals: list[GlobalReport] = field(default_factory=list)
    bytes: int = 0
    risk_only: bool = False
    """It is an archive's member, a backup or the like, of which only the names were judged."""


@dataclass(frozen=True)
class SkippedReport:
    """A file, or a folder's files, that the scan did not examine."""

    path: str
    reason: str
    could_run_code: bool


@dataclass(frozen=True)
class CheckpointReport:
    """The files that make up one set of weights."""

    path: str
    kind: str
    step: int | None
    tensors: int
    parameters: int
    bytes: int
    description: str
    files: list[str]
    convertible: bool


@dataclass(frozen=True)
class ModelReport:
    """A folder that a library would open."""

    path: str
    library: str
    architecture: str | None
    loads: bool | None
    """None if we cannot tell."""


@dataclass(frozen=True)
class SaveReport:
    """What a training loop would resume from."""

    path: str
    loop: str
    step: int | None
    world_size: int | None
    resumes: bool | None
    diverged: bool | None
    """Both are None if we cannot tell."""


@dataclass(frozen=True)
class ScanReport:
    """What `scan` returns."""

    schema_version: int
    torch: str
    torch_source: str
    checkpoints: list[CheckpointReport]
    files: list[FileReport]
    findings: list[Finding]
    models: list[ModelReport] = field(default_factory=list)
    saves: list[SaveReport] = field(default_factory=list)
    skipped: list[SkippedReport] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        """The errors that are not waived."""
        return [finding for finding in self.findings if finding.severity is Severity.ERROR and not finding.waived]
