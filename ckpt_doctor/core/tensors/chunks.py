"""Tensors that were saved as rectangular chunks."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from ckpt_doctor.core.tensors.recipes import Box, Shape, Tensor


class Chunk(NamedTuple):
    origin: Shape
    shape: Shape


def coverage_fault(shape: Shape, chunks: Sequence[Chunk]) -> str | None:
    """Why the chunks do not cover the shape exactly once."""
    for origin, sizes in chunks:
        if not len(origin) == len(sizes) == len(shape):
            return "has a chunk with another number of dimensions"
        if prod(sizes) and any(a + size > whole for a, size, whole in zip(origin, sizes, shape, strict=True)):
            return f"has a chunk at {list(origin)} that lies outside its shape {list(shape)}"
    filled = [chunk for chunk in chunks if prod(chunk.shape)]
    if pair := _overlap(filled):
        return f"has chunks at {list(pair[0].origin)} and {list(pair[1].origin)} that overlap"
    if (covered := sum(prod(chunk.shape) for chunk in filled)) != prod(shape):
        return f"has holes: its chunks cover {covered:,} of {prod(shape):,} items"
    return None


def _overlap(chunks: list[Chunk]) -> tuple[Chunk, Chunk] | None:
    if len(chunks) < 2 or _lie_on_a_grid(chunks):
        return None
    open_chunks: list[Chunk] = []
    for chunk in sorted(chunks):
        open_chunks = [c for c in open_chunks if not c.shape or c.origin[0] + c.shape[0] > chunk.origin[0]]
        for other in open_chunks:
            if all(a < b + m and b < a + n for a, n, b, m in zip(*chunk, *other, strict=True)):
                return other, chunk
        open_chunks.append(chunk)
    return None


def _lie_on_a_grid(chunks: list[Chunk]) -> bool:
    """The usual case, in which thousands of chunks need not be compared in pairs."""
    for axis in range(len(chunks[0].shape)):
        intervals = sorted({(chunk.origin[axis], chunk.shape[axis]) for chunk in chunks})
        if any(start + size > following for (start, size), (following, _) in pairwise(intervals)):
            return False
    return len({chunk.origin for chunk in chunks}) == len(chunks)


def placed(part: Tensor, origin: Shape) -> list[Box]:
    """A tensor from a torch file as a piece of a larger one."""
    return [box._replace(origin=origin) for box in part.pieces if isinstance(box, Box) and part.numel]
