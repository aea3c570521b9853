"""Where a conversion goes."""

import os
from dataclasses import dataclass
from pathlib import Path

from ckpt_doctor.core.findings import misuse
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_SUFFIXES = {"safetensors": (".safetensors",), "torch": (".pt", ".pth", ".bin", ".ckpt")}
_NEVER_A_FOLDER = (*_SUFFIXES["safetensors"], *_SUFFIXES["torch"], ".json", ".safetensor", ".gguf", ".onnx")


@dataclass(frozen=True)
class Destination:
    path: Path
    is_file: bool


def chosen(output: Path, to: str) -> Destination:
    is_file = output.suffix in _SUFFIXES[to]
    if not is_file and output.suffix in _NEVER_A_FOLDER and not output.is_dir():
        help = f"end it in {_SUFFIXES[to][0]}, give a folder, or change --to"
        raise misuse("-o", f"{output.name} is not the name of a {to} file", help)
    return Destination(output, is_file)


def default_file(checkpoint: Checkpoint, to: str) -> Destination:
    source = checkpoint.files[0].source
    stem = _stem(source.name)
    name = f"{stem}.weights.pt" if to == "torch" else f"{'model' if stem == 'pytorch_model' else stem}.safetensors"
    return Destination(Path(name) if source.is_remote else Path(source.path).with_name(name), is_file=True)


def default_folder(path: str, checkpoint: Checkpoint, to: str) -> Destination:
    """Never inside the run folder: Trainer rotates and uploads what lies there."""
    if "://" in path:
        last = checkpoint.path.partition("?")[0].rstrip("/").rpartition("/")[2]
        return Destination(Path(f"{to}-{_stem(last)}"), is_file=False)
    given = Path(os.path.abspath(os.path.expanduser(path)))
    if given.is_file() and len(checkpoint.files) == 1 and not checkpoint.model_folders:
        return Destination(Path(f"{to}-{_stem(given.name)}"), is_file=False)
    folder = given if given.is_dir() else given.parent
    name, run = f"{to}-{folder.name}", _run_folder(folder.resolve(), checkpoint)
    stands_inside = Path.cwd().is_relative_to(run) and run != run.parent
    return Destination(Path(os.path.relpath(run.parent / name) if stands_inside else name), is_file=False)


def _run_folder(folder: Path, checkpoint: Checkpoint) -> Path:
    """The outermost folder that the training run owns."""
    model_folders = [
        home for home in checkpoint.model_folders if "latest" in home.files or names.STEP_FOLDER.fullmatch(home.name)
    ]
    outer = min([folder, *(Path(home.identity) for home in model_folders)], key=lambda each: len(each.parts))
    return outer.parent if names.STEP_FOLDER.fullmatch(outer.name) and "checkpoint" in outer.name else outer


def _stem(name: str) -> str:
    return Path(name.removesuffix(".tar")).stem
