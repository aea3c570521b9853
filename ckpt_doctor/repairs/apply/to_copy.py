"""Applies cures to a complete copy, which appears all at once."""

import os
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from pathlib import Path

from ckpt_doctor.converters.stream.run import write_outputs
from ckpt_doctor.converters.writers.base import CopiedFile, OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.staging import staged
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.repairs.apply.in_place import is_scaffolding, modified_ns
from ckpt_doctor.repairs.cure import Cure, is_inside


def place_of_copy(path: str, output: str) -> str:
    """Where the copy of `path` goes. That of a file goes into `output`, unless that has the file's suffix."""
    if not os.path.isdir(path) and not (Path(output).suffix and Path(output).suffix == Path(path).suffix):
        output = os.path.join(output, os.path.basename(path))
    if is_inside(os.path.realpath(output), os.path.realpath(path)):
        raise misuse("-o", f"{output} is the input, or lies in it", "choose another place, or use --in-place")
    _require_free(output)
    return output


def _require_free(output: str) -> None:
    place = Path(output)
    is_empty = place.is_dir() and all(is_scaffolding(inner.name) for inner in place.glob("*"))
    if os.path.lexists(output) and not is_empty:
        raise refusal(Code.OUTPUT_EXISTS, output, "it exists already", "choose another output, or delete it first")


def copy_file(source: Source, cures: list[Cure], output: str, progress: Progress | None) -> None:
    written = next((file for cure in cures for file in cure.writes), CopiedFile(source.name, source))
    with staged(Path(output), size=written.size) as stage:
        write_outputs([_named(written, Path(output).name)], stage.folder, progress=progress)
        _require_free(output)
        stage.commit_file()


def copy_folder(top: Folder, cures: list[Cure], output: str, progress: Progress | None) -> None:
    folders = list(_folders(top, Path(), cures, frozenset()))
    outputs = [file for folder, inner in folders for file in _files(folder, inner, cures)]
    destination = Path(output)
    with staged(destination, size=sum(file.size for file in outputs)) as stage:
        times = {inner: modified_ns(Path(folder.path)) for folder, inner in folders}
        for inner in times:
            (stage.folder / inner).mkdir(exist_ok=True)
        write_outputs(outputs, stage.folder, progress=progress)
        _set_times(stage.folder, times)
        _require_free(output)
        stage.commit_folder(last=[file.name for file in outputs if file.name.endswith(("latest", "_state.json"))])
    with suppress(OSError):  # Into a folder that existed, the files came one by one. Only its owner may set its time.
        _set_times(destination, times)


def _set_times(top: Path, times: dict[Path, int]) -> None:
    for inner, time in times.items():
        os.utime(top / inner, ns=(time, time))


def _folders(folder: Folder, inner: Path, cures: list[Cure], above: frozenset[str]) -> Iterator[tuple[Folder, Path]]:
    """Links are followed, as in a Hub snapshot, except those that lead back up."""
    yield folder, inner
    for name, child in folder.folders.items():
        if not is_scaffolding(name) and child.identity not in above | {folder.identity}:
            new_name = next((cure.new_name for cure in cures if cure.folder is child and cure.new_name), name)
            yield from _folders(child, inner / new_name, cures, above | {folder.identity})


def _files(folder: Folder, inner: Path, cures: list[Cure]) -> list[OutputFile]:
    files: dict[str, OutputFile] = {name: CopiedFile(name, source) for name, source in folder.files.items()}
    for cure in (cure for cure in cures if cure.folder.identity == folder.identity):
        files = {name: file for name, file in files.items() if name not in cure.removes}
        files |= {file.name: file for file in cure.writes}
    return [_named(file, str(inner / name)) for name, file in files.items() if not is_scaffolding(name)]


def _named(file: OutputFile, name: str) -> OutputFile:
    renamed = copy(file)
    renamed.name = name
    return renamed
