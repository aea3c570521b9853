"""A checkpoint that is one file."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.core.values.tree import Value, fields_of
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.dtensor.placements import sharding_class
from ckpt_doctor.loaders.layouts.hollow import check_hollow
from ckpt_doctor.loaders.layouts.megatron.lone import unless_one_rank
from ckpt_doctor.loaders.layouts.sliced.llama_sizes import count_slices
from ckpt_doctor.loaders.layouts.sliced.partial import slices_only
from ckpt_doctor.loaders.layouts.state_dicts import find_step, find_weights

_NAMES_A_RANK = re.compile(r"(?:rank|shard|part|(?<![a-z])[dt]p)[_-]?[0-9]", re.IGNORECASE)
_KINDS_AND_TITLES: dict[str, tuple[str, str]] = {
    FileFormat.TORCH_ZIP: ("torch", "torch file"),
    FileFormat.TORCH_LEGACY: ("torch", "torch file in the legacy format"),
    FileFormat.TORCH_TAR: ("torch", "torch file in the tar format"),
    FileFormat.TORCHSCRIPT: ("torchscript", "TorchScript archive"),
    FileFormat.PICKLE: ("pickle", "plain pickle"),
    FileFormat.SAFETENSORS: ("safetensors", "safetensors file"),
    FileFormat.TORCH_EXPORT: ("torch-export", "torch.export archive"),
    FileFormat.NUMPY: ("numpy", "numpy file"),
    FileFormat.TRAINER_STATE: ("trainer-state", "Trainer state"),
}


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    (source,) = candidate.sources.values()
    return _unless_llama_slice(load_file(files.load(source), candidate.folders, choice))


def load_file(file: File, folders: list[Folder], choice: WeightChoice) -> Checkpoint:
    """A file as a checkpoint by itself. `folders` has the one that it lies in, if any."""
    source = file.source
    checkpoint = checkpoint_of(file, choice.key)
    if names.MODEL_FILE.fullmatch(source.name):
        checkpoint = replace(checkpoint, model_folders=folders)
    if reason := slices_only([file], file.path):
        return checkpoint.stopped_by(reason)
    checkpoint = unless_one_rank(_noting_what_is_absent(checkpoint, file), file)
    if source.name == "fp32.pt" and (zero := folders[0].parent if folders else None) and zero.name == "zero":
        return _as_one_master(checkpoint, zero)
    if isinstance(file.root, dict) and "module" in file.root:
        return _as_model_states(checkpoint, file.root)
    return checkpoint


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    return checkpoint.adding(faults=check_hollow(checkpoint, files), findings=_check_slices(checkpoint))


def checkpoint_of(file: File, key: str | None) -> Checkpoint:
    """A file's weights and step, whatever it is called and wherever it lies."""
    kind, title = _KINDS_AND_TITLES.get(file.format, ("unknown", "file"))
    root = file.root
    checkpoint = Checkpoint(file.path, kind, title, [file], step=find_step(root), state=root, faults=file.errors)
    try:
        return checkpoint.holding(find_weights(root, key, file.path))
    except CheckpointError as failure:
        return checkpoint.stopped_by(failure.finding)


def _noting_what_is_absent(checkpoint: Checkpoint, file: File) -> Checkpoint:
    """Say so if the weights lack their data, their other shards or the pickles that follow."""
    if file.is_unwritten and len(checkpoint.weights) > 1:
        message = "every weight is zero: the data was never written"
        checkpoint = checkpoint.stopped_by(
            error(Code.HOLLOW_WEIGHTS, file.path, message, "use the file that has the data")
        )
    if names.ANY_SHARD.fullmatch(file.source.name):
        message = "it is one shard of several, and holds only part of the model"
        help = "give its folder to get them all"
        checkpoint = checkpoint.adding(findings=[warning(Code.PARTIAL_WEIGHTS, file.path, message, help)])
    if len(file.pickles) > 1 and file.format == FileFormat.PICKLE:
        further = f"the {len(file.pickles) - 1} pickles after the first"
        checkpoint = replace(checkpoint, left_out=[*checkpoint.left_out, further])
    return checkpoint


def _check_slices(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Find sharded tensors of which the file holds only one rank's part, under the name and shape of the whole."""
    slices = [name for name, tensor in checkpoint.weights.items() if _is_one_slice(tensor)]
    if not slices:
        return
    message = f"it holds only one rank's slices of {counted(len(slices), 'weight')}, such as {listed(slices[:1])}"
    help = (
        "put the files of all N ranks into one folder as model_world_size_N_rank_0.pt and so on, and convert that. "
        "If only one rank saved, the rest is lost: gather a full state dict before saving"
    )
    # A file that is named for its rank does not pose as the whole model.
    report = warning if _NAMES_A_RANK.search(checkpoint.files[0].source.name) else error
    yield report(Code.PARTIAL_WEIGHTS, checkpoint.path, message, help)


def _is_one_slice(tensor: AnyTensor) -> bool:
    if not sharding_class(tensor):
        return False
    match tensor.attributes:
        case [list(shards), *_]:  # A ShardedTensor's state.
            held = [fields_of(shard).get("tensor") for shard in shards]
        case _:
            held = [fields_of(tensor.attributes).get("_local_tensor")]
    parts = [part for part in held if isinstance(part, Tensor)]
    return len(parts) == len(held) and sum(part.numel for part in parts) < tensor.numel


def _as_model_states(checkpoint: Checkpoint, root: dict[Value, Value]) -> Checkpoint:
    """Treat the file as one of DeepSpeed's model files that was given another name."""
    if root.get("mp_world_size", 1) != 1:
        message = "it is one model-parallel rank's slice of a DeepSpeed checkpoint"
        help = "give the tag folder with all its files"
        return checkpoint.stopped_by(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))
    if root.get("param_shapes"):
        return checkpoint.adding(remarks=["this is DeepSpeed's 16-bit copy; the fp32 masters are in the tag folder"])
    return checkpoint


def _as_one_master(checkpoint: Checkpoint, zero: Folder) -> Checkpoint:
    """Refuse one file of a universal checkpoint, whose tensor has neither its name nor always its shape."""
    message = "it is one weight of a DeepSpeed universal checkpoint"
    help = Help("give the whole checkpoint", command("convert", zero.parent.path if zero.parent else zero.path))
    universal = replace(checkpoint, kind="universal", title="DeepSpeed universal checkpoint")
    return universal.stopped_by(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))


def _unless_llama_slice(checkpoint: Checkpoint) -> Checkpoint:
    """Refuse one of Meta's slices that is given under another name, or as a lone URL. Without proof, only warn."""
    file = checkpoint.files[0]
    count = count_slices(checkpoint.weights) or 1
    match = names.LLAMA_SLICE.fullmatch(file.source.name)
    if match and int(match["rank"]):
        checkpoint = replace(checkpoint, kind="llama-slices", title="tensor-parallel Llama checkpoint")
    elif count == 1:
        return checkpoint
    message = "it is one slice of a tensor-parallel Llama"
    help = "put all slices into one folder as consolidated.00.pth and so on, with params.json, and give that"
    if match or file.inner_name.startswith("consolidated"):
        return checkpoint.stopped_by(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))
    message = f"its queries have 1/{count} as many rows as the model is wide, so {message}, unless its heads are narrow"
    return checkpoint.adding(findings=[warning(Code.PARTIAL_WEIGHTS, checkpoint.path, message, help)])
