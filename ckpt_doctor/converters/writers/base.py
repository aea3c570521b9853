"""Output files, laid out before any weight is read."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.dtypes import UINT8
from ckpt_doctor.core.tensors.recipes import Tensor


class Placement(NamedTuple):
    """A tensor's values go, row-major and little-endian, to `offset` of the file. `name` is for messages."""

    name: str
    tensor: Tensor | Computed
    offset: int


class OutputFile(ABC):
    """A file whose size, and the place of each tensor in it, are known before it is written."""

    name: str
    """Relative to the output folder."""
    size: int
    needs_crcs = False
    """Whether the stream is to call `add_crc` for all that it writes, which saves reading the file back."""

    def add_crc(self, offset: int, length: int, crc: int) -> None:  # noqa: B027
        """Take the CRC of bytes that the stream wrote. They come in any order."""

    def placements(self) -> Iterable[Placement]:
        """The tensors that the stream is to fill in."""
        return ()

    @abstractmethod
    def finish(self, path: Path) -> None:
        """Write everything else. The file already has its size and its tensors."""


class SmallFile(OutputFile):
    """A file whose content is in memory."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size, self.data = name, len(data), data

    @classmethod
    def of_json(cls, name: str, content: Any) -> "SmallFile":
        return cls(name, f"{json.dumps(content, indent=2)}\n".encode())

    def finish(self, path: Path) -> None:
        path.write_bytes(self.data)


class DeferredFile(OutputFile):
    """A small file whose content is made only once it is needed, so that a mere plan costs nothing."""

    def __init__(self, name: str, make: Callable[[], bytes]) -> None:
        self.name, self._make = name, cache(make)

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self._make())

    def finish(self, path: Path) -> None:
        path.write_bytes(self._make())


class CopiedFile(OutputFile):
    """A copy of an input file, streamed like a tensor of bytes."""

    def __init__(self, name: str, source: Source) -> None:
        self.name, self.size, self._source = name, source.size, source

    def placements(self) -> Iterable[Placement]:
        whole = Storage(self._source, 0, self.size, self._source.name)
        return [Placement(self.name, Tensor.filling(whole, UINT8, (self.size,)), 0)]

    def finish(self, path: Path) -> None:
        if not self.size:
            self._source.read(0, 0)  # A dangling link is listed as empty, and fails only when opened.
