"""Layouts that are recognised and scanned, but whose slices are not joined."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_NOT_MERGED = {
    "megatron": ("Megatron-LM checkpoint", "convert it with Megatron-LM's tools/checkpoint/convert.py"),
    "llama-slices": (
        "tensor-parallel Llama checkpoint",
        "join the consolidated.*.pth files with transformers' convert_llama_weights_to_hf.py",
    ),
    "universal": (
        "DeepSpeed universal checkpoint",
        "convert the ZeRO checkpoint that it was made from, or load it in DeepSpeed with load_universal",
    ),
}


def sliced_layout(name: str, folders: list[Folder]) -> str | None:
    """The layout that a lone file is one slice of, going by its name and its neighbours."""
    if names.MEGATRON_FILE.fullmatch(name):
        return "megatron"
    if name == "fp32.pt" and any(folder.parent and folder.parent.name == "zero" for folder in folders):
        return "universal"
    match = names.LLAMA_SLICE.fullmatch(name)
    if match and (int(match["rank"]) or any("consolidated.01.pth" in folder.files for folder in folders)):
        return "llama-slices"
    return None


def load_unmerged(candidate: Candidate, files: FileCache) -> Checkpoint:
    checkpoint = Checkpoint(candidate.path, "", "", files.load_all(candidate.sources.values()))
    refuse_unmerged(checkpoint, candidate.layout)
    return checkpoint


def refuse_unmerged(checkpoint: Checkpoint, layout: str) -> None:
    checkpoint.kind, (checkpoint.title, help) = layout, _NOT_MERGED[layout]
    message = f"the weights of a {checkpoint.title} are not merged here: its files do not record how they fit together"
    checkpoint.record_failure(error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help))
