"""Where a conversion goes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpt_doctor.converters.model_files import model_file
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.io.folders import Folder, LocalFolder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.discovery.steps import step_name
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.formats.containers.folder import ArchiveFolder

SUFFIXES = {"safetensors": (".safetensors",), "torch": (".pt", ".pth", ".bin", ".ckpt"), "hf": ()}
"""The endings that make an output one file of each format."""
_NEVER_A_FOLDER = (*SUFFIXES["safetensors"], *SUFFIXES["torch"], ".json", ".safetensor", ".gguf", ".onnx")


@dataclass(frozen=True)
class Destination:
    path: Path
    is_file: bool

    def __post_init__(self) -> None:
        if not self.path.is_absolute():
            _working_directory()


def chosen(output: Path, to: str) -> Destination:
    """What `-o` names: one file if it ends like one of the format, and else a folder."""
    suffix = Path(output.name.removesuffix(".tar")).suffix if to == "torch" else output.suffix
    is_file = suffix in SUFFIXES[to]
    if not is_file and output.name.removesuffix(".tar").endswith(_NEVER_A_FOLDER) and not os.path.isdir(output):
        if not SUFFIXES[to]:
            raise misuse("-o", f"{output.name} is the name of a file, and --to {to} writes a folder", "give a folder")
        help = f"end it in {SUFFIXES[to][0]}, give a folder, or change --to"
        raise misuse("-o", f"{output.name} is not the name of a {to} file", help)
    return Destination(output, is_file)


def file_beside(source: Source, to: str) -> Destination:
    """The default for a lone file: one of its stem beside it or its archive, or in the working directory if remote."""
    stem, file = _stem(source.name), model_file(source.name)
    if to == "torch":
        name = f"{stem}.weights.pt"
    elif file is not None and file.name == source.name:
        name = file._replace(format="safetensors").name
    elif stem == "pytorch_model":
        name = "model.safetensors"
    else:
        name = f"{stem}.safetensors"
    outer = source.outermost if source.enclosure else source
    return Destination(Path(name) if outer.is_remote else Path(outer.path).with_name(name), is_file=True)


def folder_for_file(source: Source, to: str) -> Destination:
    """The default for a lone file that becomes several: a folder of its stem in the working directory."""
    return Destination(Path(f"{to}-{_stem(source.name)}"), is_file=False)


def folder_for_folder(folder: Folder, model_folders: Sequence[Folder], to: str) -> Destination:
    """The default for a folder: one of its name in the working directory, or beside the run if that is inside it.

    Trainer rotates and uploads whatever lies in its run folder.
    """
    name = (
        _stem(folder.name.replace(".tar.", "."))
        if isinstance(folder, ArchiveFolder) and not folder.parent
        else folder.name
    )
    path = Path(f"{to}-{name}")
    if isinstance(folder, LocalFolder):
        run = _run_folder(folder, model_folders)
        if _working_directory().is_relative_to(run) and run != run.parent:
            path = Path(os.path.relpath(run.parent / path))
    return Destination(path, is_file=False)


def _run_folder(folder: Folder, model_folders: Sequence[Folder]) -> Path:
    """The outermost folder that the training run owns."""
    saves = [each for each in model_folders if LATEST in each.files or step_name(each.name)]
    outer = min((Path(each.identity) for each in (folder, *saves)), key=lambda path: len(path.parts))
    step = step_name(outer.name)
    return outer.parent if step and step.stem == "checkpoint" else outer


def _working_directory() -> Path:
    """Refuses if it is gone, as when the shell stands in a checkpoint that Trainer has rotated away."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        message = "the working directory has been deleted, so the output cannot go there"
        help = "change to a folder that exists, or give -o an absolute path"
        raise refusal(Code.IO_ERROR, ".", message, help) from None


def _stem(name: str) -> str:
    return Path(name.removesuffix(".tar")).stem
