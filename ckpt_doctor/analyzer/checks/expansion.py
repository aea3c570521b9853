"""A small file must not make us read or write without end, through zero strides or a zip bomb."""

from collections.abc import Iterable

from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.core.text import human_bytes
from ckpt_doctor.loaders.formats.file import File

_ALWAYS_HARMLESS = 16_000_000


def require_proportionate(size: int, files: Iterable[File], path: str) -> None:
    stored = sum(file.source.size for file in files)
    if size > max(_ALWAYS_HARMLESS, stored * limit("expansion")):
        raise over_limit("expansion", path, f"{human_bytes(stored)} on disk stand for {human_bytes(size)} of values")
