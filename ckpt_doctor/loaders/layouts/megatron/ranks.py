"""Megatron's rank files: `mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt`."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.tensors.sampling import first_values
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Value, key_text, walk
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.megatron import describing_folders
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.megatron.args import args_in, parallel_sizes, size_of
from ckpt_doctor.loaders.layouts.megatron.grid import TO_TORCH_DIST, Grid, Place, RankFile, placed, require_one_save
from ckpt_doctor.loaders.layouts.megatron.joining import Part, join
from ckpt_doctor.loaders.layouts.megatron.torch_dist import MOMENT
from ckpt_doctor.loaders.layouts.weights import Weights

_MODEL_KEY = regex(r"model([0-9]{0,9})")
_BEFORE_CORE = (
    "bring it to Megatron-Core with Megatron-LM's tools/checkpoint/convert.py --model-type GPT --loader legacy "
    "--saver core, and convert the result. For GPT-2, transformers' repository has convert_megatron_gpt2_checkpoint.py"
)


@dataclass(frozen=True, eq=False, repr=False)
class _RankFiles(Checkpoint):
    parts: Sequence[Part] = ()

    def moments(self) -> dict[str, Tensor]:
        """Each rank's own, by its folder and their place in its file. The optimizer knows no parameter's name."""
        moments = {}
        for file in self.files:
            is_rank_file = names.MEGATRON_FILE.fullmatch(file.source.name) and isinstance(file.root, dict)
            folder = file.path.rpartition("/")[0].rpartition("/")[2]
            for name, value in walk(file.root.get("optimizer") if is_rank_file else file.root):
                if isinstance(value, Tensor) and MOMENT.search(name):
                    moments[f"{folder}/{name}"] = value
        return moments


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    members = dict(zip(candidate.sources, files.load_all(candidate.sources.values()), strict=True))
    folders = describing_folders(candidate.folders[0])
    checkpoint = _RankFiles(candidate.path, "megatron", "Megatron rank files", list(members.values()), folders)
    try:
        ranks = [_rank_file(name.partition("/")[0], file) for name, file in members.items() if _is_rank_file(name)]
        require_one_save(ranks)
        args, root = ranks[0].args, ranks[0].file.root
        checkpoint = replace(
            checkpoint,
            title=", ".join([checkpoint.title, *parallel_sizes(args)]),
            settings=args,
            step=as_count(ranks[0].iteration),
            world_size=size_of(args, "world_size") or len(ranks),
        )
        grid = Grid.of(args, candidate.path)
        parts = [part for place, rank in placed(ranks, grid).items() for part in _parts_of(place, rank.file)]
        left_out = [key_text(key) for key in root if not _MODEL_KEY.fullmatch(key_text(key))]
        weights = Weights(join(parts, grid, args, candidate.path), left_out=left_out)
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)
    return replace(checkpoint, parts=parts).holding(weights.under(choice.prefix, candidate.path))


def check(checkpoint: _RankFiles, files: FileCache) -> Checkpoint:
    return checkpoint.adding(faults=_check_copies(checkpoint))


def _is_rank_file(name: str) -> bool:
    folder, _, inside = name.partition("/")
    return bool(names.MEGATRON_FOLDER.fullmatch(folder) and names.MEGATRON_FILE.fullmatch(inside))


def _rank_file(folder: str, file: File) -> RankFile:
    file.require_intact()
    root, path = file.root, file.path.rsplit("/", 2)[0] if file.path.count("/") > 1 else "."
    models = list(_state_dicts(root).values())
    if not models:
        raise refusal(
            Code.CORRUPT, file.path, "it holds no model, so it is not the file that Megatron saved", SAME_SAVE
        )
    if any(isinstance(model.get("language_model"), dict) for model in models):
        message = "it is from before Megatron-Core, and there are no rules for the names in its language_model"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, _BEFORE_CORE)
    args = args_in(root)
    if args is None or size_of(args, "tensor_model_parallel_size") is None:
        message = "its files do not have Megatron's args, which tell how the model was split"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, TO_TORCH_DIST)
    return RankFile(folder, file, args, root.get("iteration"))


def _state_dicts(root: Value) -> dict[int, dict[Value, Value]]:
    """The state dict of each virtual stage."""
    if not isinstance(root, dict):
        return {}
    found = {}
    for key, value in root.items():
        if (match := _MODEL_KEY.fullmatch(key_text(key))) and isinstance(value, dict):
            found[int(match[1] or 0)] = value
    return found


def _parts_of(place: Place, file: File) -> Iterator[Part]:
    for virtual_stage, state_dict in _state_dicts(file.root).items():
        tensors = {}
        for key, value in state_dict.items():
            name = key_text(key)
            if value is None or name.endswith("_extra_state"):
                continue
            if not isinstance(value, Tensor):
                message = f"its {name} is no plain tensor, as when the parameters are kept in FP8"
                raise refusal(Code.UNSUPPORTED_LAYOUT, file.path, message, TO_TORCH_DIST)
            tensors[name] = value
        yield Part(place, virtual_stage, file.path, tensors)


def _check_copies(checkpoint: _RankFiles) -> Iterator[Finding]:
    """Find a file that is a copy of another rank's.

    Expert ranks are rightly equal in a stage without experts, and while the experts are fresh copies of one dense MLP.
    """
    is_trained = (checkpoint.step or 0) > 1
    sparse_stages = {part.place.stage for part in checkpoint.parts if any(".experts." in name for name in part.tensors)}
    by_file: dict[tuple[Place, str], list[Tensor]] = {}
    for part in checkpoint.parts:
        by_file.setdefault((part.place, part.path), []).extend(each for each in part.tensors.values() if each.numel)
    alike: dict[Hashable, list[tuple[Place, str]]] = {}
    for key, tensors in by_file.items():
        storages = (tensor.pieces[0].storage for tensor in tensors)
        alike.setdefault(tuple((storage.size, storage.crc) for storage in storages), []).append(key)
    for first, *others in alike.values():
        for other in others:
            are_replicas = first[0]._replace(expert=0) == other[0]._replace(expert=0)
            if are_replicas and not (is_trained and first[0].stage in sparse_stages):
                continue
            if _have_equal_samples(by_file[first], by_file[other]):
                message = f"it holds the same weights as {first[1]}, so one is a copy of the other"
                yield error(Code.MIXED_SHARDS, other[1], message, SAME_SAVE)


def _have_equal_samples(first: list[Tensor], second: list[Tensor]) -> bool:
    """A file may have no CRCs. Weights that are constant prove nothing."""
    samples = first_values(first)
    return any(len(set(values)) > 2 for values in samples) and repr(samples) == repr(first_values(second))
