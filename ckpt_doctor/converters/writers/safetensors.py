"""One safetensors file."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from math import prod
from pathlib import Path

from ckpt_doctor.converters.writers.base import OutputFile, Placement
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.dtypes import BY_SAFETENSORS_CODE, FLOAT4_PAIR, DType
from ckpt_doctor.core.tensors.recipes import Shape, Tensor

_LAYOUT_ORDER = {dtype: place for place, dtype in enumerate(BY_SAFETENSORS_CODE.values())}
_LENGTH_SIZE = 8
_LONGEST_HEADER = 100_000_000
"""The library's own bound."""
_LONGEST_CHECKED_HEADER = 4_000_000
"""The library takes seven times a header's size in memory, and a long header is written as a short one is."""


@lru_cache(maxsize=1024)
def _described(dtype: DType, shape: Shape) -> tuple[str, int]:
    """The header's fields for a dtype and a shape, and the bytes of such a tensor."""
    counted = (*shape[:-1], 2 * shape[-1]) if dtype == FLOAT4_PAIR else shape
    return f'"dtype":"{dtype.safetensors}","shape":[{",".join(map(str, counted))}]', prod(shape) * dtype.size


class SafetensorsFile(OutputFile):
    """A file of tensors, each of which must have a safetensors dtype.

    With `adds_format` its metadata gets `"format": "pt"`, which transformers asks for, unless it names a format
    already: the loaders of MLX, TensorFlow and Flax go by that entry to know how the weights are laid out.
    """

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Tensor | Computed],
        metadata: dict[str, str] | None = None,
        *,
        adds_format: bool = True,
    ) -> None:
        self.name = name
        # Widest first keeps each aligned. Otherwise the order stays, so reads and writes both ascend.
        self._tensors = tensors
        if len({tensor.dtype for tensor in tensors.values()}) > 1:
            self._tensors = dict(sorted(tensors.items(), key=lambda item: _LAYOUT_ORDER[item[1].dtype]))
        metadata = dict(metadata or {})
        if adds_format:
            metadata.setdefault("format", "pt")
        header = bytearray(_LENGTH_SIZE) + b"{"
        if metadata:
            header += f'"__metadata__":{json.dumps(metadata, separators=(",", ":"))},'.encode()
        end = 0
        for key, tensor in self._tensors.items():
            described, size = _described(tensor.dtype, tensor.shape)
            header += f'{encode_basestring_ascii(key)}:{{{described},"data_offsets":[{end},{end + size}]}},'.encode()
            end += size
        if header.endswith(b","):
            del header[-1]
        header += b"}"
        header += b" " * (-len(header) % 8)
        header[:_LENGTH_SIZE] = (len(header) - _LENGTH_SIZE).to_bytes(_LENGTH_SIZE, "little")
        self._header = header
        self.size = len(self._header) + end

    def placements(self) -> Iterable[Placement]:
        offset = len(self._header)
        for name, tensor in self._tensors.items():
            yield Placement(name, tensor, offset)
            offset += tensor.nbytes

    def finish(self, path: Path) -> None:
        """Write the header, and have the library check it. It goes in last, so what a killed run leaves cannot load."""
        from safetensors import SafetensorError, safe_open

        with path.open("r+b") as file:
            file.write(self._header)
        if len(self._header) - _LENGTH_SIZE > _LONGEST_HEADER:
            message = f"the safetensors library would not open the output: its header has {len(self._header):,} bytes"
            raise refusal(Code.UNSUPPORTED_TENSOR, self.name, message, "give a smaller --max-shard-size")
        if len(self._header) > _LONGEST_CHECKED_HEADER:
            return
        try:
            with safe_open(path, framework="numpy"):
                pass
        except SafetensorError as failure:
            message = f"the safetensors library would not open the output: {failure}"
            help = "leave out the tensor that it names with --exclude, or convert with --to torch"
            raise refusal(Code.UNSUPPORTED_TENSOR, self.name, message, help) from failure
