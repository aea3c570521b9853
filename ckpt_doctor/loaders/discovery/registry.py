"""The layouts: the ways in which files join into one set of tensors. A new one is one module and one row here."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.megatron import has_rank_folders


@dataclass(frozen=True, eq=False)
class Layout:
    """How the files of a layout are recognised, and what the other layers may assume of it."""

    name: str
    loader: str
    """The module under `loaders.layouts` with its `load` and `check`. It is imported only when it is needed."""
    group: Callable[[str], str | None] = lambda _: None
    """For the name of one of its files, the key that all files of one set share. None for any other name."""
    gather: Callable[[Folder], dict[str, Source] | None] = lambda _: None
    """For a layout that spans subfolders: its files under a folder by relative name, or None if it is not there."""
    has_ranks: bool = False
    """Several processes wrote it. Such a save is preferred to a model file that lies beside it."""
    has_tags: bool = False
    """It lies in a tag folder, which a `latest` file one level up names."""
    is_one_tree: bool = False
    """Its files make sense only together, so they are loaded and listed as one value."""
    is_named_by_folder: bool = False
    """Its files are named alike whatever they hold, so the folder's name tells a model from an optimizer."""
    holds_weights: bool = True
    spans_nodes: bool = False
    """Its files may be spread over the local disks of several nodes."""
    on_first_node: str = ""
    """A pattern for the names that only rank 0's node has."""
    on_every_node: str = ""
    """A pattern for the names that each node writes for itself, with bytes that may differ."""


def _one_set(*patterns: re.Pattern[str]) -> Callable[[str], str | None]:
    """The `group` of a layout whose files in one folder all belong together."""
    return lambda name: "" if any(pattern.fullmatch(name) for pattern in patterns) else None


def _dtensor_set(name: str) -> str | None:
    match = names.DTENSOR_RANK.fullmatch(name)
    return match["what"] if match else None


def _partial_set(name: str) -> str | None:
    match = names.PARTIAL_SHARD.fullmatch(name)
    return match["stem"] if match else None


def is_universal(folder: Folder) -> bool:
    """Whether it is the folder that DeepSpeed's ds_to_universal.py wrote."""
    zero = folder.folders.get("zero")
    if zero is None:
        return False
    return "optimizer_state.pt" in zero.files or any("fp32.pt" in child.files for child in zero.folders.values())


def _universal_files(folder: Folder) -> dict[str, Source] | None:
    return dict(_torch_files_under(folder, depth=3)) if is_universal(folder) else None


def _megatron_files(folder: Folder) -> dict[str, Source] | None:
    return dict(_torch_files_under(folder, depth=3)) if has_rank_folders(folder) else None


def _torch_files_under(folder: Folder, depth: int) -> Iterator[tuple[str, Source]]:
    for name, file in folder.files.items():
        if name.endswith(".pt") and not names.is_ignored_file(name):
            yield name, file
    if depth:
        for name, child in folder.folders.items():
            yield from ((f"{name}/{inner}", file) for inner, file in _torch_files_under(child, depth - 1))


SINGLE_FILE = Layout("file", "single")
TRAINER_STATE = Layout("trainer-state", "trainer_state", is_one_tree=True, holds_weights=False)
HUB_SHARDS = Layout("hub-shards", "hub_shards", names.unsharded_name, is_one_tree=True, spans_nodes=True)
DEEPSPEED = Layout(
    "deepspeed",
    "deepspeed.load",
    _one_set(names.ZERO_OPTIMIZER, names.ZERO_MODEL, names.EXPERT, names.EXPERT_OPTIMIZER, names.PIPELINE_LAYER),
    has_ranks=True,
    has_tags=True,
    spans_nodes=True,
    on_first_node=r"(?:bf16_)?zero_pp_rank_0_mp_rank_00_.*",
    on_every_node=r".*_model_states\.pt",
)
DCP = Layout(
    "dcp",
    "dcp.load",
    _one_set(names.DCP_FILE),
    has_ranks=True,
    is_one_tree=True,
    is_named_by_folder=True,
    spans_nodes=True,
    on_first_node=r"\.metadata",
)
UNIVERSAL = Layout("universal", "sliced.universal", gather=_universal_files, has_ranks=True, has_tags=True)
LAYOUTS = (
    DEEPSPEED,
    DCP,
    Layout("dtensor-ranks", "dtensor.load", _dtensor_set, has_ranks=True, spans_nodes=True, on_first_node=r".*_0\.pt"),
    Layout(
        "partial-safetensors",
        "sliced.partial",
        _partial_set,
        has_ranks=True,
        spans_nodes=True,
        on_first_node=r"shard-0*1-.*",
    ),
    HUB_SHARDS,
    Layout("llama-slices", "sliced.llama", _one_set(names.LLAMA_SLICE)),
    UNIVERSAL,
    Layout("megatron", "megatron.ranks", gather=_megatron_files, has_ranks=True),
    TRAINER_STATE,
    SINGLE_FILE,
)
"""The first that recognises a name or a folder gets it."""


class FileSet(NamedTuple):
    """Equal for the files of one folder that belong together."""

    layout: Layout
    key: str


def set_of(name: str) -> FileSet | None:
    """The set that a file belongs to, going by its name. None for a file that stands alone."""
    for layout in LAYOUTS:
        key = layout.group(name)
        if key is not None:
            return FileSet(layout, key)
    return None


def layout_of(name: str) -> Layout:
    """The layout that a file belongs to, going by its name."""
    found = set_of(name)
    return found.layout if found else SINGLE_FILE
