"""Every file of an output and where it goes, decided before any weight is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpt_doctor.converters.destination import Destination
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.recipes import AnyTensor


@dataclass(frozen=True)
class Stale:
    """The files of an earlier output, by their names in the output folder and in the order in which they go."""

    before: Sequence[str] = ()
    """Removed before the first new file is moved in."""
    after: Sequence[str] = ()
    """Replaced by a new file, or else removed once all the new ones are in."""
    rivals: Sequence[str] = ()
    """Other weights that a loader would open instead. `--force` removes them, and else they get a warning."""
    older_weights: Sequence[str] = ()
    """Variants, and the format that a loader does not prefer. They stay, with a warning."""
    older_descriptions: Sequence[str] = ()
    """The config, tokenizer and so on of the weights that are replaced. They stay, with a warning."""


@dataclass(frozen=True)
class CommitOrder:
    """How the files enter a folder that exists, so that no moment shows a mixture that loads."""

    last: Sequence[str] = ()
    """The files that are moved in after all the others, in this order."""
    find_stale: Callable[[Path], Stale] = lambda folder: Stale()
    """Lists the output folder. It is asked again under the lock, since another run may have finished meanwhile."""


@dataclass(frozen=True)
class Plan:
    """What a planner returns, and `execute` carries out."""

    source: str
    """The path that the summary names as the input."""
    inputs: Sequence[Source]
    """Every file that is read, or that belongs to what is read. None is ever replaced or removed, even by `--force`."""
    destination: Destination
    outputs: Sequence[OutputFile]
    order: CommitOrder = field(default_factory=CommitOrder)
    tensors: Mapping[str, AnyTensor] = field(default_factory=dict)
    """This field and those below are only for the summary."""
    left_out: Sequence[str] = ()
    changes: Sequence[str] = ()
    remarks: Sequence[str] = ()
    findings: Sequence[Finding] = ()

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)
