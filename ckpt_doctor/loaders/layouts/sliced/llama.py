"""Meta's `consolidated.NN.pth`: one file for each tensor rank, with `params.json` beside them.

Nothing records how a tensor is cut, so its name has to tell. Nor does a file record its rank or how many there are,
but all slices of the queries together are as tall as the model is wide.
"""

from collections.abc import Mapping
from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.operations import concatenate
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts import single
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.flattening import flatten
from ckpt_doctor.loaders.layouts.rank_checks import check_ranks
from ckpt_doctor.loaders.layouts.sliced.joining import require_alike, require_equal
from ckpt_doctor.loaders.layouts.sliced.llama_sizes import QUERIES, count_slices
from ckpt_doctor.loaders.layouts.weights import Weights

_KIND = "llama-slices"
_PARAMS = "params.json"
_EMBEDDING = "tok_embeddings.weight"
_BY_ROWS = regex(r"(?:layers\.[0-9]+\.(?:attention\.w[qkv]|feed_forward\.w[13])|output)\.weight")
_BY_COLUMNS = regex(r"layers\.[0-9]+\.(?:attention\.wo|feed_forward\.w2)\.weight")
_REPLICATED = regex(r"(?:layers\.[0-9]+\.(?:attention|ffn)_)?norm\.weight")
_NO_WEIGHT = regex(r"(?:.*\.)?rope\.freqs")
_SAVED_AS = regex(r"consolidated\.(?P<rank>[0-9]{2})")
_DOWNLOAD = "download or copy it; each file has its own part of every matrix"


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    members = files.load_all(candidate.sources.values())
    by_rank = dict(sorted(((_rank_in(file.source.name), file) for file in members), key=lambda each: each[0]))
    params, problems = _read_params(candidate.folders)
    if list(by_rank) == [0]:
        alone = single.load_file(by_rank[0], candidate.folders, choice)
        if count_slices(single.checkpoint_of(by_rank[0], None).weights, params) in (None, 1):
            # Only a model with its params.json owns the folder. Any other file of this name lies there by chance.
            folders = candidate.folders if params else []
            return replace(alone, settings=params, model_folders=folders).adding(findings=problems)
    title = "tensor-parallel Llama checkpoint"
    checkpoint = Checkpoint(candidate.path, _KIND, title, members, candidate.folders, settings=params)
    checkpoint = checkpoint.adding(faults=[each for file in members for each in file.errors], findings=problems)
    if checkpoint.faults:
        return checkpoint
    try:
        slices = {rank: flatten(file.root, file.path).tensors for rank, file in by_rank.items()}
        _require_every_rank(by_rank, slices[min(slices)], params, candidate.path)
        weights = _joined([(by_rank[rank], tensors) for rank, tensors in slices.items()])
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)
    return replace(checkpoint, world_size=len(members)).holding(weights.under(choice.prefix, candidate.path))


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    if checkpoint.kind != _KIND:
        return single.check(checkpoint, files)
    for file in checkpoint.files:
        saved_as = _SAVED_AS.fullmatch(file.inner_name)
        if saved_as and int(saved_as["rank"]) != _rank_in(file.source.name):
            message = f"it was saved as {file.inner_name}.pth, so it is another rank's file"
            checkpoint = checkpoint.adding(faults=[error(Code.MIXED_SHARDS, file.path, message, SAME_SAVE)])
    return checkpoint if checkpoint.faults else check_ranks(checkpoint)


def _rank_in(name: str) -> int:
    return int(name.split(".")[1])


def _read_params(folders: list[Folder]) -> tuple[dict[str, Value] | None, list[Finding]]:
    """The content of params.json, or None and why not, if the file is there."""
    source = folders[0].files.get(_PARAMS) if folders else None
    if source is None:
        return None, []
    try:
        return read_json_object(source, Code.BAD_CONFIG, "download or copy it again"), []
    except CheckpointError as failure:
        return None, [failure.finding]


def _require_every_rank(
    by_rank: dict[int, File], first: Mapping[str, AnyTensor], params: Mapping[str, Value] | None, folder: str
) -> None:
    count = count_slices(first, params)
    if count is None:
        message = f"it has no {QUERIES} whose shape tells the number of slices, so it is none of Meta's Llamas"
        raise _unknown(by_rank[min(by_rank)].path, message)
    for rank, file in by_rank.items():
        if rank >= count:
            message = f"it is named as slice {rank}, but the shape of {QUERIES} leaves room for only {count}"
            raise refusal(Code.MIXED_SHARDS, file.path, message, "it is from another model or a copy: move it away")
    if absent := [f"consolidated.{rank:02}.pth" for rank in range(count) if rank not in by_rank]:
        message = f"the model is split into {count} slices, and it lacks {listed(fold_numbers(absent))}"
        raise refusal(Code.MISSING_FILE, f"{folder}/{absent[0]}", message, _DOWNLOAD)


def _joined(slices: list[tuple[File, Mapping[str, AnyTensor]]]) -> Weights:
    first_file, first = slices[0]
    for file, tensors in slices:
        if odd := sorted(first.keys() ^ tensors.keys()):
            message = f"of it and {first_file.source.name}, only one has {listed(fold_numbers(odd), 3)}"
            raise refusal(Code.MIXED_SHARDS, file.path, message, SAME_SAVE)
    width = first[QUERIES].shape[1]
    joined = {}
    for name in first:
        if _NO_WEIGHT.fullmatch(name):
            continue
        parts = [(file.path, tensor) for file, tensors in slices if isinstance(tensor := tensors[name], Tensor)]
        if len(parts) < len(slices):
            raise _unknown(first_file.path, f"{name} is no plain tensor")
        joined[name] = _whole(name, parts, width)
    return Weights(joined, left_out=[name for name in first if name not in joined])


def _whole(name: str, parts: list[tuple[str, Tensor]], width: int) -> Tensor:
    path, first = parts[0]
    if _REPLICATED.fullmatch(name):
        require_equal(name, parts)
        return first
    if len(first.shape) != 2 or not (name == _EMBEDDING or _BY_ROWS.fullmatch(name) or _BY_COLUMNS.fullmatch(name)):
        raise _unknown(path, f"no rule says how the slices of {name} fit together")
    require_alike(name, parts, in_shape=True)
    # Llama 3 cuts the embedding by tokens, and Llama 1 and 2 cut each token's vector.
    is_by_columns = first.shape[1] != width if name == _EMBEDDING else _BY_COLUMNS.fullmatch(name)
    whole = concatenate([tensor for _, tensor in parts], 1 if is_by_columns else 0)
    if whole.shape[0 if _BY_COLUMNS.fullmatch(name) else 1] != width:
        raise _unknown(path, f"the slices of {name} give the shape {list(whole.shape)}, in a model {width:,} wide")
    return whole


def _unknown(path: str, message: str) -> CheckpointError:
    return refusal(Code.UNSUPPORTED_LAYOUT, path, message, "join the slices with the script of the model's makers")
