"""Megatron's `--save` folder: its iterations, the files that name the one to load, and what lies beside them."""

import json
import re

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.values.numbers import as_count, as_number
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object

TRACKER = "latest_checkpointed_iteration.txt"
PROGRESS = "train_state.pt"
LATEST_PROGRESS = "latest_train_state.pt"
"""A copy of an iteration's `PROGRESS`. Where there is one, release 0.21 goes by it and does not read the text."""
BACKENDS = "metadata.json"
"""It marks a folder as `torch_dist`, and is written last."""
COMMON = "common.pt"
"""Up to release 0.18, all of a `torch_dist` save that is not sharded, such as the args."""
ITERATION = regex(r"iter_[0-9]{7,18}|release")
_LONGEST_TRACKER = 1024
_VERL_SHARDS = "dist_ckpt"
_VERL_CONFIG = "huggingface"


def has_rank_folders(folder: Folder) -> bool:
    return any(
        names.MEGATRON_FOLDER.fullmatch(name) and any(map(names.MEGATRON_FILE.fullmatch, child.files))
        for name, child in folder.folders.items()
    )


def is_megatron_save(folder: Folder) -> bool:
    """Whether Megatron wrote the folder, in either format. The save may have been cut off."""
    try:
        if not any(map(names.DCP_FILE.fullmatch, folder.files)):
            return has_rank_folders(folder)
        if COMMON in folder.files or (folder.name != "release" and ITERATION.fullmatch(folder.name)):
            return True
        return BACKENDS in folder.files and "sharded_backend" in read_json_object(
            folder.files[BACKENDS], Code.CORRUPT, ""
        )
    except CheckpointError:
        return False  # The survey reports a folder that cannot be listed.


def iterations_in(folder: Folder) -> list[str]:
    """The names of Megatron's saves directly inside, the oldest first."""
    found = [name for name, child in folder.folders.items() if ITERATION.fullmatch(name) and is_megatron_save(child)]
    return sorted(found, key=lambda name: name != "release")


def read_trackers(folder: Folder) -> dict[str, str]:
    """The folder that each tracker names, by the tracker's name. The one that Megatron follows comes first."""
    trackers = {}
    if LATEST_PROGRESS in folder.files and (named := named_in_progress(folder.files[LATEST_PROGRESS])):
        trackers[LATEST_PROGRESS] = named
    if TRACKER in folder.files:
        trackers[TRACKER] = _named_in_text(folder.files[TRACKER])
    return trackers


def named_in_progress(source: Source) -> str | None:
    """None if the file is damaged, which a scan reports as it does of any file."""
    file = FileCache().load(source)
    if any(finding.is_about_access for finding in file.errors):
        file.require_intact()
    if file.errors or not isinstance(file.root, dict):
        return None
    if as_number(file.root.get("release")):
        return "release"
    step = as_count(file.root.get("step"))
    return None if step is None else f"iter_{step:07d}"


def _named_in_text(source: Source) -> str:
    """Empty if it holds no iteration."""
    data = source.read(0, min(source.size, _LONGEST_TRACKER))
    text = data.decode(json.detect_encoding(data), "replace").strip()
    if re.fullmatch("[0-9]{1,18}", text):
        return f"iter_{int(text):07d}"
    return text if text == "release" else ""


def tracker_text(iteration: str) -> str:
    """What the tracker holds to point to the folder of this name."""
    return iteration if iteration == "release" else str(int(iteration.removeprefix("iter_")))


def is_bookkeeping(name: str, folder: Folder) -> bool:
    """Whether a file in this folder is training state, though elsewhere a file of its name may hold weights."""
    if folder.name == _VERL_SHARDS and folder.parent is not None and folder.parent.name in ("optimizer", "extra"):
        return True
    return name == LATEST_PROGRESS or (name in (COMMON, PROGRESS) and is_megatron_save(folder))


def describing_folders(folder: Folder) -> list[Folder]:
    """The folders with a save's config and tokenizer: its own, Megatron's `tokenizer`, and verl's `huggingface`."""
    found = [folder, folder.folders.get("tokenizer"), folder.folders.get(_VERL_CONFIG)]
    above = folder.parent if folder.name == _VERL_SHARDS else None
    if above is not None:
        found.append(above.folders.get(_VERL_CONFIG))
        if above.name == "model" and above.parent is not None:
            found.append(above.parent.folders.get(_VERL_CONFIG))
    return [each for each in found if each is not None]
