"""Cures for safetensors files and Hub shards: truncated, missing-format and bad-index."""

from contextlib import suppress
from typing import Any

from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.sharding import index_file
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.repairs.cure import Cure, RepairJob

Shards = dict[str, dict[str, Tensor]]


def cure_safetensors(case: RepairJob, folder: Folder, file: File) -> Cure | None:
    if not file.root or any(finding.code != Code.TRUNCATED for finding in file.errors):
        return None
    whole = {name: tensor for name, tensor in file.root.items() if tensor.is_whole}
    if not whole:
        case.remarks.append(f"No tensor survives in {file.path}.")
        return None
    if not file.errors and "format" in file.metadata:
        return None
    writes = [SafetensorsFile(file.source.name, whole, file.metadata)]
    if file.errors:
        action = f"keep the {counted(len(whole), 'tensor')} that {'is' if len(whole) == 1 else 'are'} complete"
        return Cure(
            Code.TRUNCATED, folder, file.path, action, [*writes], loses=[n for n in file.root if n not in whole]
        )
    return Cure(Code.MISSING_FORMAT, folder, file.path, 'add "format": "pt" to its metadata', [*writes])


def cure_index(case: RepairJob, candidate: Candidate, name: str) -> Cure | None:
    """Only from one complete series of shards, and never so that a tensor which the old index lists goes unnoticed."""
    folder = candidate.folders[0]
    path, old = folder.join(name), _read_index(candidate.sources.get(name))
    old_map = old["weight_map"] if isinstance(old.get("weight_map"), dict) else {}
    series = _complete_series(case, candidate)
    single = _tensors(case, folder.files.get((names.group_of(name) or ("", ""))[1]))
    if single and name in candidate.sources and len(candidate.sources) == 1 and single.keys() >= old_map.keys():
        action = "set it aside: its shards are gone, and one file has every tensor"
        return Cure(Code.BAD_INDEX, folder, path, action, removes=[name])
    if len(series) != 1 or single:
        return None
    described = [key for shard in series[0].values() for key in shard]
    shards = {file: {key: t for key, t in shard.items() if t.is_whole} for file, shard in series[0].items()}
    true_map = {key: file for file, shard in shards.items() for key in shard}
    if len(described) != len(set(described)) or (true_map == old_map and isinstance(old.get("metadata"), dict)):
        return None
    # An index that names shards of another series may be the newer of the two, with its download not ended.
    named = {file for file in old_map.values() if isinstance(file, str)}
    if not (named & folder.files.keys()) <= shards.keys() or not all(shards.values()):
        return None
    action = f"rebuild it from the {counted(len(shards), 'shard')}, which hold {counted(len(true_map), 'tensor')}"
    lost = sorted({*old_map, *described} - true_map.keys())
    return Cure(Code.BAD_INDEX, folder, path, action, [index_file(name, shards)], loses=lost)


def index_name(candidate: Candidate) -> str:
    """Empty for shards that no loader would look for an index of."""
    if present := next(filter(names.HUB_INDEX.fullmatch, candidate.sources), ""):
        return present
    shard = next(filter(None, map(names.HUB_SHARD.fullmatch, candidate.sources)))
    if shard["suffix"] not in (".safetensors", ".bin"):
        return ""
    stem, dot, variant = shard["stem"].partition(".")
    return f"{stem}{shard['suffix']}.index{dot}{variant}.json"


def _read_index(source: Source | None) -> dict[str, Any]:
    with suppress(CheckpointError):
        return read_json_object(source, Code.BAD_INDEX, "") if source else {}
    return {}


def _tensors(case: RepairJob, source: Source | None) -> dict[str, Tensor] | None:
    """None unless the file is there, at worst cut short, and a plain state dict."""
    file = case.files.load(source) if source else None
    if file is None or any(f.code != Code.TRUNCATED for f in file.errors) or not isinstance(file.root, dict):
        return None
    return file.root if all(isinstance(k, str) and isinstance(v, Tensor) for k, v in file.root.items()) else None


def _complete_series(case: RepairJob, candidate: Candidate) -> list[Shards]:
    by_count: dict[int, Shards] = {}
    for name, source in candidate.sources.items():
        shard = names.HUB_SHARD.fullmatch(name)
        if shard and (tensors := _tensors(case, source)) is not None:
            by_count.setdefault(int(shard["count"]), {})[name] = tensors
    return [shards for count, shards in by_count.items() if len(shards) == count]
