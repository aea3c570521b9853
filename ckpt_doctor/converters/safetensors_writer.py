"""Safetensors files, whole or in Hub shards."""

import json
from collections.abc import Iterable
from pathlib import Path

from ckpt_doctor.converters.outputs import OutputFile, Placement, SmallFile
from ckpt_doctor.core.dtypes import BY_SAFETENSORS_CODE, FLOAT4_PAIR
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors import Tensor

_LAYOUT_ORDER = {dtype: place for place, dtype in enumerate(BY_SAFETENSORS_CODE.values())}


class SafetensorsFile(OutputFile):
    """Every tensor must have a safetensors dtype."""

    def __init__(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
        self.name = name
        # Widest first keeps each aligned. Otherwise the order stays, so reads and writes both ascend.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: _LAYOUT_ORDER[item[1].dtype]))
        entries = [f'"__metadata__":{json.dumps({**(metadata or {}), "format": "pt"}, separators=(",", ":"))}']
        end = 0
        for key, tensor in self._tensors.items():
            begin, end = end, end + tensor.nbytes
            shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if tensor.dtype == FLOAT4_PAIR else tensor.shape
            entries.append(
                f'{json.dumps(key)}:{{"dtype":"{tensor.dtype.safetensors}",'
                f'"shape":[{",".join(map(str, shape))}],"data_offsets":[{begin},{end}]}}'
            )
        header = f"{{{','.join(entries)}}}".encode()
        header += b" " * (-len(header) % 8)
        self._header = len(header).to_bytes(8, "little") + header
        self.size = len(self._header) + end

    def placements(self) -> Iterable[Placement]:
        offset = len(self._header)
        for name, tensor in self._tensors.items():
            yield Placement(name, tensor, offset)
            offset += tensor.nbytes

    def finish(self, path: Path) -> None:
        """The header goes in last, so what a killed run leaves cannot be loaded."""
        from safetensors import SafetensorError, safe_open

        with path.open("r+b") as file:
            file.write(self._header)
        try:
            with safe_open(path, framework="numpy"):
                pass
        except SafetensorError as failure:
            message = f"the safetensors library would not open the output: {failure}"
            help = "if the header is too large, give a smaller --max-shard-size"
            raise refusal("unsupported-tensor", self.name, message, help) from failure


def index_file(name: str, shards: dict[str, dict[str, Tensor]]) -> SmallFile:
    """The Hub's index for shards given as file name and tensors."""
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {key: file for file, shard in shards.items() for key in shard}
    return SmallFile.of_json(name, {"metadata": {"total_size": total}, "weight_map": weight_map})


def safetensors_files(
    stem: str, tensors: dict[str, Tensor], max_shard_size: int | None, metadata: dict[str, str] | None = None
) -> list[OutputFile]:
    """`<stem>.safetensors`, or shards followed by their index."""
    groups = _split(tensors, max_shard_size) if max_shard_size else [tensors]
    if len(groups) == 1:
        return [SafetensorsFile(f"{stem}.safetensors", tensors, metadata)]
    shards = {f"{stem}-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}
    files = [SafetensorsFile(name, shard, metadata) for name, shard in shards.items()]
    return [*files, index_file(f"{stem}.safetensors.index.json", shards)]


def _split(tensors: dict[str, Tensor], most: int) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > most:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups
