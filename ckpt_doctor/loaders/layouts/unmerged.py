"""Layouts that are recognised and scanned, but whose slices are not joined."""

from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.rank_checks import check_ranks

_NOT_MERGED = {
    "megatron": ("Megatron-LM checkpoint", "convert it with Megatron-LM's tools/checkpoint/convert.py"),
}


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    checkpoint = Checkpoint(candidate.path, "", "", files.load_all(candidate.sources.values()))
    return as_unmerged(checkpoint, candidate.layout.name)


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    return check_ranks(checkpoint)


def sliced_kind(name: str, folders: list[Folder]) -> str | None:
    """The kind of checkpoint that a lone file is one slice of, going by its name and its neighbours."""
    if names.MEGATRON_FILE.fullmatch(name):
        return "megatron"
    return None


def as_unmerged(checkpoint: Checkpoint, kind: str) -> Checkpoint:
    """The checkpoint without its weights, and with the advice for this kind."""
    title, help = _NOT_MERGED[kind]
    message = f"the weights of a {title} are not merged here: its files do not record how they fit together"
    reason = error(Code.UNSUPPORTED_LAYOUT, checkpoint.path, message, help)
    return replace(checkpoint, kind=kind, title=title).stopped_by(reason)
