"""`scan`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckpt_doctor.analyzer.examination import examine
from ckpt_doctor.analyzer.report import SCHEMA_VERSION, ScanReport
from ckpt_doctor.analyzer.safety.judge import Judge
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.analyzer.summary import summary_of
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery.survey import PathLike, as_paths
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.weights import Reason


def scan(
    paths: PathLike | Sequence[PathLike] = ".",
    *,
    deep: bool = False,
    trust: str | Sequence[str] = (),
    torch: str | None = None,
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> ScanReport:
    """Say what is wrong with the checkpoints under `paths`, and what `torch.load` would do with each file.

    Damage is reported in `findings`, not raised.

    >>> [finding.code for finding in scan("out/checkpoint-500").errors]
    []
    """
    with applying(limits):
        release, torch_source, findings = choose_release(torch)
        files = FileCache()
        found = examine(as_paths(paths), files, deep=deep, progress=progress)
        judge = Judge(release, [trust] if isinstance(trust, str) else trust)
        judged = [judge.judge(file) for file in found.files]
        choices = [choice for checkpoint in found.checkpoints if (choice := _choice(checkpoint))]
        checkpoints = [summary_of(checkpoint, files) for checkpoint in found.checkpoints]
    findings = [*found.findings, *(finding for _, each in judged for finding in each), *choices, *findings]
    findings = sorted(dict.fromkeys(findings), key=lambda finding: list(Severity).index(finding.severity))
    return ScanReport(SCHEMA_VERSION, release.name, torch_source, checkpoints, [file for file, _ in judged], findings)


def _choice(checkpoint: Checkpoint) -> Finding | None:
    """A note on several sets of weights. They are no fault, but `convert` will ask which."""
    if checkpoint.no_weights and checkpoint.lacks_weights(Reason.SEVERAL):
        return replace(checkpoint.no_weights.finding, severity=Severity.NOTE)
    return None
