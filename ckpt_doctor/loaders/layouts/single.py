"""A checkpoint that is one file. Each sharded layout's `lone.py` tells if the file is only a part of one."""

from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.deepspeed.lone import unless_model_states
from ckpt_doctor.loaders.layouts.dtensor.lone import check_slices
from ckpt_doctor.loaders.layouts.hollow import check_hollow
from ckpt_doctor.loaders.layouts.megatron.lone import unless_one_rank
from ckpt_doctor.loaders.layouts.sliced.lone import unless_llama_slice, unless_one_master
from ckpt_doctor.loaders.layouts.sliced.partial import slices_only
from ckpt_doctor.loaders.layouts.state_dicts import find_step, find_weights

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
    return unless_llama_slice(load_file(files.load(source), candidate.folders, choice))


def load_file(file: File, folders: list[Folder], choice: WeightChoice) -> Checkpoint:
    """A file as a checkpoint by itself. `folders` has the one that it lies in, if any."""
    source = file.source
    checkpoint = checkpoint_of(file, choice.key)
    if names.MODEL_FILE.fullmatch(source.name):
        checkpoint = replace(checkpoint, model_folders=folders)
    if reason := slices_only([file], file.path):
        return checkpoint.stopped_by(reason)
    checkpoint = unless_one_rank(_noting_what_is_absent(checkpoint, file), file)
    return unless_model_states(unless_one_master(checkpoint, folders), file)


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    return checkpoint.adding(faults=check_hollow(checkpoint, files), findings=check_slices(checkpoint))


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
