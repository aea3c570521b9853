"""Cures for safetensors files and Hub shards: truncated, missing-format and bad-index."""

from typing import Any

from ckpt_doctor.analyzer.checks.format_entry import check_format_entry
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.sharding import index_file
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.index_name import index_name_for
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.hub_shards import load_index
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.reading import ignoring_damage, require_read

Shards = dict[str, dict[str, Tensor]]
"""The tensors of each shard, by file name."""


def is_at_worst_cut(file: File) -> bool:
    """Whether a file has no error but that it ends early."""
    return all(finding.code == Code.TRUNCATED for finding in file.errors)


def salvage_action(kept: int) -> str:
    return f"keep the {counted(kept, 'tensor that is', 'tensors that are')} complete"


def cure_safetensors(job: RepairJob, folder: Folder, file: File) -> Cure | None:
    """Keep the complete tensors of a cut file, or add the format entry that a model's file lacks."""
    if not file.root or not is_at_worst_cut(file):
        return None
    whole = {name: tensor for name, tensor in file.root.items() if tensor.is_whole}
    if not whole:
        job.remarks.append(f"No tensor survives in {file.path}.")
        return None
    if file.errors:
        code, action = Code.TRUNCATED, salvage_action(len(whole))
    elif any(check_format_entry(file)):
        code, action = Code.MISSING_FORMAT, 'add "format": "pt" to its metadata'
    else:
        return None
    output = SafetensorsFile(file.source.name, whole, file.metadata)
    return Cure(code, folder, file.path, action, [output], loses=[name for name in file.root if name not in whole])


def index_name(candidate: Candidate) -> str:
    """The name that the index of some shards has or should have. Empty if no loader would look for one."""
    for name in candidate.sources:
        if names.HUB_INDEX.fullmatch(name):
            return name
    name = index_name_for(next(iter(candidate.sources)))
    return name if names.HUB_INDEX.fullmatch(name) else ""


def cure_index(job: RepairJob, candidate: Candidate, name: str) -> Cure | None:
    """Rebuild an index from its shards, or set it aside if one file has taken their place."""
    folder = candidate.folders[0]
    old = _read_index(candidate.sources.get(name))
    old_map = old["weight_map"] if isinstance(old.get("weight_map"), dict) else {}
    old_shards = sorted({file for file in old_map.values() if isinstance(file, str)})
    errors = job.errors_at(map(folder.join, [name, *candidate.sources, *old_shards]))
    code = errors[0].code if errors else Code.BAD_INDEX
    if unsharded := _tensors(job, folder.files.get(names.unsharded_name(name) or "")):
        if list(candidate.sources) != [name] or not unsharded.keys() >= old_map.keys():
            return None
        action = "set it aside: its shards are gone, and one file has every tensor"
        return Cure(code, folder, folder.join(name), action, removes=[name])

    described = _only_complete_series(job, candidate)
    # An index that names shards of another series may be the newer of the two, with its download not ended.
    if described is None or any(file in folder.files and file not in described for file in old_shards):
        return None
    shards = {file: {key: t for key, t in shard.items() if t.is_whole} for file, shard in described.items()}
    true_map = {key: file for file, shard in shards.items() for key in shard}
    is_right_already = bool(old) and true_map == old_map and not load_index(candidate.sources[name]).errors
    if is_right_already or not all(shards.values()):
        return None
    action = f"rebuild it from the {counted(len(shards), 'shard')}, which hold {counted(len(true_map), 'tensor')}"
    lost = sorted(set(old_map).union(*described.values()) - true_map.keys())
    return Cure(code, folder, folder.join(name), action, [index_file(name, shards)], loses=lost)


def _read_index(source: Source | None) -> dict[str, Any]:
    """What an index holds. Empty if it is absent or damaged."""
    if source is not None:
        with ignoring_damage():
            return read_json_object(source, Code.BAD_INDEX, "")
    return {}


def _tensors(job: RepairJob, source: Source | None) -> dict[str, Tensor] | None:
    """The tensors of a file. None unless it is there, at worst cut short, and a plain state dict."""
    if source is None:
        return None
    file = job.files.load(source)
    require_read(file.errors)
    if not is_at_worst_cut(file) or not isinstance(file.root, dict):
        return None
    is_state_dict = all(isinstance(key, str) and isinstance(value, Tensor) for key, value in file.root.items())
    return file.root if is_state_dict else None


def _only_complete_series(job: RepairJob, candidate: Candidate) -> Shards | None:
    """The shards 1 to N of N, if exactly one such series is there and no tensor is in two of its shards."""
    by_count: dict[int, Shards] = {}
    for name, source in candidate.sources.items():
        shard = names.HUB_SHARD.fullmatch(name)
        tensors = _tensors(job, source) if shard else None
        if shard and tensors is not None:
            by_count.setdefault(int(shard["count"]), {})[name] = tensors
    complete = [shards for count, shards in by_count.items() if len(shards) == count]
    if len(complete) != 1:
        return None
    keys = [key for tensors in complete[0].values() for key in tensors]
    return complete[0] if len(keys) == len(set(keys)) else None
