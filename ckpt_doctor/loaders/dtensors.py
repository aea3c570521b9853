"""Joins the ranks' parts of one DTensor by its recorded placements."""

from math import prod
from typing import NamedTuple

from ckpt_doctor.core.findings import CheckpointError, corrupt, refusal
from ckpt_doctor.core.tensors import AnyTensor, Box, Shape, SpecialTensor, Tensor
from ckpt_doctor.core.values import Instance, Value, fields_of
from ckpt_doctor.loaders.chunks import Chunk, coverage_fault, placed
from ckpt_doctor.loaders.tensor_calls import is_shape

_SAME_SAVE = "replace it with the file of this rank from the same save"


class Part(NamedTuple):
    """What one rank saved of a DTensor."""

    path: str
    local: Tensor
    coordinate: Shape
    spec: dict[Value, Value]
    rank: int | None


def is_dtensor(tensor: AnyTensor) -> bool:
    return isinstance(tensor, SpecialTensor) and (tensor.subclass or "").endswith(".DTensor")


def part_of(name: str, tensor: AnyTensor, path: str) -> Part | None:
    """None on a rank outside the tensor's mesh."""
    match fields_of(tensor.attributes):
        case {"_local_tensor": Tensor() as local, "_spec": Instance(fields={"mesh": Instance() as mesh}) as spec}:
            coordinate, rank = mesh.fields.get("_coordinate_on_dim"), mesh.fields.get("_rank")
            if coordinate is None:
                return None
            if is_shape(coordinate):
                return Part(path, local, tuple(coordinate), spec.fields, rank if is_shape([rank]) else None)
    raise _unsupported(name, path, "is no plain DTensor")


def join(name: str, whole: AnyTensor, parts: list[Part]) -> Tensor:
    """`parts` must be those of all ranks, since the mesh's shape is taken from their coordinates."""
    if not parts or len({len(part.coordinate) for part in parts}) != 1:
        raise corrupt(parts[0].path if parts else name, f"the ranks disagree on the mesh of {name}")
    mesh = tuple(max(axis) + 1 for axis in zip(*(part.coordinate for part in parts), strict=True))
    chunks: dict[Chunk, list[Box]] = {}
    for part in parts:
        chunk = _chunk_of(name, whole.shape, mesh, part)
        local = part.local
        if local.stored != whole.dtype or (local.shape != chunk.shape and (local.numel or prod(chunk.shape))):
            message = f"its part of {name} is {local.dtype} {list(local.shape)}, not {whole.dtype} {list(chunk.shape)}"
            raise refusal("mixed-shards", part.path, message, _SAME_SAVE)
        chunks.setdefault(chunk, placed(part.local, chunk.origin))
    if fault := coverage_fault(whole.shape, list(chunks)):
        coordinates = [part.coordinate for part in parts]
        repeated = (part for i, part in enumerate(parts) if part.coordinate in coordinates[:i])
        raise refusal("mixed-shards", next(repeated, parts[-1]).path, f"{name} {fault}", _SAME_SAVE)
    return Tensor(whole.dtype, whole.shape, [box for boxes in chunks.values() for box in boxes], whole.dtype)


def _chunk_of(name: str, shape: Shape, mesh: Shape, part: Part) -> Chunk:
    origin, sizes = [0] * len(shape), list(shape)
    for axis, mesh_axis in _cuts(name, shape, mesh, part):
        share = -(-sizes[axis] // mesh[mesh_axis])  # As torch.chunk cuts.
        start = min(share * part.coordinate[mesh_axis], sizes[axis])
        origin[axis] += start
        sizes[axis] = min(share, sizes[axis] - start)
    return Chunk(tuple(origin), tuple(sizes))


def _cuts(name: str, shape: Shape, mesh: Shape, part: Part) -> list[tuple[int, int]]:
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
        if factor not in counts:
            raise _unsupported(name, part.path, "is sharded in interleaved strides")
        after = counts.index(factor)
        cuts.insert(earlier[after - 1] + 1 if after else 0, (axis, mesh_axis))
    return cuts


def _unsupported(name: str, path: str, what: str) -> CheckpointError:
    help = "load the ranks with torch.distributed, and save DTensor.full_tensor() of each"
    return refusal("unsupported-layout", path, f"{name} {what}", help)
