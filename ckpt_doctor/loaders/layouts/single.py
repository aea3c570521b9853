"""A checkpoint that is one file."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error, warning
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.state_dicts import take_weights
from ckpt_doctor.loaders.layouts.unmerged import refuse_unmerged, sliced_layout

_TITLES = {
    "torch-zip": "torch file",
    "torch-legacy": "torch file in the legacy format",
    "torch-tar": "torch file in the tar format",
    "torchscript": "TorchScript archive",
    "pickle": "plain pickle",
    "safetensors": "safetensors file",
    "trainer-state": "Trainer state",
}


def load_single(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    (source,) = candidate.sources.values()
    if candidate.layout == "trainer-state":
        from ckpt_doctor.loaders.trainer.state import load_trainer_state

        file = load_trainer_state(source)
    else:
        file = files.load(source)
    kind = "torch" if file.format.startswith("torch-") else file.format
    checkpoint = Checkpoint(file.path, kind, _TITLES.get(file.format, "file"), [file], state=file.root)
    checkpoint.model_folders = candidate.folders if names.MODEL_FILE.fullmatch(source.name) else []
    checkpoint.faults = file.errors
    take_weights(checkpoint, choice.key)
    _check_single(checkpoint, file)
    if layout := sliced_layout(source.name, candidate.folders):
        refuse_unmerged(checkpoint, layout)
    elif isinstance(file.root, dict) and "module" in file.root:
        _check_deepspeed_copy(checkpoint, file.root)
    return checkpoint


def _check_single(checkpoint: Checkpoint, file: File) -> None:
    if file.is_unwritten and len(checkpoint.weights) > 1:
        message = "every weight is zero: the data was never written"
        checkpoint.faults.append(error(Code.HOLLOW_WEIGHTS, file.path, message, "use the file that has the data"))
    if names.ANY_SHARD.fullmatch(file.source.name):
        message = "it is one shard of several, and holds only part of the model"
        checkpoint.findings.append(warning(Code.PARTIAL_WEIGHTS, file.path, message, "give its folder to get them all"))
    if len(file.pickles) > 1 and file.format == "pickle":
        checkpoint.left_out.append(f"the {len(file.pickles) - 1} pickles after the first")


def _check_deepspeed_copy(checkpoint: Checkpoint, root: dict[Value, Value]) -> None:
    """A model states file under another name."""
    if root.get("mp_world_size", 1) != 1:
        message = "it is one model-parallel rank's slice of a DeepSpeed checkpoint"
        help = "give the tag folder with all its files"
        checkpoint.record_failure(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))
    elif root.get("param_shapes"):
        checkpoint.remarks.append("this is DeepSpeed's 16-bit copy; the fp32 masters are in the tag folder")
