"""The saves in a run with their health, and where the bytes of one go."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ckpt_doctor.analyzer.examination import Examination
from ckpt_doctor.analyzer.saves import Row
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import natural_order
from ckpt_doctor.core.values.tree import Value, walk
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder, checkpoints_in
from ckpt_doctor.loaders.discovery.steps import step_name
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, size_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.optimizer_state import is_optimizer_file, optimizers_in


@dataclass(frozen=True)
class StepReport:
    path: str
    step: int | None
    bytes: int
    errors: list[str]
    """The codes of its errors."""
    state: str
    """In words, such as `resumes, best` or `diverged`."""
    is_good: bool
    loss: float | None
    eval_loss: float | None
    """Both are None if they were not logged, or are not finite."""


@dataclass(frozen=True)
class ByteShares:
    weights: int
    copies: int
    """The same weights again, as in the 16-bit files beside ZeRO's masters."""
    optimizer: int
    rest: int


@dataclass
class Step:
    """What was written at one step: a folder with all that is in it, or a checkpoint by itself."""

    path: str
    step: int | None
    checkpoints: list[Checkpoint]
    files: list[File]
    findings: list[Finding]

    def report(self, rows: Mapping[str, Row]) -> StepReport:
        """`rows` are those of the saves that a training loop can tell about, by path."""
        errors = list(dict.fromkeys(each.code for each in self.findings if each.severity is Severity.ERROR))
        known = (rows.get(path) for path in (self.path, *(checkpoint.path for checkpoint in self.checkpoints)))
        row = next(filter(None, known), Row(self.path, 0, ", ".join(errors) or "no errors", not errors))
        loss, eval_loss = (
            each if each is not None and math.isfinite(each) else None for each in (row.loss, row.eval_loss)
        )
        return StepReport(
            self.path, self.step, size_of(self.files), list(errors), row.state, row.is_good, loss, eval_loss
        )


def steps_in(found: Examination, files: FileCache) -> list[Step]:
    """The saves under the path, oldest first. If there is only one, it gets everything that lies beside it."""
    saves = [_folder_save(folder, found, files) for folder in _save_folders(found.surveys[0].folders, files)]
    for checkpoint in found.checkpoints:
        if not any(checkpoint in save.checkpoints for save in saves):
            paths = {checkpoint.path, *(file.path for file in checkpoint.files)}
            findings = [*checkpoint.faults, *(finding for finding in found.findings if finding.path in paths)]
            saves.append(Step(checkpoint.path, checkpoint.step, [checkpoint], list(checkpoint.files), findings))
    if len(saves) > 1:
        return sorted(saves, key=lambda save: (save.step is None, save.step or 0, natural_order(save.path)))
    everything = list(dict.fromkeys([*found.files, *(file for each in found.checkpoints for file in each.files)]))
    return [Step(found.surveys[0].path, None, found.checkpoints, everything, found.findings)]


def _save_folders(folders: list[Folder], files: FileCache) -> Iterator[Folder]:
    """The outermost ones; a survey lists what is inside a folder right after it."""
    last = None
    for folder in folders:
        is_save = step_name(folder.name) or TrainerFolder(folder, files).is_checkpoint
        holds_saves = checkpoints_in(folder)
        if is_save and not holds_saves and not (last and _lies_in(folder.path, last)):
            last = folder
            yield folder


def _lies_in(path: str, folder: Folder) -> bool:
    return path == folder.path or path.startswith(folder.join(""))


def _folder_save(folder: Folder, found: Examination, files: FileCache) -> Step:
    checkpoints = [checkpoint for checkpoint in found.checkpoints if _lies_in(checkpoint.path, folder)]
    step = next((checkpoint.step for checkpoint in checkpoints if checkpoint.step is not None), None)
    return Step(
        folder.path,
        TrainerFolder(folder, files).step if step is None else step,
        checkpoints,
        [file for file in found.files if _lies_in(file.path, folder)],
        [finding for finding in found.findings if _lies_in(finding.path, folder)],
    )


def byte_shares(checkpoint: Checkpoint, save: Step) -> ByteShares:
    weights = _stored(checkpoint.weights.values())
    copies = sum(_stored(other.weights.values()) for other in save.checkpoints if other.path != checkpoint.path)
    optimizer_files = {file.path for file in save.files if is_optimizer_file(file)}
    optimizer = size_of(file for file in save.files if file.path in optimizer_files)
    masters = [tensor for tensor in checkpoint.weights.values() if _lies_in_files(tensor, optimizer_files)]
    optimizer -= _stored(masters)
    copies += _stored(checkpoint.copies_of_masters)
    if optimizer_files.isdisjoint(file.path for file in checkpoint.files):
        optimizer += _stored(value for state in optimizers_in(checkpoint.state) for _, value in walk(state))
    total, optimizer = size_of(save.files), max(optimizer, 0)
    return ByteShares(weights, copies, optimizer, max(total - weights - copies - optimizer, 0))


def _lies_in_files(tensor: Value, paths: set[str]) -> bool:
    return isinstance(tensor, Tensor) and any(piece.storage.source.path in paths for piece in tensor.pieces[:1])


def _stored(values: Iterable[Value]) -> int:
    """The bytes that the tensors among the values take on disk. A tied one counts once."""
    return sum({t.identity: t.numel * t.stored.size for t in values if isinstance(t, Tensor)}.values())
