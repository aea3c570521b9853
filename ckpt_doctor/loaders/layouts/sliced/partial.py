"""The files that DCP's Hugging Face writer leaves with `save_distributed`: `shard-R-model-F-of-N.safetensors`.

Each has one rank's parts of some tensors, with their offsets. Neither the whole shapes nor the number of ranks is
recorded, so a tensor is as large as its parts make it, and a lost last rank leaves a smaller model that looks whole.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal, warning
from ckpt_doctor.core.help import FETCH_FROM_NODE, SAME_SAVE, Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.coverage import Chunk, FaultKind, coverage_fault
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape, Tensor, is_shape
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.sliced.joining import pieces_of, require_alike
from ckpt_doctor.loaders.layouts.weights import Weights

_OFFSETS = "DCP_SHARDING_INFO"
_MOST_FILES = 100_000
_FEEDS = (
    ("up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("q_proj", "o_proj"),
    ("q_proj", "out_proj"),
    ("mlp.c_fc", "mlp.c_proj"),
    ("dense_h_to_4h", "dense_4h_to_h"),
    ("fc1", "fc2"),
    ("intermediate.dense", "output.dense"),
    ("feed_forward.w1", "feed_forward.w2"),
    ("post_attention_layernorm", "mlp.up_proj"),
    ("post_attention_layernorm", "mlp.gate_up_proj"),
)
"""Modules of one layer. The first has at least as many rows as the second has columns."""


class _Part(NamedTuple):
    path: str
    origin: Shape
    tensor: Tensor


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    members = files.load_all(candidate.sources.values())
    matches = [match for name in candidate.sources if (match := names.PARTIAL_SHARD.fullmatch(name))]
    ranks = len({match["rank"] for match in matches})
    folders = [each for folder in candidate.folders for each in _model_folders(folder)]
    title = f"partial safetensors, {counted(ranks, 'rank')}"
    checkpoint = Checkpoint(candidate.path, "hub-shards", title, members, folders, world_size=ranks)
    if damage := [finding for file in members for finding in file.errors]:
        return checkpoint.adding(faults=damage)
    try:
        _require_one_series(matches, members)
        gap = _gap_in_numbers(matches, candidate.path)
        tensors = {name: _joined(name, parts, candidate.path, gap) for name, parts in _parts_by_name(members).items()}
        if reason := _too_few_rows(tensors):
            raise CheckpointError(gap or _lost_at_the_end(candidate.path, reason))
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)
    checkpoint = replace(checkpoint, unconfirmed=gap or _cannot_see_the_end(candidate.path, ranks))
    return checkpoint.holding(Weights(tensors).under(choice.prefix, candidate.path))


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    """Nothing is left to compare: a copied file repeats its offsets, and no file records a step."""
    return checkpoint


def slices_only(files: Sequence[File], path: str, index: File | None = None) -> Finding | None:
    """The refusal of the writer's files if they are given as whole ones, but hold one rank's parts.

    Without `save_distributed` the ranks of a sharded model overwrite each other's files, while the `total_size` in
    the index counts the bytes of all.
    """
    written = [file for file in files if _OFFSETS in file.metadata and not file.errors]
    if not written:
        return None
    message = "it holds one rank's part of each tensor under the full name"
    if names.PARTIAL_SHARD.fullmatch(path.rpartition("/")[2]):
        help = Help("join it with the other ranks' files", command("convert", path.rpartition("/")[0] or "."))
        return error(Code.UNSUPPORTED_LAYOUT, path, message, help)
    try:
        by_name = _parts_by_name(written)
    except CheckpointError as failure:
        return failure.finding
    tensors = {name: parts[0].tensor for name, parts in by_name.items()}
    is_short = len(written) == len(files) and _total_size(index) > sum(tensor.nbytes for tensor in tensors.values())
    is_placed = any(any(part.origin) for parts in by_name.values() for part in parts)
    if not (is_placed or is_short or _too_few_rows(tensors)):
        return None
    help = Help(
        "give all ranks' files their names back, such as shard-00001-model-00001-of-00001.safetensors. If the writer "
        "had no save_distributed=True, the ranks overwrote each other, and the rest is lost"
    )
    return error(Code.UNSUPPORTED_LAYOUT, path, message, help)


def _total_size(index: File | None) -> int:
    if index is None or index.errors:
        return 0
    return as_count(read_json_object(index.source, Code.BAD_INDEX, "")["metadata"].get("total_size")) or 0


def _model_folders(folder: Folder) -> list[Folder]:
    """Where the config lies. With `enable_consolidation` the parts are one folder below the model."""
    return [folder, folder.parent] if folder.name == "sharded" and folder.parent else [folder]


def _require_one_series(matches: list[re.Match[str]], files: Sequence[File]) -> None:
    for match, file in zip(matches, files, strict=True):
        if match["count"] != matches[0]["count"]:
            message = f"it and {matches[0][0]} are from different saves"
            raise refusal(Code.MIXED_SHARDS, file.path, message, "move the files of the earlier save away")


def _gap_in_numbers(matches: list[re.Match[str]], folder: str) -> Finding | None:
    """The error for a rank or a file number that is skipped. Alone it is no proof, as a rank may have had no part."""
    first = matches[0]
    ranks, numbers = ({int(match[field]) for match in matches} for field in ("rank", "number"))
    skipped = [(rank, min(numbers)) for rank in range(1, min(max(ranks), _MOST_FILES)) if rank not in ranks]
    skipped += [(min(ranks), n) for n in range(1, min(int(first["count"]), _MOST_FILES) + 1) if n not in numbers]
    absent = [
        f"shard-{rank:05}-{first['stem']}-{number:05}-of-{first['count']}.safetensors" for rank, number in skipped
    ]
    if not absent:
        return None
    message = (
        f"{listed(fold_numbers(absent))} {'is' if len(absent) == 1 else 'are'} missing, with a part of the weights"
    )
    return error(Code.MISSING_FILE, f"{folder}/{absent[0]}", message, FETCH_FROM_NODE)


def _parts_by_name(files: Sequence[File]) -> dict[str, list[_Part]]:
    parts: dict[str, list[_Part]] = {}
    for file in files:
        for name, part in _parts_in(file):
            parts.setdefault(name, []).append(part)
    return parts


def _parts_in(file: File) -> Iterator[tuple[str, _Part]]:
    """The parts in the order of the model, which the record of their offsets keeps."""
    try:
        offsets = json.loads(file.metadata.get(_OFFSETS, ""))
    except (ValueError, RecursionError):
        offsets = None
    if not isinstance(offsets, dict):
        raise corrupt(file.path, f"its metadata has no readable {_OFFSETS}, which says where its parts belong")
    tensors = file.root
    for name in dict.fromkeys([*filter(tensors.__contains__, offsets), *tensors]):
        match offsets.get(name):
            case {"saved_offsets": origin} if is_shape(origin) and len(origin) == len(tensors[name].shape):
                yield name, _Part(file.path, tuple(origin), tensors[name])
            case _:
                raise corrupt(file.path, f"its {_OFFSETS} does not say where its part of {name} belongs")


def _joined(name: str, parts: list[_Part], folder: str, gap: Finding | None) -> Tensor:
    require_alike(name, [(part.path, part.tensor) for part in parts])
    first = parts[0].tensor
    # The offset of an empty part is the size of the axis, so it too tells how large the tensor is.
    ends = [[start + size for start, size in zip(part.origin, part.tensor.shape, strict=True)] for part in parts]
    shape = tuple(map(max, zip(*ends, strict=True)))
    if not is_shape(shape):
        raise corrupt(parts[-1].path, f"the offsets of {name} are too large")
    fault = coverage_fault(shape, [Chunk(part.origin, part.tensor.shape) for part in parts])
    if fault is None:
        if len(parts) == 1:
            return first
        return Tensor(
            first.dtype, shape, pieces_of(shape, [(part.origin, part.tensor) for part in parts]), first.stored
        )
    if fault.kind is FaultKind.HOLES:
        message = f"{name} {fault.text}, so a file is missing, or is from a run with another number of ranks"
        raise CheckpointError(gap or error(Code.MISSING_FILE, folder, message, FETCH_FROM_NODE))
    raise _overlap(name, parts, folder, fault.text)


def _overlap(name: str, parts: list[_Part], folder: str, text: str) -> CheckpointError:
    first_with: dict[Chunk, str] = {}
    for part in parts:
        first = first_with.setdefault(Chunk(part.origin, part.tensor.shape), part.path)
        if first != part.path and part.tensor.numel:
            message = f"it holds the same part of {name} as {first.rpartition('/')[2]}, so one is a copy of the other"
            return refusal(Code.MIXED_SHARDS, part.path, message, SAME_SAVE)
    message = f"{name} {text}, so the files are from runs with different numbers of ranks"
    return refusal(Code.MIXED_SHARDS, folder, message, "move the files of the earlier save away")


def _too_few_rows(tensors: Mapping[str, AnyTensor]) -> str | None:
    """How the shapes show that rows are lost, if they do. FSDP cuts rows, so columns keep their true number."""
    for first, second in _FEEDS:
        suffix = f"{first}.weight"
        for name, feeding in tensors.items():
            if not f".{name}".endswith(f".{suffix}"):
                continue
            other = f"{name.removesuffix(suffix)}{second}.weight"
            fed = tensors.get(other)
            if fed is None or len(fed.shape) != 2 or not (feeding.shape and feeding.dtype.is_float):
                continue
            if feeding.shape[0] < fed.shape[1]:
                return f"{name} has shape {list(feeding.shape)}, which is too small for {other} of {list(fed.shape)}"
    return None


def _lost_at_the_end(folder: str, reason: str) -> Finding:
    return error(Code.MISSING_FILE, folder, f"a file of the last rank is missing: {reason}", FETCH_FROM_NODE)


def _cannot_see_the_end(folder: str, ranks: int) -> Finding:
    message = (
        f"its files record neither shapes nor the number of ranks, and no config confirms the shapes, so the loss of "
        f"the last rank could not be seen. It has the files of {counted(ranks, 'rank')}"
    )
    help = "compare that with the run, or put the model's config.json beside the files or give it with --config"
    return warning(Code.PARTIAL_WEIGHTS, folder, message, help)
