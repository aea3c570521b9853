"""A tensor as a recipe of byte ranges. No data is held here."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import DType

Shape = tuple[int, ...]
Region = tuple[range, ...]
MOST_DIMENSIONS = 32  # numpy's bound


class Run(NamedTuple):
    """`length` items at item `offset` of a storage, which go to item `start` of the flattened tensor."""

    storage: Storage
    offset: int
    length: int
    start: int

    @property
    def span(self) -> int:
        return self.length


class Box(NamedTuple):
    """A strided view of a storage, which goes to index `origin` of the tensor."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    origin: Shape
    conj: bool = False
    neg: bool = False

    @property
    def span(self) -> int:
        """Items from the first to the last that the view touches."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def moving_axes(self) -> list[int]:
        """Those along which the view moves through the storage, the smallest stride first."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis])
        return sorted(axes, key=self.strides.__getitem__)

    def as_run(self, whole: Shape) -> Run | None:
        """The same piece as one run, if it is contiguous both in the storage and in a tensor of shape `whole`."""
        if self.conj or self.neg:
            return None
        length = whole_stride = 1
        start = 0
        for axis in range(len(whole) - 1, -1, -1):
            size = self.shape[axis]
            if size != 1 and not self.strides[axis] == length == whole_stride:
                return None
            start += self.origin[axis] * whole_stride
            length *= size
            whole_stride *= whole[axis]
        return Run(self.storage, self.offset, length, start)


Piece = Run | Box


def row_major(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


@dataclass(eq=False, slots=True)
class _Described:
    dtype: DType
    shape: Shape
    requires_grad: bool = field(default=False, kw_only=True)
    is_parameter: bool = field(default=False, kw_only=True)
    subclass: str | None = field(default=None, kw_only=True)
    attributes: Any = field(default=None, kw_only=True)
    """The Python state that was pickled with it, as values."""

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size


@dataclass(eq=False, slots=True)
class Tensor(_Described):
    """A dense tensor. Its pieces are all runs, in order, or all boxes; one from a torch file is a single box."""

    pieces: Sequence[Piece]
    stored: DType
    """What the pieces hold and count in. Reading casts it to `dtype`."""

    @classmethod
    def filling(cls, storage: Storage, dtype: DType, shape: Shape, offset: int = 0) -> "Tensor":
        return cls(dtype, shape, (Box(storage, offset, shape, row_major(shape), (0,) * len(shape)),), dtype)

    def cast(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else replace(self, dtype=dtype)

    @property
    def identity(self) -> Hashable:
        """Equal for true ties, and not for neighbours in one flat buffer."""
        is_one_view = type(self.pieces) in (tuple, list) and len(self.pieces) == 1  # Lazy pieces stay unread.
        return self.dtype, self.shape, self.pieces[0] if is_one_view else id(self.pieces)

    @property
    def is_whole(self) -> bool:
        """Whether all its bytes are in the file."""
        size = self.stored.size
        return all(
            not p.storage.lost or not p.span or (p.offset + p.span) * size <= p.storage.size - p.storage.lost
            for p in self.pieces
        )

    def runs(self) -> list[Run] | None:
        """The tensor as plain copies, or None if items have to be rearranged or negated."""
        runs = []
        for piece in self.pieces:
            if isinstance(piece, Run):
                runs.append(piece)
            elif 0 not in piece.shape:
                if (run := piece.as_run(self.shape)) is None:
                    return None
                runs.append(run)
        return runs


@dataclass(eq=False, slots=True)
class SpecialTensor(_Described):
    """A tensor that is more than a dense array, with the call that rebuilds it."""

    kind: str
    """sparse, quantized, meta, nested or wrapped; opaque for any other object that holds tensors."""
    function: str = ""
    args: tuple[Any, ...] = ()


AnyTensor = Tensor | SpecialTensor


def cut_runs(runs: Iterable[Run], start: int, stop: int, to: int = 0) -> list[Run]:
    """The parts of `runs` that hold items `start` to `stop`, moved so that `start` lands on `to`."""
    return [
        Run(run.storage, run.offset + begin - run.start, end - begin, begin - start + to)
        for run in runs
        if (begin := max(start, run.start)) < (end := min(stop, run.start + run.length))
    ]


def clip(box: Box, region: Region) -> Box | None:
    """The part of a box that lies in a region."""
    starts = tuple(max(origin, axis.start) for origin, axis in zip(box.origin, region, strict=True))
    stops = (min(origin + size, axis.stop) for origin, size, axis in zip(box.origin, box.shape, region, strict=True))
    shape = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    if any(size <= 0 for size in shape):
        return None
    skipped = sum((a - origin) * stride for a, origin, stride in zip(starts, box.origin, box.strides, strict=True))
    return box._replace(offset=box.offset + skipped, shape=shape, origin=starts)


class RawStorage(NamedTuple):
    """A torch storage, or the part of one that an old storage view covers. Counted in items."""

    storage: Storage
    dtype: DType
    offset: int
    length: int


def is_shape(value: Any) -> bool:
    if not isinstance(value, (tuple, list)) or len(value) > MOST_DIMENSIONS:
        return False
    for size in value:
        if type(size) is not int or not 0 <= size < 1 << 63:
            return False
    return prod(filter(None, value)) < 1 << 63
