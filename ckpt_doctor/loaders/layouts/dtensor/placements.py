"""Joins the ranks' parts of one DTensor by its recorded placements, or of one ShardedTensor by its offsets."""

from math import prod
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.coverage import Chunk, coverage_fault
from ckpt_doctor.core.tensors.operations import placed
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape, SpecialTensor, Tensor, is_shape
from ckpt_doctor.core.values.tree import Instance, Value, fields_of


class Share(NamedTuple):
    """What one rank saved of a tensor, and where that belongs."""

    path: str
    chunk: Chunk
    local: Tensor


class _Part(NamedTuple):
    """A rank's part of a DTensor, whose place depends on the mesh."""

    path: str
    local: Tensor
    coordinate: Shape
    spec: dict[Value, Value]


def sharding_class(tensor: AnyTensor) -> str | None:
    kind = (tensor.subclass or "").rpartition(".")[2]
    return kind if isinstance(tensor, SpecialTensor) and kind in ("DTensor", "ShardedTensor") else None


def shares_of(name: str, ranks: dict[int, tuple[str, AnyTensor]]) -> list[Share]:
    """`ranks` must have the path and tensor of all, since a mesh's shape is taken from their coordinates."""
    first_path, whole = ranks[min(ranks)]
    if sharding_class(whole) == "ShardedTensor":
        return [share for rank, (path, tensor) in ranks.items() for share in _local_shards(name, tensor, path, rank)]
    parts = [part for rank, (path, tensor) in ranks.items() if (part := _part_of(name, tensor, path, rank))]
    if len({len(part.coordinate) for part in parts}) != 1:
        raise corrupt(first_path, f"the ranks disagree on the mesh of {name}")
    mesh = tuple(max(axis) + 1 for axis in zip(*(part.coordinate for part in parts), strict=True))
    return [Share(part.path, _chunk_of(name, whole.shape, mesh, part), part.local) for part in parts]


def join(name: str, whole: AnyTensor, shares: list[Share], path: str) -> Tensor:
    """Of replicas, the first is taken. `path` is blamed for a hole unless one share stands in another's place."""
    chunks: dict[Chunk, Tensor] = {}
    for share_path, chunk, local in shares:
        if local.stored != whole.dtype or (local.shape != chunk.shape and (local.numel or prod(chunk.shape))):
            message = f"its part of {name} is {local.dtype} {list(local.shape)}, not {whole.dtype} {list(chunk.shape)}"
            raise refusal(Code.MIXED_SHARDS, share_path, message, SAME_SAVE)
        chunks.setdefault(chunk, local)
    if fault := coverage_fault(whole.shape, list(chunks)):
        repeated = (share.path for share in shares if chunks[share.chunk] is not share.local)
        raise refusal(Code.MIXED_SHARDS, next(repeated, path), f"{name} {fault.text}", SAME_SAVE)
    pieces = [box for chunk, local in chunks.items() for box in placed(local, chunk.origin)]
    return Tensor(whole.dtype, whole.shape, pieces, whole.dtype)


def _local_shards(name: str, tensor: AnyTensor, path: str, rank: int) -> list[Share]:
    match tensor.attributes:
        case [list(shards), _, Instance() as group, *_]:
            _require_rank(group.fields.get("global_rank"), rank, path)
            return [_local_shard(name, shard, path) for shard in shards]
    raise _unsupported(name, path, "is no plain ShardedTensor")


def _local_shard(name: str, shard: Value, path: str) -> Share:
    match shard:
        case Instance(fields={"tensor": Tensor() as local, "metadata": Instance(fields={"shard_offsets": origin})}):
            if is_shape(origin):
                return Share(path, Chunk(tuple(origin), local.shape), local)
    raise _unsupported(name, path, "is no plain ShardedTensor")


def _part_of(name: str, tensor: AnyTensor, path: str, rank: int) -> _Part | None:
    """None on a rank outside the tensor's mesh."""
    match fields_of(tensor.attributes):
        case {"_local_tensor": Tensor() as local, "_spec": Instance(fields={"mesh": Instance() as mesh}) as spec}:
            _require_rank(mesh.fields.get("_rank"), rank, path)
            if (coordinate := mesh.fields.get("_coordinate_on_dim")) is None:
                return None
            if is_shape(coordinate) and _has_default_order(spec.fields.get("shard_order")):
                return _Part(path, local, tuple(coordinate), spec.fields)
    raise _unsupported(name, path, "is no plain DTensor")


def _require_rank(recorded: Value, rank: int, path: str) -> None:
    if is_shape([recorded]) and recorded != rank:
        raise refusal(Code.MIXED_SHARDS, path, f"it was saved by rank {recorded}, not {rank}", SAME_SAVE)


def _has_default_order(shard_order: Value) -> bool:
    """Whether each tensor axis is cut by its mesh axes from left to right."""
    if not isinstance(shard_order, tuple):
        return True
    for entry in shard_order:
        match entry:
            case Instance(args=[_, mesh_axes]) if is_shape(mesh_axes) and list(mesh_axes) != sorted(mesh_axes):
                return False
    return True


def _chunk_of(name: str, shape: Shape, mesh: Shape, part: _Part) -> Chunk:
    origin, sizes = [0] * len(shape), list(shape)
    for axis, mesh_axis in _cuts(name, shape, mesh, part):
        share = -(-sizes[axis] // mesh[mesh_axis])  # As torch.chunk cuts.
        start = min(share * part.coordinate[mesh_axis], sizes[axis])
        origin[axis] += start
        sizes[axis] = min(share, sizes[axis] - start)
    return Chunk(tuple(origin), tuple(sizes))


def _cuts(name: str, shape: Shape, mesh: Shape, part: _Part) -> list[tuple[int, int]]:
    """Each tensor axis that is cut, with the mesh axis that cuts it, in the order of cutting."""
    placements = part.spec.get("placements")
    if not isinstance(placements, (tuple, list)) or len(placements) != len(mesh):
        raise corrupt(part.path, f"the placements of {name} do not fit its mesh")
    cuts: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(placements))):
        kind = placement.name.rpartition(".")[2] if isinstance(placement, Instance) else ""
        if kind == "Replicate":
            continue
        match kind and placement.fields:
            case {"dim": int(axis), **rest} if kind in ("Shard", "_StridedShard") and -len(shape) <= axis < len(shape):
                axis %= len(shape)
            case _:
                raise _unsupported(name, part.path, f"is placed as {kind or 'something unknown'}")
        # A strided shard is one cut after those of later mesh axes, as FSDP cuts a tensor-parallel slice.
        factor = rest.get("split_factor", rest.get("_split_factor", 1)) if kind == "_StridedShard" else 1
        earlier = [index for index, cut in enumerate(cuts) if cut[0] == axis]
        counts = [prod(mesh[cuts[index][1]] for index in earlier[:n]) for n in range(len(earlier) + 1)]
        if type(factor) is not int or factor not in counts:
            raise _unsupported(name, part.path, "is sharded in interleaved strides")
        after = counts.index(factor)
        cuts.insert(earlier[after - 1] + 1 if after else 0, (axis, mesh_axis))
    return cuts


def _unsupported(name: str, path: str, what: str) -> CheckpointError:
    help = "load the ranks with torch.distributed, and save DTensor.full_tensor() of each"
    return refusal(Code.UNSUPPORTED_LAYOUT, path, f"{name} {what}", help)
