"""DeepSpeed's universal checkpoint: each master whole in `zero/<name>/fp32.pt`, beside copies of the model files.

The model files say which weights there are. Those without a master are taken from them too, since `zero/` has only
the first tensor rank's slice of such a weight, cast to fp32, and from stage 3 nothing at all.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from math import prod

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal, warning
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.tensors.operations import crop, narrow, reshape
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape, Tensor
from ckpt_doctor.core.tensors.sampling import rounds_to, spread_values
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.deepspeed.assembly import with_module_weights, with_named_masters
from ckpt_doctor.loaders.layouts.deepspeed.load import narrowed, noting_left_out, with_held_dtypes
from ckpt_doctor.loaders.layouts.deepspeed.module_weights import read_module_weights
from ckpt_doctor.loaders.layouts.deepspeed.records import ZeroCheckpoint
from ckpt_doctor.loaders.layouts.deepspeed.tag import Tag
from ckpt_doctor.loaders.layouts.deepspeed.topology import GATHER_IN_DEEPSPEED, Topology
from ckpt_doctor.loaders.layouts.sliced.affine_map import AffineMap
from ckpt_doctor.loaders.layouts.sliced.autotp import RankWeights, cut_tensors
from ckpt_doctor.loaders.layouts.weights import NoWeights

_MASTER = "fp32"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_TAKE_THE_ORIGINAL = Help("convert the ZeRO checkpoint that this one was made from")
_COPY_AGAIN = Help(f"copy it again, or {_TAKE_THE_ORIGINAL}")
_GATHER_THE_ORIGINAL = GATHER_IN_DEEPSPEED.after("go back to the ZeRO checkpoint")


@dataclass(frozen=True, eq=False, repr=False)
class _Universal(Checkpoint):
    by_name: Mapping[str, File] = field(default_factory=dict)
    """The files by their paths inside the folder."""
    masters: Mapping[str, Tensor] = field(default_factory=dict)
    """By the names of their folders."""
    copies: Sequence[tuple[Tensor, Tensor]] = ()
    """Parts of the masters, each with the same part of the 16-bit copy. Stage 3 has no such copy."""

    @property
    def copies_of_masters(self) -> list[Tensor]:
        return [copy for _, copy in self.copies]

    def file_of(self, name: str, state: str) -> File | None:
        return self.by_name.get(_path_of(name, state))

    def moments(self) -> dict[str, Tensor]:
        moments = {}
        for name, master in self.masters.items():
            for state in _MOMENTS:
                file = self.file_of(name, state)
                moment = _tensor_in(file) if file and not file.errors else None
                if moment is not None and moment.numel == master.numel:
                    moments[f"{name}.{state}"] = reshape(moment, master.shape)
        return moments


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    members = files.load_all(candidate.sources.values())
    parents = [folder.parent for folder in candidate.folders if folder.parent]
    by_name = dict(zip(candidate.sources, members, strict=True))
    checkpoint = _Universal(
        candidate.path, "universal", "DeepSpeed universal checkpoint", members, parents, by_name=by_name
    )
    try:
        topology = Topology(Tag(candidate.path, [file for name, file in by_name.items() if "/" not in name]))
        checkpoint = replace(checkpoint, step=topology.model.count("global_steps"))
        _require_supported(topology)
        topology.require_model_files()
        checkpoint = _with_weights(checkpoint, topology, choice.weights)
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)
    return narrowed(checkpoint.adding(findings=_check_optimizer_files(checkpoint)), choice)


def check(checkpoint: _Universal, files: FileCache) -> Checkpoint:
    for find in (_check_inner_names, _check_copies, _check_duplicates):
        if faults := list(dict.fromkeys(find(checkpoint))):
            return checkpoint.adding(faults=faults)
    return checkpoint


def _require_supported(topology: Topology) -> None:
    model, path = topology.model, topology.tag.path
    if model.has_autoep:
        message = "its experts are fused under AutoEP's names, which the model does not have"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, "load it in DeepSpeed with load_universal")
    if model.experts_per_layer:
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, "it does not have every expert", _TAKE_THE_ORIGINAL)
    if topology.is_zenflow:
        message = "it has only ZenFlow's masters, which lag behind the model"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, _TAKE_THE_ORIGINAL)
    if topology.is_tensor_parallel and not model.lists_cuts:
        message = "it was made from tensor-parallel files with no map of their slices, so all were joined by their rows"
        raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, _GATHER_THE_ORIGINAL)


def _with_weights(checkpoint: _Universal, topology: Topology, wanted: str) -> _Universal:
    if wanted == "module" and (topology.stage == 3 or topology.is_pipeline):
        help = "leave out --weights module and add --dtype bf16 or fp16, which gives the same values"
        return replace(checkpoint, no_weights=NoWeights.at(checkpoint.path, "it has no 16-bit copy", help))
    masters = {} if wanted == "module" else _read_masters(checkpoint, topology)
    checkpoint = replace(checkpoint, masters=masters)
    if topology.tensor_ranks > 1 and not topology.is_autotp:
        _require_no_repeats(masters, topology)
    if topology.is_pipeline:
        message = "it has only the trained weights of a pipeline, and tied layers only as tied_modules.<key>"
        finding = warning(Code.PARTIAL_WEIGHTS, checkpoint.path, message, _TAKE_THE_ORIGINAL)
        return replace(checkpoint, weights=masters, trainable=set(masters)).adding(findings=[finding])

    parts = topology.slices()
    modules = [read_module_weights(part.tag, part.models).tensors for part in parts]
    assembled = [_assembled(part, module, masters) for part, module in zip(parts, modules, strict=True)]
    first = assembled[0]
    checkpoint = replace(checkpoint, weights=first.weights, trainable=first.trainable, left_out=first.left_out)
    checkpoint = with_held_dtypes(checkpoint, topology.model, modules[0]).adding(findings=first.findings)
    mastered = (first.trainable or set()) if masters else set()
    if topology.is_tensor_parallel:
        by_rank = [(part.model, each.weights) for part, each in zip(parts, assembled, strict=True)]
        checkpoint = _joining_the_rest(checkpoint, by_rank, mastered)
    if topology.stage < 3:
        by_rank = [(part.model, module) for part, module in zip(parts, modules, strict=True)]
        checkpoint = replace(checkpoint, copies=list(_masters_and_copies(checkpoint, by_rank, mastered)))
    return noting_left_out(checkpoint, topology)


def _read_masters(checkpoint: _Universal, topology: Topology) -> dict[str, Tensor]:
    """The master of each parameter that the model files list as trained."""
    shapes = {name: shape for model in topology.models for group in model.groups or () for name, shape in group.items()}
    if not shapes:
        raise corrupt(topology.model.file.path, "it has no param_shapes, so nothing says which weights there are")
    if absent := [_path_of(name, _MASTER) for name in shapes if checkpoint.file_of(name, _MASTER) is None]:
        raise CheckpointError(topology.tag.missing(absent, "a master weight", _COPY_AGAIN))
    affine_map = AffineMap(topology.model, len(topology.models)) if topology.is_autotp else None
    masters = {}
    for name, shape in shapes.items():
        whole = None if topology.is_tensor_parallel else shape
        if affine_map and (cut := affine_map.cut_of([name])):
            whole = cut.shape
        masters[name] = _master_in(checkpoint.by_name[_path_of(name, _MASTER)], whole)
    return masters


def _require_no_repeats(masters: Mapping[str, Tensor], topology: Topology) -> None:
    """Raise if copies were joined as slices. Up to 0.19.2 the lists of cuts leave out what AutoTP did not touch."""
    for group in topology.model.groups or ():
        for name, shape in group.items():
            master = masters.get(name)
            if master is None or not shape or master.shape != (topology.tensor_ranks * shape[0], *shape[1:]):
                continue
            first, second = (narrow(master, 0, start, shape[0]) for start in (0, shape[0]))
            if rounds_to(first, second) and not _is_constant(first):
                message = f"ds_to_universal.py joined the tensor ranks' copies of {name} as if they were slices"
                raise refusal(Code.UNSUPPORTED_LAYOUT, topology.tag.path, message, _GATHER_THE_ORIGINAL)


def _master_in(file: File, shape: Shape | None) -> Tensor:
    """A file's tensor in its `shape`, if that is known. From stage 3 without tensor parallelism it is flat."""
    file.require_intact()
    master = _tensor_in(file)
    if master is None:
        raise corrupt(file.path, "it holds no tensor, as a universal checkpoint's fp32.pt must")
    if shape is None or master.shape == shape:
        return master
    if master.shape != (prod(shape),):
        message = f"its tensor has shape {list(master.shape)}, but the model file gives this weight {list(shape)}"
        raise refusal(Code.MIXED_SHARDS, file.path, message, _COPY_AGAIN)
    return reshape(master, shape)


def _tensor_in(file: File) -> Tensor | None:
    tensor = file.root.get("param") if isinstance(file.root, dict) else file.root
    return tensor if isinstance(tensor, Tensor) else None


def _path_of(name: str, state: str) -> str:
    return f"zero/{name}/{state}.pt"


def _assembled(part: Topology, module: Mapping[str, AnyTensor], masters: dict[str, Tensor]) -> ZeroCheckpoint:
    """One tensor rank's state_dict, with the whole masters in place of its slices of those."""
    empty = ZeroCheckpoint(part.tag.path, "", "")
    if not masters:
        return with_module_weights(empty, part, module)
    if part.stage == 3 and part.model.frozen:
        ranks = [rank for rank in range(part.world_size or 1) if rank not in part.tag.models[part.mp_rank]]
        if absent := [part.tag.model_name(part.mp_rank, rank) for rank in ranks]:
            raise CheckpointError(part.tag.missing(absent, "a share of the frozen weights", _COPY_AGAIN))
    return with_named_masters(empty, part, module, [masters])


def _joining_the_rest(checkpoint: _Universal, by_rank: RankWeights, mastered: Set[str]) -> _Universal:
    """Join the slices of the frozen weights and the buffers, which the universal checkpoint did not."""
    rest = [(model, {n: t for n, t in tensors.items() if n not in mastered}) for model, tensors in by_rank]
    weights = dict(checkpoint.weights)
    for tied, cut, slices in cut_tensors(rest):
        weights |= dict.fromkeys(tied, cut.join(slices))
        cut.require_equal_replicas(slices)
    return replace(checkpoint, weights=weights)


def _masters_and_copies(
    checkpoint: _Universal, modules: RankWeights, mastered: Set[str]
) -> Iterator[tuple[Tensor, Tensor]]:
    model, module = modules[0]
    if len(modules) == 1:
        for name in filter(mastered.__contains__, module):
            master, copy = checkpoint.weights[name], module[name]
            if isinstance(master, Tensor) and isinstance(copy, Tensor) and master.shape == copy.shape:
                yield master, copy
    elif model.has_affine_map:
        copies = [(each, {n: t for n, t in tensors.items() if n in mastered}) for each, tensors in modules]
        for tied, cut, slices in cut_tensors(copies):
            master = checkpoint.weights[tied[0]]
            if isinstance(master, Tensor):
                yield from cut.beside_slices(master, slices)


def _check_optimizer_files(checkpoint: _Universal) -> Iterator[Finding]:
    """Find lost files that only a resume needs. A parameter that never had a gradient has neither moment."""
    absent = [] if names.UNIVERSAL_OPTIMIZER in checkpoint.by_name else [names.UNIVERSAL_OPTIMIZER]
    for name in checkpoint.masters:
        lost = [_path_of(name, state) for state in _MOMENTS if checkpoint.file_of(name, state) is None]
        if len(lost) == 1:
            absent += lost
    if absent:
        message = f"it lacks {listed(fold_numbers(absent))}, with state for resuming"
        yield error(Code.MISSING_FILE, f"{checkpoint.path}/{absent[0]}", message, "copy it again")


def _check_inner_names(checkpoint: _Universal) -> Iterator[Finding]:
    """Find a moment in the place of a master. A torch zip keeps the name that it was saved under."""
    for name in checkpoint.masters:
        file = checkpoint.by_name[_path_of(name, _MASTER)]
        if file.inner_name in _MOMENTS:
            message = f"it was saved as {file.inner_name}.pt, so it holds a moment of the optimizer and no weight"
            yield error(Code.MIXED_SHARDS, file.path, message, _COPY_AGAIN)


def _check_copies(checkpoint: _Universal) -> Iterator[Finding]:
    """Find masters that do not round to the 16-bit copy. A scalar may differ, if it is clamped after each step."""
    for master, copy in checkpoint.copies:
        if master.numel < 2:
            continue
        # A slice of columns is strided, but each of its rows is not.
        first_row = (*(range(1) for _ in master.shape[:-1]), range(master.shape[-1]))
        agrees = rounds_to(master, copy)
        if agrees is False or (agrees is None and rounds_to(crop(master, first_row), crop(copy, first_row)) is False):
            other = copy.pieces[0].storage.source.name
            message = f"its weights are not those of {other}, so one of the two is from another weight, step or run"
            yield error(Code.MIXED_SHARDS, master.pieces[0].storage.source.path, message, _COPY_AGAIN)


def _check_duplicates(checkpoint: _Universal) -> Iterator[Finding]:
    """Find a master that is a copy of another one. Two weights that are equal have had the same gradients too."""
    if checkpoint.copies:
        return
    first_with: dict[int, str] = {}
    for name, master in checkpoint.masters.items():
        if master.numel < 2 or not (crc := _crc(master)):
            continue
        first = first_with.setdefault(crc, name)
        moments = [_tensor_in(file) for each in (first, name) if (file := checkpoint.file_of(each, _MOMENTS[0]))]
        if len({_crc(moment) for moment in moments if moment is not None}) > 1 and not _is_constant(master):
            message = f"it holds the same values as {_path_of(first, _MASTER)}, so one is a copy of the other"
            yield error(Code.MIXED_SHARDS, checkpoint.by_name[_path_of(name, _MASTER)].path, message, _COPY_AGAIN)


def _crc(tensor: Tensor) -> int | None:
    return tensor.pieces[0].storage.crc if tensor.pieces else None


def _is_constant(tensor: Tensor) -> bool:
    """Whether it looks like a norm or a bias as it was initialised, which a learning rate of 0 leaves it."""
    return len(set(spread_values(tensor))) < 3
