"""A checkpoint as one entry of a scan's report."""

from contextlib import suppress

from ckpt_doctor.analyzer.report import CheckpointReport
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.tensors.portability import why_unfit
from ckpt_doctor.frameworks.libraries.adapters import find_adapter
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import size_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.state_dicts import find_weights
from ckpt_doctor.loaders.layouts.weights import Reason, count_parameters


def summary_of(checkpoint: Checkpoint, files: FileCache) -> CheckpointReport:
    """Its kind and sizes. Of several sets of weights, all are counted."""
    description, tensors = checkpoint.title, checkpoint.weights
    if checkpoint.lacks_weights(Reason.SEVERAL):
        description += " with several sets of weights"
        with suppress(CheckpointError):
            tensors = find_weights(checkpoint.state, ".", checkpoint.path).tensors
    return CheckpointReport(
        path=checkpoint.path,
        kind=checkpoint.kind,
        step=checkpoint.step,
        tensors=len(tensors),
        parameters=count_parameters(tensors),
        bytes=size_of(checkpoint.files),
        description=description,
        files=[file.path for file in checkpoint.files],
        convertible=is_convertible(checkpoint, files),
    )


def is_convertible(checkpoint: Checkpoint, files: FileCache) -> bool:
    """Whether `convert` writes it with no further flag."""
    if checkpoint.faults or not checkpoint.weights:
        return False
    try:
        adapter = find_adapter(checkpoint, files)
    except CheckpointError:
        return False
    if adapter and adapter.missing:
        return False
    tensors = adapter.tensors(checkpoint.weights) if adapter else checkpoint.weights
    return not any(why_unfit(name, tensor) for name, tensor in tensors.items())
