"""`latest`: the checkpoint to resume from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.analyzer.resumable import Skipped, newest_resumable
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.limits import applying
from ckpt_doctor.loaders.discovery.survey import PathLike, locate
from ckpt_doctor.loaders.formats.detection import FileCache


@dataclass(frozen=True)
class LatestReport:
    schema_version: int
    path: str | None
    """None if no checkpoint can be resumed, which `resume_from_checkpoint` takes for a fresh start."""
    step: int | None
    skipped: list[Skipped]
    """The newer checkpoints, each with what is wrong."""


def latest(run: PathLike = ".", *, limits: Mapping[str, int] | None = None) -> LatestReport:
    """The newest checkpoint in the folder `run` that is whole and has its optimizer state."""
    with applying(limits):
        folder, file = locate(os.fspath(run))
        if file is not None or folder is None:
            help = "give the folder that holds the run's checkpoints"
            raise refusal(Code.NOT_A_CHECKPOINT, file.path if file else os.fspath(run), "it is a file, not a run", help)
        return LatestReport(SCHEMA_VERSION, *newest_resumable(folder, FileCache()))
