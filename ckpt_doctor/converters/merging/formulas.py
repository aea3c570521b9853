"""The arithmetic of a merge, in float32 unless the weight is float64."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.casting import cast, numbers
from ckpt_doctor.core.tensors.computed import Formula
from ckpt_doctor.core.tensors.geometry import boxes_of
from ckpt_doctor.core.tensors.operations import crop, reshape
from ckpt_doctor.core.tensors.reading import read_stored
from ckpt_doctor.core.tensors.recipes import Box, Region, Tensor

Floats = NDArray[Any]
_BLOCK_ITEMS = 1 << 17  # A block and its temporaries stay in the processor's cache.
_ITEMS_READ_AT_ONCE = 1 << 21
_PRODUCT_ROWS = 8
_SMALL_PRODUCT = 1 << 18
"""Up to this many multiplications, OpenBLAS starts no threads, which would fight the stream's for the cores."""


def _read(tensor: Tensor, region: Region) -> NDArray[Any]:
    """Read a region as opaque items of the tensor's dtype."""
    return cast(read_stored(tensor, region), tensor.stored, tensor.dtype)


def _floats(tensor: Tensor, region: Region | None = None) -> Floats:
    return numbers(_read(tensor, region or tuple(map(range, tensor.shape))), tensor.dtype)


def _product(left: Floats, right: Floats) -> Floats:
    """`left @ right`, as small products of a few long rows each."""
    (rows, rank), columns = left.shape, right.shape[1]
    product = np.empty((rows, columns), np.result_type(left, right))
    batches, rest = divmod(rows, _PRODUCT_ROWS)
    batched = left[rest:].reshape(batches, _PRODUCT_ROWS, rank)
    for these in _cut(range(columns), _SMALL_PRODUCT // (_PRODUCT_ROWS * rank)):
        strip, into = right[:, these.start : these.stop], product[:, these.start : these.stop]
        np.matmul(batched, strip, out=into[rest:].reshape(batches, _PRODUCT_ROWS, len(these)))
        if rest:
            np.matmul(left[:rest], strip, out=into[:rest])
    return product


@dataclass(frozen=True, eq=False)
class LowRank(Formula):
    """`weight + scale * left @ right` for each of a stack of matrices. All but fused experts are a stack of one.

    With a `magnitude` it is DoRA, which then scales each output feature to that length.
    """

    weight: Tensor
    """Matrices, rows, columns."""
    left: Tensor
    """Matrices, rows, rank."""
    right: Tensor
    """Matrices, rank, columns."""
    scale: float
    magnitude: Tensor | None = None
    is_transposed: bool = False
    """Whether the output features are the columns, as in an embedding."""

    @property
    def inputs(self) -> list[Tensor]:
        return [self.weight, self.left, self.right, *([self.magnitude] if self.magnitude else [])]

    @property
    def row_length(self) -> int:
        return self.weight.shape[2]

    def blocks(self, rows: range) -> Iterator[Floats]:
        return self.part(rows, range(self.row_length))

    def part(self, rows: range, columns: range) -> Iterator[Floats]:
        """Give some columns of these rows, in blocks of rows. The rows are counted through all the matrices."""
        if self.magnitude is None:
            yield from (block for _, block in self._sums(rows, columns))
            return
        # Whole rows have their own lengths at hand, which saves a pass over the weight.
        is_in_one_pass = not self.is_transposed and len(columns) == self.row_length
        magnitude = _floats(self.magnitude)
        for these, block in self._sums(rows, columns):
            features = slice(columns.start, columns.stop) if self.is_transposed else slice(these.start, these.stop)
            with np.errstate(all="ignore"):
                lengths = np.sqrt(np.square(block).sum(axis=1)) if is_in_one_pass else self._lengths[features]
                factors = magnitude[features] / lengths
                block *= factors if self.is_transposed else factors[:, None]
            yield block

    @cached_property
    def _lengths(self) -> Floats:
        """The length of each output feature before DoRA scales it."""
        _, height, width = self.weight.shape
        squares = np.zeros(width if self.is_transposed else height)
        for rows in _cut(range(height), _ITEMS_READ_AT_ONCE // width):
            for these, block in self._sums(rows, range(width)):
                with np.errstate(all="ignore"):
                    if self.is_transposed:
                        squares += np.square(block).sum(axis=0)
                    else:
                        squares[these.start : these.stop] = np.square(block).sum(axis=1)
        return np.sqrt(squares).astype(block.dtype)

    def _sums(self, rows: range, columns: range) -> Iterator[tuple[range, Floats]]:
        """Give each block of the sum, with its rows in its matrix."""
        height, ranks = self.left.shape[1], range(self.left.shape[2])
        block_height = max(_BLOCK_ITEMS // len(columns) // _PRODUCT_ROWS, 1) * _PRODUCT_ROWS
        for index in range(rows.start // height, rows[-1] // height + 1):
            matrix = range(index, index + 1)
            inside = range(max(rows.start - index * height, 0), min(rows.stop - index * height, height))
            [items] = _read(self.weight, (matrix, inside, columns))
            [left] = _floats(self.left, (matrix, inside, ranks))
            [right] = _floats(self.right, (matrix, ranks, columns))
            for these in _cut(inside, block_height):
                place = slice(these.start - inside.start, these.stop - inside.start)
                block = numbers(items[place], self.weight.dtype)
                with np.errstate(all="ignore"):
                    block += _product(left[place] * self.scale, right)
                yield these, block


@dataclass(frozen=True, eq=False)
class Sum(Formula):
    """`bias + scale * addend`, for two vectors."""

    bias: Tensor
    addend: Tensor
    scale: float

    @property
    def inputs(self) -> list[Tensor]:
        return [self.bias, self.addend]

    @property
    def row_length(self) -> int:
        return self.bias.numel

    def blocks(self, rows: range) -> Iterator[Floats]:
        with np.errstate(all="ignore"):
            total = _floats(self.bias) + self.scale * _floats(self.addend)
        yield total


@dataclass(frozen=True, eq=False)
class AsHeld(Formula):
    """An fp32 master as the run held it, in 16 bits. A plain cast to a third dtype would skip that rounding."""

    weight: Tensor

    @property
    def inputs(self) -> list[Tensor]:
        return [self.weight]

    @property
    def row_length(self) -> int:
        return 1

    def blocks(self, rows: range) -> Iterator[Floats]:
        yield _floats(reshape(self.weight, (-1,)), (rows,))


@dataclass(frozen=True, eq=False)
class ReplacedRows(Formula):
    """A matrix in which the rows at `indices` are those of `trained`."""

    weight: Tensor
    trained: Tensor
    indices: Sequence[int]

    @property
    def inputs(self) -> list[Tensor]:
        return [self.weight, self.trained]

    @property
    def row_length(self) -> int:
        return self.weight.shape[1]

    def blocks(self, rows: range) -> Iterator[Floats]:
        columns = range(self.row_length)
        block = _floats(self.weight, (rows, columns))
        for position, index in enumerate(self.indices):
            if index in rows:
                [block[index - rows.start]] = _floats(self.trained, (range(position, position + 1), columns))
        yield block


@dataclass(frozen=True, eq=False)
class Rearranged(Formula):
    """A tensor that name translation has cut from merged weights, or joined from them and others.

    Each merged weight was translated as a placeholder, a tensor that fills a storage of its own. So a piece of
    `recipe` in such a storage says which items of that weight's formula go where.
    """

    recipe: Tensor
    merged: Mapping[Storage, LowRank]

    @property
    def inputs(self) -> list[Tensor]:
        inputs = [tensor for formula in self.merged.values() for tensor in formula.inputs]
        return inputs + [self._alone(box) for box in boxes_of(self.recipe) if box.storage not in self.merged]

    @property
    def row_length(self) -> int:
        return self.recipe.shape[-1]

    def blocks(self, rows: range) -> Iterator[Floats]:
        for region in _regions(self.recipe.shape[:-1], rows):
            part = crop(self.recipe, (*region, range(self.row_length)))
            block = np.empty(part.shape, np.float64 if part.stored.size == 8 else np.float32)
            for box in boxes_of(part):
                place = tuple(slice(start, start + size) for start, size in zip(box.origin, box.shape, strict=True))
                formula = self.merged.get(box.storage)
                block[place] = _floats(self._alone(box)) if formula is None else _gathered(formula, box)
            yield block

    def _alone(self, box: Box) -> Tensor:
        stored = self.recipe.stored
        return Tensor(stored, box.shape, [box._replace(origin=(0,) * len(box.shape))], stored)


def _gathered(formula: LowRank, box: Box) -> Floats:
    """Compute the rectangle of a formula's rows and columns that a box touches, and give the box as a view on it."""
    width = formula.row_length
    first_row, first_column = divmod(box.offset, width)
    rows = range(first_row, (box.offset + box.span - 1) // width + 1)
    last_column = first_column + sum(
        (size - 1) * (stride % width) for size, stride in zip(box.shape, box.strides, strict=True)
    )
    columns = range(first_column, last_column + 1) if last_column < width else range(width)
    values = np.concatenate(list(formula.part(rows, columns))).reshape(-1)
    strides = [(stride // width * len(columns) + stride % width) * values.itemsize for stride in box.strides]
    return as_strided(values[first_column - columns.start :], box.shape, strides, writeable=False)


def _regions(shape: tuple[int, ...], rows: range) -> Iterator[Region]:
    """Cut a range of the flattened shape into regions, in order, each along the last axis."""
    position = rows.start
    while position < rows.stop:
        *outer, first = map(int, np.unravel_index(position, shape))
        count = min(shape[-1] - first, rows.stop - position)
        yield (*(range(index, index + 1) for index in outer), range(first, first + count))
        position += count


def _cut(rows: range, most: int) -> Iterator[range]:
    step = max(1, most)
    return (rows[first : first + step] for first in range(0, len(rows), step))
