"""What `show` prints. It is not exported: a script has `open_checkpoint` and `load`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_doctor.analyzer.choice import choose_among
from ckpt_doctor.analyzer.examination import Examination, examine
from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.analyzer.saves import in_order, rows_of
from ckpt_doctor.analyzer.show.curves import TrainerReport, trainer_report
from ckpt_doctor.analyzer.show.inventory import TensorReport, inventory, other_tensors
from ckpt_doctor.analyzer.show.preview import outline
from ckpt_doctor.analyzer.show.saves import ByteShares, Step, StepReport, byte_shares, steps_in
from ckpt_doctor.analyzer.show.subtree import subtree
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.values.tree import Value, children, key_text
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.flattening import is_module
from ckpt_doctor.loaders.layouts.weights import Reason

_DEPTH_IN_PASSING, _DEPTH_ALONE, _DEPTH_UNDER_KEY = 1, 2, 3


@dataclass(frozen=True)
class ShowReport:
    schema_version: int
    path: str
    """Of the checkpoint that is shown, which in a run is the one that `convert` would take."""
    kind: str
    description: str
    step: int | None
    key: str
    """Where the tensors, or else the values, lie in the file."""
    parameters: int
    tensors: list[TensorReport]
    remarks: list[str]
    findings: list[Finding]
    values: Any = None
    bytes: ByteShares | None = None
    trainer: TrainerReport | None = None
    checkpoints: list[StepReport] = field(default_factory=list)
    """Empty unless the path holds several."""


def show(
    path: str,
    *,
    key: str | None,
    stats: bool,
    is_brief: bool,
    tag: str | None,
    weights: str,
    limits: Mapping[str, int] | None,
    progress: Progress | None,
) -> ShowReport:
    """Raises `CheckpointError` if nothing at all can be read."""
    with applying(limits):
        files = FileCache()
        found = examine([path], files)
        if not found.files:
            raise CheckpointError(found.findings[0])
        saves = steps_in(found, files)
        checkpoint = _chosen(found, files, WeightChoice(tag=tag, weights=weights, is_metadata_only=not stats))
        save = next((save for save in saves if checkpoint.path in (each.path for each in save.checkpoints)), saves[-1])
        if key is not None:
            key = key.strip(".")
            part, values = subtree(key, checkpoint, save.files)
            tensors = inventory(part, stats=stats, progress=progress) if stats or not values else []
            plain = outline(key, values[0], part.path, _DEPTH_UNDER_KEY if is_brief else None) if values else None
            return replace(_report(part, save, tensors), key=key, values=plain)
        values = _beside_weights(checkpoint)
        if stats and (others := other_tensors(checkpoint)):
            return _report(others, save, inventory(others, stats=stats, progress=progress))
        rows = {row.path: row for row in rows_of(in_order(found.saves))}
        depth = _DEPTH_IN_PASSING if checkpoint.weights or checkpoint.kind == "folder" else _DEPTH_ALONE
        report = replace(
            _report(checkpoint, save, inventory(checkpoint, stats=stats, progress=progress)),
            values=outline("", values[0], checkpoint.path, depth if is_brief else None) if values else None,
            bytes=byte_shares(checkpoint, save) if checkpoint.weights else None,
            trainer=_trainer(save, found),
            checkpoints=[each.report(rows) for each in saves] if saves[1:] else [],
        )
    if report.findings and not (report.tensors or values or report.trainer or report.checkpoints):
        raise CheckpointError(report.findings[0])
    return report


def _report(checkpoint: Checkpoint, save: Step, tensors: list[TensorReport]) -> ShowReport:
    errors = (each for each in (*checkpoint.faults, *save.findings) if each.severity is Severity.ERROR)
    remarks = list(checkpoint.remarks)
    if checkpoint.no_weights and checkpoint.no_weights.reason is not Reason.NONE:
        remarks.append(checkpoint.no_weights.finding.message)
    return ShowReport(
        SCHEMA_VERSION,
        checkpoint.path,
        checkpoint.kind,
        checkpoint.title,
        checkpoint.step,
        checkpoint.key,
        sum(tensor.parameters for tensor in tensors if not tensor.tied_to),
        tensors,
        remarks=remarks,
        findings=list(dict.fromkeys(errors)),
    )


def _chosen(found: Examination, files: FileCache, choice: WeightChoice) -> Checkpoint:
    """The checkpoint that `convert` would take or, failing that, the folder itself, which still has things to show."""
    try:
        return choose_among(found.surveys, files, choice)
    except CheckpointError as failure:
        if choice != WeightChoice():
            raise
        folder = Checkpoint(found.surveys[0].path, "folder", "folder")
        if failure.finding.code == Code.AMBIGUOUS:
            return folder
        if failure.finding.code != Code.NO_WEIGHTS:
            return folder.adding(faults=[failure.finding])
        state = {file.path.removeprefix(f"{folder.path}/"): file.root for file in found.files}
        return replace(folder, state=state, remarks=[failure.finding.message])


def _trainer(save: Step, found: Examination) -> TrainerReport | None:
    """The save's own state or, failing that, the one that got furthest."""
    for among in (save.files, found.files):
        states = [
            trainer_report(file.root, file.path)
            for file in among
            if file.format == FileFormat.TRAINER_STATE and file.root
        ]
        if states:
            return max(states, key=lambda state: state.step or 0)
    return None


def _beside_weights(checkpoint: Checkpoint) -> list[Value]:
    root = checkpoint.state
    if not checkpoint.weights:
        return [] if root is None else [root]
    if is_module(root):
        return []
    shown = {name.partition(".")[0] for name in checkpoint.left_out}
    rest = {
        name: value
        for name, value in children(root)
        if key_text(name).partition(".")[0] in shown and (checkpoint.key or key_text(name) not in checkpoint.weights)
    }
    return [rest] if rest else []
