"""A training loop, and one of its saves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.loaded import Loaded


@dataclass(frozen=True)
class Resume:
    """What a loop's resume would meet in one save."""

    step: int | None
    world_size: int | None
    reads: Callable[[str], bool] = lambda name: True
    """Whether the resume reads the file or folder of this name. Damage in any other is no obstacle."""
    obstacles: Sequence[Finding] = ()
    """Why it would fail, or go on otherwise than the unbroken run."""
    doubts: Sequence[Finding] = ()
    """Why that cannot be told."""
    findings: Sequence[Finding] = ()
    """What a scan reports. An obstacle that the user chose, such as `save_only_model`, is not among them."""
    loss: float | None = None
    eval_loss: float | None = None
    best_step: int | None = None
    """The step of the run's best checkpoint, as far as this save knew."""
    setting: str | None = None
    """What a resume from this save needs beyond the loop's `resume_hint`."""


@dataclass(frozen=True, eq=False)
class TrainingLoop:
    name: str
    title: str
    """The subject of a sentence, as in "Trainer can resume"."""
    examine: Callable[[Loaded], Resume | None]
    """None if what it recognised was not saved to be resumed, such as a final model."""
    owns_folder: Callable[[Folder], bool] = lambda folder: False
    """Whether it wrote this folder, going by the names in it."""
    owns_file: Callable[[Loaded], bool] = lambda loaded: False
    """Whether it wrote this lone file, going by its content."""
    resume_hint: Callable[[str], str] | None = None
    """The argument or call that resumes from a path."""
    export_target: Callable[[Loaded], str | None] = lambda loaded: None
    """The `convert --to` that writes this save as the loop's own loader opens it, if there is such a target."""


@dataclass(frozen=True, eq=False)
class Save:
    """What one loop wrote at one step."""

    loaded: Loaded
    loop: TrainingLoop
    resume: Resume
    diverged: bool | None
    """None if no values were sampled."""

    @property
    def path(self) -> str:
        return self.loaded.path

    @property
    def step(self) -> int | None:
        return self.resume.step

    @property
    def damage(self) -> list[Finding]:
        """What the loaders and checks found wrong with the files that a resume reads."""
        return [
            finding
            for finding in self.loaded.findings
            if finding.spoils_save and finding.code not in _NO_DAMAGE and self._is_read(finding.path)
        ]

    @property
    def obstacles(self) -> list[Finding]:
        """All that is known to stand in the way, damage first."""
        return [finding for finding in (*self.damage, *self.resume.obstacles) if not finding.is_about_access]

    @property
    def unread(self) -> list[Finding]:
        """Why a file that the resume reads could not be examined."""
        return [finding for finding in (*self.damage, *self.resume.obstacles) if finding.is_about_access]

    @property
    def resumes(self) -> bool | None:
        """Whether the run goes on from it as if it had never stopped. None if we cannot tell."""
        if self.obstacles:
            return False
        return None if self.unread or self.resume.doubts else True

    def _is_read(self, path: str) -> bool:
        name = self.loaded.top_name(path)
        return not name or self.resume.reads(name)


_NO_DAMAGE = (Code.DIVERGED, Code.MODEL_MISMATCH)
"""A resume loads such weights into the model that saved them without complaint."""
