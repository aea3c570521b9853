"""One of DeepSpeed's model files that was given another name."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint


def unless_model_states(checkpoint: Checkpoint, file: File) -> Checkpoint:
    """Refuse such a file if it is one slice, and otherwise say that it is not the fp32 masters."""
    root = file.root
    if not isinstance(root, dict) or "module" not in root:
        return checkpoint
    if root.get("mp_world_size", 1) != 1:
        message = "it is one model-parallel rank's slice of a DeepSpeed checkpoint"
        help = "give the tag folder with all its files"
        return checkpoint.stopped_by(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))
    if root.get("param_shapes"):
        return checkpoint.adding(remarks=["this is DeepSpeed's 16-bit copy; the fp32 masters are in the tag folder"])
    return checkpoint
