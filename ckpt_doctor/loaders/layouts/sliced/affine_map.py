"""AutoTP's record of where each rank's slice of a parameter lies in the whole.

It is the `affine_map` in a model file's `universal_checkpoint_info`. Its keys are regular expressions that spell one
name each. They are compared as text, and never run.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.coverage import Chunk, coverage_fault
from ckpt_doctor.core.tensors.operations import crop
from ckpt_doctor.core.tensors.recipes import LazyPieces, Piece, Shape, Tensor, is_shape, row_major
from ckpt_doctor.core.values.tree import Value, key_text
from ckpt_doctor.loaders.layouts.deepspeed.records import UNIVERSAL_INFO, ModelStates
from ckpt_doctor.loaders.layouts.deepspeed.ties import ONLY_IN_PARAMETER_NAMES
from ckpt_doctor.loaders.layouts.deepspeed.topology import GATHER_IN_DEEPSPEED
from ckpt_doctor.loaders.layouts.sliced.joining import pieces_of, require_alike, require_equal

_VERSION = 1

Slices = Sequence[tuple[str, Tensor]]
"""Each tensor rank's slice, with the path of a file that it comes from."""


class _Block(NamedTuple):
    """A box of one rank's slice."""

    rank: int
    start: Shape


@dataclass(frozen=True)
class Cut:
    """How one parameter is spread over the tensor ranks."""

    name: str
    shape: Shape
    slice_shapes: list[Shape]
    blocks: dict[Chunk, list[_Block]]
    """For each box of the whole tensor, the ranks that hold it."""

    @classmethod
    def replicated(cls, name: str, shape: Shape, ranks: int) -> "Cut":
        corner = (0,) * len(shape)
        return cls(name, shape, [shape] * ranks, {Chunk(corner, shape): [_Block(n, corner) for n in range(ranks)]})

    @property
    def is_replicated(self) -> bool:
        return self == Cut.replicated(self.name, self.shape, len(self.slice_shapes))

    def join(self, slices: Slices) -> Tensor:
        """The whole tensor. Raises if a slice is not the one that the map describes."""
        self._require_shapes(slices)
        _, first = slices[0]
        if self.is_replicated or not prod(self.shape):
            return first
        require_alike(self.name, [(path, tensor) for path, tensor in slices if tensor.numel])

        def pieces() -> Sequence[Piece]:
            parts = [(chunk.origin, _part(slices, chunk, blocks[0])) for chunk, blocks in self.blocks.items()]
            return pieces_of(self.shape, parts)

        is_lazy = isinstance(first.pieces, LazyPieces)
        return Tensor(first.dtype, self.shape, LazyPieces(self.shape, pieces) if is_lazy else pieces(), first.stored)

    def beside_slices(self, whole: Tensor, slices: Slices) -> Iterator[tuple[Tensor, Tensor]]:
        """Each box of a whole tensor, with the same box of the slices."""
        self._require_shapes(slices)
        for chunk, blocks in self.blocks.items():
            yield crop(whole, _region(chunk.origin, chunk.shape)), _part(slices, chunk, blocks[0])

    def require_equal_replicas(self, slices: Slices) -> None:
        """Raise if two ranks hold the same box with other values."""
        for chunk, blocks in self.blocks.items():
            if len(blocks) > 1:
                require_equal(self.name, [(slices[block.rank][0], _part(slices, chunk, block)) for block in blocks])

    def _require_shapes(self, slices: Slices) -> None:
        for (path, tensor), shape in zip(slices, self.slice_shapes, strict=True):
            if tensor.shape != shape:
                message = f"its {self.name} has shape {list(tensor.shape)}, but this rank's slice has {list(shape)}"
                raise refusal(Code.MIXED_SHARDS, path, message, SAME_SAVE)


def _part(slices: Slices, chunk: Chunk, block: _Block) -> Tensor:
    _, tensor = slices[block.rank]
    return crop(tensor, _region(block.start, chunk.shape))


def _region(start: Shape, shape: Shape) -> tuple[range, ...]:
    return tuple(range(first, first + size) for first, size in zip(start, shape, strict=True))


class AffineMap:
    """The map of one model file, which describes all ranks. That of a file without one lists nothing."""

    def __init__(self, model: ModelStates, ranks: int) -> None:
        self._path, self._ranks = model.file.path, ranks
        version = model.setting("affine_map", "version", under=UNIVERSAL_INFO)
        if model.has_affine_map and version != _VERSION:
            raise self._unsupported(f"its map of the slices has version {key_text(version)[:20]}, not {_VERSION}")
        self._entries = _by_plain_pattern(model.setting("affine_map", "params", under=UNIVERSAL_INFO))
        self._unmapped = _by_plain_pattern(model.setting("autotp_unsupported_parameter_patterns", under=UNIVERSAL_INFO))

    def cut_of(self, names: Sequence[str]) -> Cut | None:
        """How the tensor with these tied names is cut. None if the map does not list it, as it lists no buffer."""
        for name in names:
            pattern = f"^{re.escape(name.replace(ONLY_IN_PARAMETER_NAMES, ''))}$"
            if pattern in self._unmapped:
                reason = key_text(self._unmapped[pattern])[:200]
                raise self._unsupported(f"AutoTP did not record how it split {name}: {reason}")
            if pattern in self._entries:
                return self._cut(name, self._entries[pattern])
        return None

    def without_entry(self, name: str) -> CheckpointError:
        return self._unsupported(f"AutoTP did not record how it split {name}")

    def _cut(self, name: str, entry: Value) -> Cut:
        match entry:
            case {"logical_shape": shape, "ranks": dict(by_rank)} if is_shape(shape):
                if len(by_rank) != self._ranks or any(rank not in by_rank for rank in range(self._ranks)):
                    message = f"its map has {name} on {len(by_rank):,} tensor ranks, but the run had {self._ranks:,}"
                    raise refusal(Code.MIXED_SHARDS, self._path, message, SAME_SAVE)
                cut = Cut(name, tuple(shape), [], {})
            case _:
                raise self._malformed(name)
        for rank in range(self._ranks):
            match by_rank[rank]:
                case {"shard_shape": shape, "pieces": list(pieces)} if is_shape(shape):
                    cut.slice_shapes.append(tuple(shape))
                    self._add_pieces(cut, rank, pieces)
                case _:
                    raise self._malformed(name)
        if fault := coverage_fault(cut.shape, list(cut.blocks)):
            raise corrupt(self._path, f"in its map of the slices, {name} {fault.text}")
        return cut

    def _add_pieces(self, cut: Cut, rank: int, pieces: list[Value]) -> None:
        own = []
        for piece in pieces:
            match piece:
                # DeepSpeed's `source` is the place in the whole tensor, and `dest` that in the slice.
                case {"shape": shape, "source": in_whole, "dest": in_slice} if is_shape(shape):
                    shape = tuple(shape)
                case _:
                    raise self._malformed(cut.name)
            if piece.get("scale", 1) != 1:
                raise self._unsupported(f"the ranks hold {cut.name} multiplied by {key_text(piece['scale'])[:20]}")
            if 0 not in shape:
                start = self._corner(cut.name, shape, in_slice, cut.slice_shapes[rank])
                chunk = Chunk(self._corner(cut.name, shape, in_whole, cut.shape), shape)
                cut.blocks.setdefault(chunk, []).append(_Block(rank, start))
                own.append(Chunk(start, shape))
        if fault := coverage_fault(cut.slice_shapes[rank], own):
            raise corrupt(self._path, f"in its map of the slices, rank {rank}'s {cut.name} {fault.text}")

    def _corner(self, name: str, shape: Shape, place: Value, whole: Shape) -> Shape:
        """The index at which a piece starts, from its offset and strides. Every layer of AutoTP cuts boxes."""
        match place:
            case [int(offset), strides] if is_shape(strides) and 0 <= offset < prod(whole):
                pitches = row_major(whole)
            case _:
                raise self._malformed(name)
        is_box = len(shape) == len(strides) == len(whole) and all(
            size == 1 or stride == pitch for size, stride, pitch in zip(shape, strides, pitches, strict=True)
        )
        if not is_box:
            raise self._unsupported(f"{name} is split into other parts than ranges of its rows and columns")
        return tuple(offset // pitch % size for pitch, size in zip(pitches, whole, strict=True))

    def _malformed(self, name: str) -> CheckpointError:
        return corrupt(self._path, f"in its map of the slices, the entry for {name} is malformed")

    def _unsupported(self, message: str) -> CheckpointError:
        return refusal(Code.UNSUPPORTED_LAYOUT, self._path, message, GATHER_IN_DEEPSPEED)


def _by_plain_pattern(entries: Value) -> dict[str, Value]:
    """The entries by their patterns, without the wrapper that a state_dict's names do not show."""
    wrapper = re.escape(ONLY_IN_PARAMETER_NAMES)
    items = entries.items() if isinstance(entries, dict) else ()
    return {pattern.replace(wrapper, ""): entry for pattern, entry in items if isinstance(pattern, str)}
