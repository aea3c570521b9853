"""Where the bytes of a saved state go: into its own safetensors file, unless the weights already hold them."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from ckpt_doctor.converters.writers.base import Placement
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import FLOAT4_PAIR, UINT8, DType
from ckpt_doctor.core.tensors.operations import zeros
from ckpt_doctor.core.tensors.recipes import Run, Shape, Tensor
from ckpt_doctor.core.tensors.views import verbatim


class _Copy(NamedTuple):
    """Bytes of a storage from `offset` on, which are also in the weight `name` from its byte `start` on."""

    offset: int
    length: int
    name: str
    start: int


class WrittenWeights:
    """Which bytes of the input the output's weights hold unchanged."""

    def __init__(self, written: dict[str, Tensor]) -> None:
        self.names = {tensor.identity: name for name, tensor in reversed(written.items())}
        self.copies: dict[Storage, list[_Copy]] = {}
        for name, tensor in written.items():
            runs = tensor.runs() if tensor.dtype == tensor.stored else None
            if runs is None:
                continue
            size = tensor.dtype.size
            for run in runs:
                copy = _Copy(run.offset * size, run.length * size, name, run.start * size)
                self.copies.setdefault(run.storage, []).append(copy)


class StateStorages:
    """The storages of one original file."""

    def __init__(self, weights: WrittenWeights) -> None:
        self.entries: list[dict[str, Any]] = []
        self._weights = weights
        self._numbers: dict[Hashable, tuple[int, Tensor]] = {}
        self._declared: dict[str, Tensor] = {}
        self._contents: dict[str, Tensor] = {}

    def number(self, buffer: Tensor, label: str, dtype: DType, shape: Shape) -> int:
        """A buffer's place in `entries`. The rest describes its first user, and only serves people who look inside."""
        if buffer.identity not in self._numbers:
            self._numbers[buffer.identity] = len(self.entries), buffer
            storage = verbatim(buffer)
            parts = list(self._parts(buffer, storage, label, zeros(dtype, shape))) if buffer.nbytes else []
            self.entries.append({"name": label, "crc32": storage.crc if storage else 0, "parts": parts})
        return self._numbers[buffer.identity][0]

    def file(self, name: str) -> SafetensorsFile | None:
        """The state's own safetensors file. None if the weights hold every byte."""
        return _Relabelled(name, self._declared, self._contents) if self._contents else None

    def _parts(self, buffer: Tensor, storage: Storage | None, label: str, user: Tensor) -> Iterator[dict[str, Any]]:
        """Where each stretch of a buffer's bytes is to be found in the output."""
        name = f"{len(self.entries)}:{label}"
        if storage is not None and storage in self._weights.copies:
            yield from self._around_weights(storage, name)
        elif buffer.identity in self._weights.names:
            yield _part("weights", self._weights.names[buffer.identity], 0, buffer.nbytes)
        else:
            self._keep(name, buffer, user)
            yield _part("state", name, 0, buffer.nbytes)

    def _around_weights(self, storage: Storage, name: str) -> Iterator[dict[str, Any]]:
        """The parts of a storage that weights lie in. What is between them, such as padding, is kept as one tensor."""
        gaps: list[Run] = []
        done = kept = 0
        copies = sorted(self._weights.copies[storage], key=lambda copy: copy.offset)
        for copy in [*copies, _Copy(storage.size, 0, "", 0)]:
            gap = copy.offset - done
            if gap > 0:
                gaps.append(Run(storage, done, gap, kept))
                yield _part("state", name, kept, gap)
                done, kept = done + gap, kept + gap
            length = copy.offset + copy.length - done
            if length > 0:
                yield _part("weights", copy.name, copy.start + done - copy.offset, length)
                done += length
        if gaps:
            between = Tensor(UINT8, (kept,), gaps, UINT8)
            self._keep(name, between, between)

    def _keep(self, name: str, buffer: Tensor, user: Tensor) -> None:
        """Store a buffer in the state's own file, labelled with its user's dtype and shape where those fit."""
        dtype = user.dtype
        if not dtype.safetensors or dtype == FLOAT4_PAIR or buffer.nbytes % dtype.size:
            dtype = UINT8
        shape = user.shape if user.numel * dtype.size == buffer.nbytes else (buffer.nbytes // dtype.size,)
        self._declared[name], self._contents[name] = zeros(dtype, shape), buffer


def _part(where: str, name: str, start: int, length: int) -> dict[str, Any]:
    return {"in": where, "tensor": name, "start": start, "length": length}


class _Relabelled(SafetensorsFile):
    """Declares each tensor with one dtype and shape, and fills it with the same number of bytes from another."""

    def __init__(self, name: str, declared: dict[str, Tensor], contents: dict[str, Tensor]) -> None:
        super().__init__(name, declared)
        self._contents = contents

    def placements(self) -> Iterable[Placement]:
        return (place._replace(tensor=self._contents[place.name]) for place in super().placements())
