"""One safetensors file."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ckpt_doctor.converters.writers.base import OutputFile, Placement
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.dtypes import BY_SAFETENSORS_CODE, FLOAT4_PAIR
from ckpt_doctor.core.tensors.recipes import Tensor

_LAYOUT_ORDER = {dtype: place for place, dtype in enumerate(BY_SAFETENSORS_CODE.values())}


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
        self._tensors = dict(sorted(tensors.items(), key=lambda item: _LAYOUT_ORDER[item[1].dtype]))
        metadata = dict(metadata or {})
        if adds_format:
            metadata.setdefault("format", "pt")
        entries = [f'"__metadata__":{json.dumps(metadata, separators=(",", ":"))}'] if metadata else []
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
        """Write the header, and have the library check it. It goes in last, so what a killed run leaves cannot load."""
        from safetensors import SafetensorError, safe_open

        with path.open("r+b") as file:
            file.write(self._header)
        try:
            with safe_open(path, framework="numpy"):
                pass
        except SafetensorError as failure:
            message = f"the safetensors library would not open the output: {failure}"
            help = "if the header is too large, give a smaller --max-shard-size"
            raise refusal(Code.UNSUPPORTED_TENSOR, self.name, message, help) from failure
