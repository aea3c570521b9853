"""Whether rectangular chunks cover a shape exactly once."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from math import prod
from typing import NamedTuple


class Chunk(NamedTuple):
    origin: tuple[int, ...]
    shape: tuple[int, ...]


class FaultKind(Enum):
    DIMENSIONS = auto()
    OUTSIDE = auto()
    OVERLAP = auto()
    HOLES = auto()


class CoverageFault(NamedTuple):
    kind: FaultKind
    text: str
    """For messages, where it follows the tensor's name."""


def coverage_fault(shape: tuple[int, ...], chunks: Sequence[Chunk]) -> CoverageFault | None:
    """Say why the chunks do not cover the shape exactly once, or give None if they do."""
    filled = []
    for chunk in chunks:
        origin, sizes = chunk
        if not len(origin) == len(sizes) == len(shape):
            return CoverageFault(FaultKind.DIMENSIONS, "has a chunk with another number of dimensions")
        if 0 in sizes:
            continue
        if not all(0 <= start <= whole - size for start, size, whole in zip(origin, sizes, shape, strict=True)):
            text = f"has a chunk at {list(origin)} that lies outside its shape {list(shape)}"
            return CoverageFault(FaultKind.OUTSIDE, text)
        filled.append(chunk)
    if pair := _overlapping_pair(filled):
        text = f"has chunks at {list(pair[0].origin)} and {list(pair[1].origin)} that overlap"
        return CoverageFault(FaultKind.OVERLAP, text)
    covered = sum(prod(chunk.shape) for chunk in filled)
    if covered != prod(shape):
        return CoverageFault(FaultKind.HOLES, f"has holes: its chunks cover {covered:,} of {prod(shape):,} items")
    return None


def _overlapping_pair(chunks: list[Chunk]) -> tuple[Chunk, Chunk] | None:
    """Find two chunks that share an item, by a sweep along the axis that tells most of them apart."""
    if len(chunks) < 2 or _lie_on_a_grid(chunks):
        return None
    if not chunks[0].shape:
        return chunks[0], chunks[1]
    axis = max(range(len(chunks[0].shape)), key=lambda axis: len({chunk.origin[axis] for chunk in chunks}))
    open_chunks: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda chunk: chunk.origin[axis]):
        open_chunks = [other for other in open_chunks if other.origin[axis] + other.shape[axis] > chunk.origin[axis]]
        for other in open_chunks:
            if all(a < b + m and b < a + n for a, n, b, m in zip(*chunk, *other, strict=True)):
                return other, chunk
        open_chunks.append(chunk)
    return None


def _lie_on_a_grid(chunks: list[Chunk]) -> bool:
    """Whether the chunks are distinct cells of one grid. That is the usual case, and needs no comparing in pairs."""
    for axis in range(len(chunks[0].shape)):
        intervals = sorted({(chunk.origin[axis], chunk.shape[axis]) for chunk in chunks})
        if any(start + size > following for (start, size), (following, _) in pairwise(intervals)):
            return False
    return len({chunk.origin for chunk in chunks}) == len(chunks)
