"""A distributed checkpoint with the description of a run on many ranks, made from torch's own classes."""

import io
import pickle

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo


def write_many_ranks(folder, weights, ranks, *, with_moments=False, axis=0):
    """Cut each weight along an axis, as FSDP does by rows. With moments, the weights stand in for Adam's two."""
    places = {("model", name): tensor for name, tensor in weights.items()}
    if with_moments:
        for moment in ("exp_avg", "exp_avg_sq"):
            places |= {("optimizer", "state", name, moment): tensor for name, tensor in weights.items()}
    folder.mkdir(parents=True, exist_ok=True)
    chunks, stored, saved = {place: [] for place in places}, {}, {}
    for rank in range(ranks):
        with open(folder / f"__{rank}_0.distcp", "wb") as file:
            for place, tensor in places.items():
                rows = tensor.shape[axis] // ranks
                part = tensor.narrow(axis, rank * rows, rows)
                key = part.data_ptr(), part.shape
                saved[key] = saved.get(key) or _as_item(part)
                offsets = torch.Size([rank * rows if each == axis else 0 for each in range(tensor.dim())])
                chunks[place].append(dcp.ChunkStorageMetadata(offsets, part.shape))
                info = _StorageInfo(f"__{rank}_0.distcp", file.tell(), len(saved[key]))
                stored[dcp.MetadataIndex(".".join(place), offsets, rank)] = info
                file.write(saved[key])
    described = {
        ".".join(place): dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), tensor.shape, chunks[place])
        for place, tensor in places.items()
    }
    whole = dcp.Metadata(described, dict(zip(described, places, strict=True)), stored)
    (folder / ".metadata").write_bytes(pickle.dumps(whole))
    return folder


def _as_item(part):
    buffer = io.BytesIO()
    torch.save(part.clone(), buffer)
    return buffer.getvalue()
