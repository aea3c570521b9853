"""A tensor as a recipe of byte ranges. No data is held here."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import prod
from operator import attrgetter, mul
from typing import Any, NamedTuple

from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.coverage import Chunk, coverage_fault
from ckpt_doctor.core.tensors.dtypes import DType

Shape = tuple[int, ...]
Region = tuple[range, ...]
MOST_DIMENSIONS = 32  # numpy's bound
_FEW_OTHER_BYTES = 1 << 14


class Run(NamedTuple):
    """`length` items at item `offset` of a storage, which go to item `start` of the flattened tensor."""

    storage: Storage
    offset: int
    length: int
    start: int

    @property
    def span(self) -> int:
        return self.length

    @property
    def is_dense(self) -> bool:
        return True

    def is_scattered(self, item_size: int) -> bool:
        return False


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
    def is_dense(self) -> bool:
        """Whether it takes every item of its span, in whatever order."""
        items = 1
        for axis in self.moving_axes:
            if self.strides[axis] != items:
                return False
            items *= self.shape[axis]
        return True

    def is_scattered(self, item_size: int) -> bool:
        """Whether its span holds more than a few bytes that are not its own."""
        return (self.span - prod(self.shape)) * item_size > _FEW_OTHER_BYTES

    @property
    def moving_axes(self) -> list[int]:
        """The axes along which the view moves through the storage, the smallest stride first."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis])
        return sorted(axes, key=self.strides.__getitem__)

    def row(self, whole: Shape, step: int = 1) -> tuple[int, int]:
        """Find the last axes that are contiguous in a tensor of shape `whole`, with items `step` apart in the storage.

        Gives how many axes come before them, and how many items they hold.
        """
        length = whole_stride = 1
        for axis in range(len(whole) - 1, -1, -1):
            size = self.shape[axis]
            if size != 1 and (length != whole_stride or self.strides[axis] != length * step):
                return axis + 1, length
            length *= size
            whole_stride *= whole[axis]
        return 0, length

    def as_run(self, whole: Shape) -> Run | None:
        """The same piece as one run, if it is contiguous both in the storage and in a tensor of shape `whole`."""
        if self.shape == whole and self.strides == row_major(whole) and not (self.conj or self.neg):
            return Run(self.storage, self.offset, prod(whole), 0)
        outer, length = self.row(whole)
        if outer or self.conj or self.neg:
            return None
        start = sum(map(mul, self.origin, row_major(whole))) if any(self.origin) else 0
        return Run(self.storage, self.offset, length, start)


Piece = Run | Box


class LazyPieces(Sequence[Piece]):
    """Pieces that cost reads to find. They are built, and held against the shape, when they are first used."""

    def __init__(self, shape: Shape, build: Callable[[], Sequence[Piece]]) -> None:
        self.shape, self._build = shape, build

    @cached_property
    def built(self) -> Sequence[Piece]:
        pieces = self._build()
        _require_exact_cover(self.shape, pieces)
        return pieces

    def __len__(self) -> int:
        return len(self.built)

    def __iter__(self) -> Iterator[Piece]:
        return iter(self.built)

    def __getitem__(self, index: Any) -> Any:
        return self.built[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self.built),)  # A worker on another node gets the pieces, not the way to find them.


def _require_exact_cover(shape: Shape, pieces: Sequence[Piece]) -> None:
    """Raise `ValueError` unless each item lies in exactly one piece. A gap would be written as zeros."""
    boxes = []
    end = 0
    for piece in pieces:
        if isinstance(piece, Box):
            boxes.append(Chunk(piece.origin, piece.shape))
        elif piece.start != end or piece.length < 0:
            raise ValueError(f"a tensor has a run of {piece.length} items at {piece.start} where item {end} is next")
        else:
            end += piece.length
    if not boxes:
        if end != prod(shape):
            raise ValueError(f"a tensor of shape {list(shape)} has runs of {end:,} items in all")
    elif len(boxes) < len(pieces):
        raise ValueError("a tensor has both runs and boxes")
    elif fault := coverage_fault(shape, boxes):
        raise ValueError(f"a tensor {fault.text}")


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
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
    """A dense tensor. Its pieces are all runs, in order, or all boxes; one from a torch file is a single box.

    The pieces must cover it exactly, or making it raises `ValueError`.
    """

    pieces: Sequence[Piece]
    stored: DType
    """What the pieces hold and count in. Reading casts it to `dtype`."""

    def __post_init__(self) -> None:
        pieces = self.pieces
        if type(pieces) in (tuple, list):
            # Nearly every tensor of a scan is one whole box, which is quickly seen.
            only = pieces[0] if len(pieces) == 1 else None
            if type(only) is Box and only.shape == self.shape and not any(only.origin):
                return
            _require_exact_cover(self.shape, pieces)
        elif not (isinstance(pieces, LazyPieces) and pieces.shape == self.shape):
            self.pieces = LazyPieces(self.shape, lambda: list(pieces))

    @classmethod
    def filling(cls, storage: Storage, dtype: DType, shape: Shape, offset: int = 0) -> "Tensor":
        """Make the tensor whose items lie in a storage in row-major order, from item `offset` on."""
        return cls(dtype, shape, (Box(storage, offset, shape, row_major(shape), (0,) * len(shape)),), dtype)

    def cast(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else replace(self, dtype=dtype)

    @property
    def identity(self) -> Hashable:
        """A key that is equal for true ties, and not for neighbours in one flat buffer."""
        is_one_view = type(self.pieces) in (tuple, list) and len(self.pieces) == 1  # Lazy pieces stay unread.
        return self.dtype, self.shape, self.pieces[0] if is_one_view else id(self.pieces)

    @property
    def is_whole(self) -> bool:
        """Whether all its bytes are in the file."""
        for piece in self.pieces:
            storage = piece.storage
            if not (storage.lost and piece.span):
                continue
            if (piece.offset + piece.span) * self.stored.size > storage.size - storage.lost:
                return False
        return True

    @property
    def is_made_of_runs(self) -> bool:
        return not self.pieces or isinstance(self.pieces[0], Run)

    def runs(self) -> list[Run] | None:
        """The tensor as plain copies in order, or None if items have to be rearranged or negated."""
        return runs_of(self.pieces, self.shape)


def runs_of(pieces: Iterable[Piece], shape: Shape) -> list[Run] | None:
    """Give each piece of a tensor of `shape` as one run, in order, or None if a piece is no plain copy."""
    runs = []
    for piece in pieces:
        if isinstance(piece, Run):
            runs.append(piece)
        elif 0 not in piece.shape:
            run = piece.as_run(shape)
            if run is None:
                return None
            runs.append(run)
    if len(runs) > 1:
        runs.sort(key=attrgetter("start"))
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
    parts = []
    for run in runs:
        begin, end = max(start, run.start), min(stop, run.start + run.length)
        if begin < end:
            parts.append(Run(run.storage, run.offset + begin - run.start, end - begin, begin - start + to))
    return parts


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
    """Whether a value from a file is a sequence of sizes that torch and numpy can hold."""
    if not isinstance(value, (tuple, list)) or len(value) > MOST_DIMENSIONS:
        return False
    for size in value:
        if type(size) is not int or not 0 <= size < 1 << 63:
            return False
    return prod(filter(None, value)) < 1 << 63
