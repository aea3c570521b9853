"""Weights in one file, or in the Hub's shards with their index."""

from collections.abc import Callable, Mapping

from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.core.tensors.recipes import AnyTensor

Tensors = dict[str, AnyTensor]


def sharded(
    name: str, tensors: Tensors, most: int | None, make: Callable[[str, Tensors], OutputFile]
) -> list[OutputFile]:
    """The file `name`, or shards of at most `most` bytes followed by their index. A tensor is never split."""
    groups = _split(tensors, most) if most else [tensors]
    if len(groups) == 1:
        return [make(name, tensors)]
    stem, _, suffix = name.rpartition(".")
    shards = {f"{stem}-{number:05}-of-{len(groups):05}.{suffix}": group for number, group in enumerate(groups, 1)}
    return [*(make(*shard) for shard in shards.items()), index_file(f"{name}.index.json", shards)]


def index_file(name: str, shards: Mapping[str, Mapping[str, AnyTensor]]) -> SmallFile:
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {key: file for file, shard in shards.items() for key in shard}
    return SmallFile.of_json(name, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _split(tensors: Tensors, most: int) -> list[Tensors]:
    groups: list[Tensors] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > most:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups
