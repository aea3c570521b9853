"""Weights in one file, or in the Hub's shards with their index."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from ckpt_doctor.converters.model_files import index_name
from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.recipes import AnyTensor

AnyKind = TypeVar("AnyKind", bound=AnyTensor | Computed)


def sharded(
    name: str, tensors: dict[str, AnyKind], most: int | None, make: Callable[[str, dict[str, AnyKind]], OutputFile]
) -> list[OutputFile]:
    """The file `name`, or shards of at most `most` bytes followed by their index. A tensor is never split."""
    groups = _split(tensors, most) if most else [tensors]
    if len(groups) == 1:
        return [make(name, tensors)]
    stem, _, suffix = name.rpartition(".")
    shards = {f"{stem}-{number:05}-of-{len(groups):05}.{suffix}": group for number, group in enumerate(groups, 1)}
    files = [make(shard, group) for shard, group in shards.items()]
    return [*files, index_file(index_name(name), shards)]


def index_file(name: str, shards: Mapping[str, Mapping[str, AnyTensor | Computed]]) -> SmallFile:
    """The index of shards, given the tensors in each by file name."""
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {key: file for file, shard in shards.items() for key in shard}
    return SmallFile.of_json(name, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _split(tensors: dict[str, AnyKind], most: int) -> list[dict[str, AnyKind]]:
    """Cut the tensors, in their order, into groups of at most `most` bytes. A larger tensor is a group alone."""
    groups: list[dict[str, AnyKind]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > most:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups
