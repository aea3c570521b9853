"""The former names of `coverage` and `operations.placed`, until the loaders have moved to those."""

from collections.abc import Sequence

from ckpt_doctor.core.tensors import coverage
from ckpt_doctor.core.tensors.coverage import Chunk
from ckpt_doctor.core.tensors.operations import placed
from ckpt_doctor.core.tensors.recipes import Shape

__all__ = ["Chunk", "coverage_fault", "placed"]


def coverage_fault(shape: Shape, chunks: Sequence[Chunk]) -> str | None:
    fault = coverage.coverage_fault(shape, chunks)
    return fault.text if fault else None
