"""Weights split into Hub shards, and whether their index tells the truth."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.index_name import index_name_for
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.json_files import parse_json, read_small, require_plain_utf8
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.flattening import flatten
from ckpt_doctor.loaders.layouts.hollow import check_hollow
from ckpt_doctor.loaders.layouts.sliced.partial import slices_only
from ckpt_doctor.loaders.layouts.weights import Weights

_MOST_SHARDS = 100_000
_FETCH = "download or copy it; a shard's tensors are nowhere else"


def load_index(source: Source) -> File:
    """Its root is the map from tensor name to file name."""
    file = File(source, FileFormat.SHARD_INDEX)
    help = _rebuild(source.path.rpartition("/")[0] or ".")
    try:
        data = read_small(source)
        content = parse_json(data, source.path, dict, Code.BAD_INDEX, help)
        weight_map = content.get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise refusal(Code.BAD_INDEX, source.path, "it has no weight_map from tensor names to file names", help)
        file.get_root = lambda: weight_map
        require_plain_utf8(data, source.path, Code.BAD_INDEX, help)
        if not isinstance(content.get("metadata"), dict):
            raise refusal(Code.BAD_INDEX, source.path, "it has no metadata, on which from_pretrained fails", help)
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    return file


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    index = next((load_index(s) for name, s in candidate.sources.items() if names.HUB_INDEX.fullmatch(name)), None)
    sources = {name: source for name, source in candidate.sources.items() if not names.HUB_INDEX.fullmatch(name)}
    shards = dict(zip(sources, files.load_all(sources.values()), strict=True))
    title = counted(len(shards), "Hub shard") if shards else "Index of Hub shards"
    members = [*shards.values(), index] if index else list(shards.values())
    checkpoint = Checkpoint(candidate.path, "hub-shards", title, members, candidate.folders)
    if faults := _check_files(index, shards, candidate.path):
        return checkpoint.adding(faults=faults)
    if reason := slices_only(list(shards.values()), candidate.path, index):
        return checkpoint.stopped_by(reason)
    try:
        contents = {name: flatten(file.root, file.path) for name, file in shards.items()}
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)
    tensors = {name: tensor for content in contents.values() for name, tensor in content.tensors.items()}
    weights = Weights(tensors, left_out=[name for content in contents.values() for name in content.left_out])
    checkpoint = checkpoint.holding(weights).adding(faults=_check_repeats(shards, contents))
    if index is None:
        checkpoint = checkpoint.adding(findings=[_missing_index(next(iter(shards)), candidate.path)])
    elif index.root is not None:
        checkpoint = _against_tensor_names(checkpoint, index, contents)
    return checkpoint.holding(weights.under(choice.prefix, candidate.path)) if tensors else checkpoint


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    return checkpoint.adding(faults=check_hollow(checkpoint, files))


def _check_files(index: File | None, shards: dict[str, File], folder: str) -> list[Finding]:
    """The shards that are missing, damaged or from another save."""
    if index and index.root is not None:
        faults = _against_file_names(index, shards, folder)
    elif index and not shards:
        faults = index.errors
    else:
        faults = _by_numbering(shards, folder)
    return faults + [finding for shard in shards.values() for finding in shard.errors]


def _missing_index(shard: str, folder: str) -> Finding:
    path = f"{folder}/{index_name_for(shard)}"
    return error(Code.BAD_INDEX, path, "the shards are all there, but their index is missing", _rebuild(folder))


def _rebuild(folder: str) -> str:
    return Help("rebuild it from the shards", command("repair", folder))


def _by_numbering(shards: dict[str, File], folder: str) -> list[Finding]:
    matches = [match for name in shards if (match := names.HUB_SHARD.fullmatch(name))]
    if not matches:
        return []
    first = matches[0]
    if other := next((match for match in matches if match["count"] != first["count"]), None):
        message = f"it and {first[0]} are from different saves, and no index says which is meant"
        return [error(Code.MIXED_SHARDS, shards[other[0]].path, message, "move the shards of the earlier save away")]
    numbers = {int(match["number"]) for match in matches}
    start = min(1, *numbers)
    absent = sorted(set(range(start, start + min(int(first["count"]), _MOST_SHARDS))) - numbers)
    spelled = [f"{first['stem']}-{n:0{len(first['number'])}}-of-{first['count']}{first['suffix']}" for n in absent]
    return _missing(spelled, folder)


def _missing(file_names: list[str], folder: str) -> list[Finding]:
    if not file_names:
        return []
    message = f"{counted(len(file_names), 'shard is', 'shards are')} missing: {listed(file_names)}"
    return [error(Code.MISSING_FILE, f"{folder}/{file_names[0]}", message, _FETCH)]


def _against_file_names(index: File, shards: dict[str, File], folder: str) -> list[Finding]:
    named = dict.fromkeys(index.root.values())
    if outside := [name for name in named if name.startswith("/") or ".." in name.split("/")]:
        return [error(Code.BAD_INDEX, index.path, f"it names {outside[0]}, outside its own folder", _rebuild(folder))]
    absent = [name for name in named if name not in shards]
    surplus = {name: file for name, file in shards.items() if name not in named}
    if absent and surplus and not _by_numbering(surplus, folder):
        message = f"it names {listed(absent, 2)}, but the shards beside it are {listed(surplus, 2)}"
        return [error(Code.BAD_INDEX, index.path, message, _rebuild(folder))]
    message = "the index does not name this shard, so one of the two is left from another save"
    help = "if the shard is the older one, move it away"
    return _missing(absent, folder) + [error(Code.MIXED_SHARDS, file.path, message, help) for file in surplus.values()]


def _check_repeats(shards: dict[str, File], contents: dict[str, Weights]) -> Iterator[Finding]:
    """Find shards that hold a tensor which an earlier one holds too."""
    shard_of: dict[str, str] = {}
    for shard, content in contents.items():
        if repeated := [name for name in content.tensors if name in shard_of]:
            message = f"{listed(repeated, 2)} also in {shard_of[repeated[0]]}, so the shards are from different saves"
            yield error(Code.MIXED_SHARDS, shards[shard].path, message, "download or copy the shards again")
        shard_of |= dict.fromkeys(content.tensors, shard)


def _against_tensor_names(checkpoint: Checkpoint, index: File, contents: dict[str, Weights]) -> Checkpoint:
    """Add what is wrong with the index. A tensor that no shard holds is a fault; a misplaced one is not."""
    shard_of = {name: shard for shard, content in contents.items() for name in content.tensors}
    if lost := [name for name in index.root if name not in shard_of and name not in checkpoint.left_out]:
        message = f"no shard holds {listed(lost)}, which it places in {index.root[lost[0]]}"
        return checkpoint.stopped_by(error(Code.BAD_INDEX, index.path, message, "download or copy that shard again"))
    if wrong := [name for name, shard in shard_of.items() if index.root.get(name) != shard]:
        message = f"it does not place {listed(wrong)} in the shard that holds it"
        return checkpoint.adding(findings=[error(Code.BAD_INDEX, index.path, message, _rebuild(checkpoint.path))])
    return checkpoint
