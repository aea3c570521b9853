"""One file of a universal checkpoint or of Meta's slices, apart from the others. It must not pass as the model."""

from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.sliced.llama_sizes import count_slices


def unless_one_master(checkpoint: Checkpoint, folders: list[Folder]) -> Checkpoint:
    """Refuse one file of a universal checkpoint, whose tensor has neither its name nor always its shape."""
    zero = folders[0].parent if folders and checkpoint.files[0].source.name == "fp32.pt" else None
    if zero is None or zero.name != "zero":
        return checkpoint
    message = "it is one weight of a DeepSpeed universal checkpoint"
    help = Help("give the whole checkpoint", command("convert", zero.parent.path if zero.parent else zero.path))
    universal = replace(checkpoint, kind="universal", title="DeepSpeed universal checkpoint")
    return universal.stopped_by(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))


def unless_llama_slice(checkpoint: Checkpoint) -> Checkpoint:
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
