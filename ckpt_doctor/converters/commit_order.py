"""In which order a model's files replace an earlier output, and which old files must go."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

from ckpt_doctor.converters.description import is_describing
from ckpt_doctor.converters.model_files import ModelFile, index_name, model_file
from ckpt_doctor.converters.plan import CommitOrder, Stale
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.io.folders import LocalFolder
from ckpt_doctor.core.io.sources import LocalFile
from ckpt_doctor.frameworks.libraries.diffusers import MODEL_INDEX
from ckpt_doctor.frameworks.libraries.peft import PEFT
from ckpt_doctor.frameworks.libraries.sentence_transformers import MODULES
from ckpt_doctor.frameworks.libraries.transformers import TRANSFORMERS
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.names import CONFIG
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.layouts.hub_shards import load_index
from ckpt_doctor.loaders.saved_state.reader import MANIFEST, STATE, TENSORS_SUFFIX, TREE_SUFFIX, read_manifest

_MANIFEST = f"{STATE}/{MANIFEST}"
_ENTRY_POINTS = (_MANIFEST, LATEST, names.TRAINER_STATE, PEFT.config, CONFIG, MODULES, MODEL_INDEX)
"""What makes a folder look like an archive, a checkpoint or a model. These go first and come back last."""


def model_order(outputs: Sequence[OutputFile], *weights: str) -> CommitOrder:
    """The old files that describe the weights go, then the weights change, then the new such files come.

    So a kill never leaves weights under the config or the step of other weights. `weights` are the names that they are
    loaded by, such as model.safetensors or unet/diffusion_pytorch_model.safetensors, whether they are sharded or not.
    """
    written = [output.name for output in outputs]
    indexes = {name: _beside(name, index_name(Path(name).name)) for name in weights if name}
    forms = {name for name in written if _beside(name, names.unsharded_name(Path(name).name) or "") in indexes}
    described_by = [name for name in written if name not in (*forms, *weights, *_ENTRY_POINTS)]
    described_by += [name for name in _ENTRY_POINTS if name in written]
    last = [name for pair in indexes.items() for name in pair if name in written] + described_by
    is_sharded = {name: index in written for name, index in indexes.items()}
    return CommitOrder(last, partial(_find_stale, is_sharded, described_by))


def whole_models_in(folder: Path) -> list[str]:
    """The weight files in a folder that `from_pretrained` would put an adapter on."""
    return [name for name, file in _model_files_in(folder).items() if file.library is TRANSFORMERS]


def rivals_of(weights: Path) -> list[str]:
    """The files beside these weights that a plain `from_pretrained` would open in their place, or put on top."""
    own = model_file(weights.name)
    if own is None or own.name != weights.name:
        return []
    present = _model_files_in(weights.parent)
    rivals = []
    if own.format == "torch":
        rivals += [name for name, file in present.items() if file == own._replace(format="safetensors")]
    if own.library is TRANSFORMERS and not own.variant and os.path.lexists(weights.with_name(PEFT.config)):
        rivals += [PEFT.config, *(name for name, file in present.items() if file.is_adapter and not file.variant)]
    return rivals


def _beside(path: str, name: str) -> str:
    folder, slash, _ = path.rpartition("/")
    return f"{folder}{slash}{name}"


def _find_stale(is_sharded: Mapping[str, bool], described_by: list[str], folder: Path) -> Stale:
    before = [name for name in reversed(described_by) if os.path.lexists(folder / name)] + _old_state(folder)
    parts = [Stale(before)]
    parts += [_stale_weights(name, folder, is_sharded[name], described_by) for name in is_sharded]
    joined = {each.name: [name for part in parts for name in getattr(part, each.name)] for each in fields(Stale)}
    replaced = {*joined["before"], *joined["after"], *is_sharded}
    for kind in ("rivals", "older_weights", "older_descriptions"):
        joined[kind] = [name for name in joined[kind] if name not in replaced]
        replaced.update(joined[kind])
    return Stale(**{kind: list(dict.fromkeys(found)) for kind, found in joined.items()})


def _stale_weights(weights: str, folder: Path, is_sharded: bool, described_by: list[str]) -> Stale:
    """What one set of weights finds in its own folder."""
    path = folder / weights
    present = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []
    old_weights = _old_weights(path, present)
    before = []
    if is_sharded:
        # One old file wins over new shards. It can stay loadable to the end only if nothing would mislabel it.
        before = [name for name in old_weights if name != path.name or described_by]
    own, rivals = model_file(path.name), rivals_of(path)
    older = [name for name, file in _model_files_in(path.parent).items() if own and file.library is own.library]
    descriptions = list(filter(is_describing, present)) if old_weights or rivals else []
    return Stale(
        *([_beside(weights, name) for name in each] for each in (before, old_weights, rivals, older, descriptions))
    )


def _old_weights(path: Path, present: list[str]) -> list[str]:
    """The earlier weights of this name, whole or sharded. The index comes first, so that no mixture loads."""
    index = index_name(path.name)
    weight_map = load_index(LocalFile.at(str(path.with_name(index)))).root if index in present else None
    if weight_map:
        shards = set(weight_map.values())
    else:  # Shards without an index are left by a run that was killed while it committed.
        shards = {name for name in present if names.unsharded_name(name) == path.name}
    old_shards = sorted(name for name in shards.intersection(present) if name.endswith(path.suffix))
    return [name for name in (index, path.name) if name in present] + old_shards


def _model_files_in(folder: Path) -> dict[str, ModelFile]:
    """The files in a folder that a library knows as weights, indexes first."""
    present = sorted(os.listdir(folder), key=lambda name: (not name.endswith(".json"), name)) if folder.is_dir() else []
    return {name: file for name in present if (file := model_file(name))}


def _old_state(folder: Path) -> list[str]:
    """An earlier `--with-state`, manifest first. It refers to the bytes of the weights that are being replaced."""
    if not (folder / _MANIFEST).exists() or not read_manifest(LocalFolder(str(folder))):
        return []
    parts = (path for suffix in (TREE_SUFFIX, TENSORS_SUFFIX) for path in (folder / STATE).rglob(f"*{suffix}"))
    return [_MANIFEST, *(str(path.relative_to(folder)) for path in parts)]
