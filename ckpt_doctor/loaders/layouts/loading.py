"""From a candidate to its files and its checkpoint, through the loader that its layout names."""

from dataclasses import replace
from importlib import import_module
from typing import Protocol, cast

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.loaders.discovery.steps import step_name
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat, size_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.trainer.outline import outlined_file, recorded_step


class Loader(Protocol):
    """What the module of a layout has."""

    def load(self, candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
        """Join the files. Bad input gives a checkpoint with faults, and raises nothing."""

    def check(self, checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
        """Add the faults that show only across the files of a checkpoint that `load` found none in."""


def load_files(candidate: Candidate, files: FileCache) -> list[File]:
    """The candidate's files, with no check across them. Empty if it turns out to be no checkpoint."""
    if not candidate.layout.holds_weights:
        return [outlined_file(source, files) for source in candidate.sources.values()]
    if candidate.layout.is_one_tree:
        return list(load_checkpoint(candidate, files, WeightChoice()).files)
    loaded = files.load_all(candidate.sources.values())
    if candidate.is_guess and _is_something_else(loaded[0]):
        return []
    return loaded


def load_checkpoint(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    """The checkpoint as its files describe it. Use `load_checked` before its weights are believed."""
    checkpoint = _loader(candidate).load(candidate, files, choice)
    if checkpoint.step is None:
        return replace(checkpoint, step=_step_in_name(candidate))
    return checkpoint


def load_checked(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    """The checkpoint, with a fault for each check that it fails."""
    with collector_paused():
        checkpoint = load_checkpoint(candidate, files, choice)
        try:
            if not checkpoint.faults:
                checkpoint = _loader(candidate).check(checkpoint, files)
                size = sum(tensor.nbytes for tensor in checkpoint.weights.values() if isinstance(tensor, Tensor))
                require_proportionate(size, size_of(checkpoint.files), checkpoint.path)
        except CheckpointError as failure:
            checkpoint = checkpoint.adding(faults=[failure.finding])
    if checkpoint.step is None and checkpoint.model_folders:
        return replace(checkpoint, step=recorded_step(checkpoint.model_folders[0], files))
    return checkpoint


def _loader(candidate: Candidate) -> Loader:
    return cast(Loader, import_module(f"{__package__}.{candidate.layout.loader}"))


def _is_something_else(file: File) -> bool:
    """Whether a file that began like a checkpoint did so by chance."""
    if file.format == FileFormat.PICKLE:
        return bool(file.errors) and not any(pickle.calls for pickle in file.pickles)
    return file.format == FileFormat.UNKNOWN


def _step_in_name(candidate: Candidate) -> int | None:
    folders = candidate.folders[:1]
    # Rank files often lie one level down, as in global_step_40/actor.
    if folders and candidate.layout.has_ranks and folders[0].parent:
        folders.append(folders[0].parent)
    for folder in folders:
        name = step_name(folder.name)
        if name and name.step is not None:
            return name.step
    return None
