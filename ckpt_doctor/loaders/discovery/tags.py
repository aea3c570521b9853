"""DeepSpeed's tag folders, and the file `latest` that names the one to load."""

import json
from typing import NamedTuple

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.datasets import layouts_in
from ckpt_doctor.loaders.discovery.registry import is_universal

LATEST = "latest"
LATEST_UNIVERSAL = "latest_universal"
"""What DeepSpeed reads in place of `latest` with `load_universal`."""
_LONGEST = 1024


class Latest(NamedTuple):
    """What a `latest` file says."""

    named: str
    """The tag that DeepSpeed will look for. It takes a byte order mark for part of the name."""
    meant: str
    """The tag that a person sees in an editor."""


def read_latest(folder: Folder, name: str = LATEST) -> Latest | None:
    """None if the folder has no such file."""
    source = folder.files.get(name)
    if source is None:
        return None
    data = source.read(0, min(source.size, _LONGEST))
    named, meant = (data.decode(encoding, "replace") for encoding in ("utf-8", json.detect_encoding(data)))
    return Latest(named.strip().rstrip("/"), meant.strip().rstrip("/"))


def tags_in(folder: Folder) -> dict[str, Folder]:
    """The folders directly inside that hold DeepSpeed's files and that `latest` can name, in natural order."""
    return {name: child for name, child in folder.folders.items() if is_tag(child) and not is_universal(child)}


def is_tag(folder: Folder) -> bool:
    """Whether DeepSpeed's files lie directly in the folder."""
    if names.is_ignored_folder(folder.name):
        return False
    try:
        return any(layout.has_tags for layout in layouts_in(folder))
    except CheckpointError:
        return False  # Such as lost+found. The survey reports a folder that cannot be listed.
