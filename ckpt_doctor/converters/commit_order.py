"""In which order a model's files replace an earlier output, and which old files must go."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ckpt_doctor.converters.plan import CommitOrder, Stale
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.io.folders import LocalFolder
from ckpt_doctor.core.io.sources import LocalFile
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.layouts.hub_shards import load_index
from ckpt_doctor.loaders.saved_state.reader import MANIFEST, STATE, TENSORS_SUFFIX, TREE_SUFFIX, read_manifest

_MANIFEST = f"{STATE}/{MANIFEST}"
_ENTRY_POINTS = (_MANIFEST, LATEST, names.TRAINER_STATE, names.ADAPTER_CONFIG, "config.json")
"""What makes a folder look like an archive, a checkpoint or a model. These go first and come back last."""
# Whole, a shard or an index, with or without a variant such as fp16.
_MODEL_WEIGHTS = re.compile(
    r"(?P<stem>model|pytorch_model|adapter_model|diffusion_pytorch_model)(?:\.\w+)?(?:-[0-9]+-of-[0-9]+)?(?:\.\w+)?"
    r"\.(?:safetensors|bin)(?:\.index(?:\.\w+)?\.json)?"
)
_RIVAL_STEMS = {
    "model": ("model", "pytorch_model", "adapter_model"),
    "pytorch_model": ("model", "pytorch_model", "adapter_model"),
    "adapter_model": ("adapter_model",),  # A whole model beside an adapter may well be its base.
    "diffusion_pytorch_model": ("diffusion_pytorch_model",),
}


def model_order(outputs: Sequence[OutputFile], weights: str) -> CommitOrder:
    """The old files that describe the weights go, then the weights change, then the new such files come.

    So a kill never leaves weights under the config or the step of other weights. `weights` is the name that they are
    loaded by, such as model.safetensors, whether they are sharded or not. It is empty if the output has none.
    """
    written = [output.name for output in outputs]
    described_by = [name for name in written if not _is_form_of(weights, name) and name not in _ENTRY_POINTS]
    described_by += [name for name in _ENTRY_POINTS if name in written]
    index = _index_of(weights)
    last = [name for name in (weights, index) if name in written] + described_by
    return CommitOrder(last, partial(_find_stale, weights, index in written, described_by))


def whole_models_in(folder: Path) -> list[str]:
    """The weight files in a folder that `from_pretrained` would put an adapter on."""
    return _weights_in(os.listdir(folder), ("model", "pytorch_model")) if folder.is_dir() else []


def _index_of(weights: str) -> str:
    return f"{weights}.index.json"


def _is_form_of(weights: str, name: str) -> bool:
    """Whether a file is these weights whole, one of their shards or their index."""
    return name == weights or names.unsharded_name(name) == weights


def _find_stale(weights: str, is_sharded: bool, described_by: list[str], folder: Path) -> Stale:
    present = os.listdir(folder)
    old_weights = _old_weights(folder, present, weights)
    before = [name for name in reversed(described_by) if os.path.lexists(folder / name)] + _old_state(folder)
    if is_sharded:
        # One old file wins over new shards. It can stay loadable to the end only if nothing would mislabel it.
        before += [name for name in old_weights if name != weights or described_by]
    rivals = [name for name in _rivals(present, weights) if name not in old_weights and name not in described_by]
    return Stale(list(dict.fromkeys(before)), old_weights, rivals)


def _old_weights(folder: Path, present: list[str], weights: str) -> list[str]:
    """The earlier weights of this name, whole or sharded. The index comes first, so that no mixture loads."""
    if not weights:
        return []
    index = _index_of(weights)
    weight_map = load_index(LocalFile.at(str(folder / index))).root if index in present else None
    if weight_map:
        shards = set(weight_map.values())
    else:  # Shards without an index are left by a run that was killed while it committed.
        shards = {name for name in present if names.unsharded_name(name) == weights}
    old_shards = sorted(name for name in shards.intersection(present) if name.endswith(Path(weights).suffix))
    return [name for name in (index, weights) if name in present] + old_shards


def _rivals(present: list[str], weights: str) -> list[str]:
    """What `from_pretrained` may open instead of these weights or on top: the other format, a variant, an adapter."""
    if not names.MODEL_FILE.fullmatch(weights):
        return []
    stem = Path(weights).stem
    rivals = _weights_in(present, _RIVAL_STEMS[stem])
    if stem in ("model", "pytorch_model") and names.ADAPTER_CONFIG in present:
        rivals.insert(0, names.ADAPTER_CONFIG)
    return rivals


def _weights_in(present: list[str], stems: Sequence[str]) -> list[str]:
    """The weight files with one of these stems, indexes first."""
    matches = (match for match in map(_MODEL_WEIGHTS.fullmatch, present) if match)
    found = [match.string for match in matches if match["stem"] in stems]
    return sorted(found, key=lambda name: (not name.endswith(".json"), name))


def _old_state(folder: Path) -> list[str]:
    """An earlier `--with-state`, manifest first. It refers to the bytes of the weights that are being replaced."""
    if not (folder / _MANIFEST).exists() or not read_manifest(LocalFolder(str(folder))):
        return []
    parts = (path for suffix in (TREE_SUFFIX, TENSORS_SUFFIX) for path in (folder / STATE).rglob(f"*{suffix}"))
    return [_MANIFEST, *(str(path.relative_to(folder)) for path in parts)]
