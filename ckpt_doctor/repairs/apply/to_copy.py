"""Applies cures to a complete copy, which keeps the owners, modes and folder times of the original."""

import os
import stat
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from ckpt_doctor.converters.writers.base import CopiedFile, OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, misuse, os_failure, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.staging import staged
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.repairs.apply.access import Access, write_privately
from ckpt_doctor.repairs.apply.folder_times import is_scaffolding, modified_ns
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.places import is_really_inside

# It holds the original's path, and lies in a copy until that is finished. A scan warns of a file with this suffix.
_UNFINISHED_MARK = "ckpt-doctor-copy.incomplete"


def place_of_copy(path: str, output: str) -> str:
    """Where the copy of `path` goes. That of a file goes into `output`, unless that has the file's suffix."""
    names_a_file = Path(output).suffix != "" and Path(output).suffix == Path(path).suffix
    if not os.path.isdir(path) and not names_a_file:
        output = os.path.join(output, os.path.basename(path))
    try:
        is_in_input = is_really_inside(output, path)
    except OSError as failure:  # A relative path has no meaning once the working directory is deleted.
        raise os_failure(output, failure) from failure
    if is_in_input:
        raise misuse("-o", f"{output} is the input, or lies in it", "choose another place, or use --in-place")
    _require_free(Path(output), path)
    return output


def apply_to_copy(job: RepairJob, cures: list[Cure], output: str, progress: Progress | None) -> None:
    """Copy the job's file or folder to `output`, with the cures applied."""
    try:
        if job.survey.file is not None:
            _copy_file(job.survey.file, cures, Path(output), progress)
        else:
            _copy_folder(job.folders[0], cures, Path(output), progress)
    except OSError as failure:
        raise os_failure(str(failure.filename or output), failure) from failure


def _require_free(destination: Path, original: str) -> None:
    """Refuse a place that holds anything, unless that is a killed run's copy of the same original."""
    if not os.path.lexists(destination):
        return
    if destination.is_dir() and all(is_scaffolding(inner.name) for inner in destination.glob("*")):
        return
    with suppress(OSError):
        if (destination / _UNFINISHED_MARK).read_bytes() == _mark_for(original):
            return
    raise _exists(destination)


def _exists(destination: Path) -> CheckpointError:
    help = "choose another output, or delete it first"
    return refusal(Code.OUTPUT_EXISTS, str(destination), "it exists already", help)


def _mark_for(original: str) -> bytes:
    return os.fsencode(os.path.realpath(original))


def _copy_file(source: Source, cures: list[Cure], destination: Path, progress: Progress | None) -> None:
    cured = [output for cure in cures for output in cure.writes]
    output = cured[0] if cured else CopiedFile(source.name, source)
    with staged(destination, size=output.size) as stage:
        write_privately([_renamed(output, destination.name)], stage.folder, progress)
        Access.of(Path(source.path)).give_to(stage.folder / destination.name)
        _require_free(destination, source.path)
        stage.commit_file()


@dataclass
class _Tree:
    """All that a copy will hold, by its path in the copy."""

    cures: list[Cure]
    outputs: list[OutputFile] = field(default_factory=list)
    links: dict[Path, str] = field(default_factory=dict)
    """The target of each link that stays a link."""
    folder_times: dict[Path, int] = field(default_factory=dict)
    access: dict[Path, Access] = field(default_factory=dict)

    def add(self, folder: Folder, inner: Path, above: list[Folder]) -> None:
        """Add a folder and all under it. Links are followed, as in a Hub snapshot, unless they dangle or lead up."""
        self.folder_times[inner] = modified_ns(Path(folder.path))
        self.access[inner] = Access.of(Path(folder.identity))
        self._add_files(folder, inner)
        trail = [*above, folder]
        for name, child in folder.folders.items():
            if is_scaffolding(name) or name == "lost+found":  # That belongs to the disk, and only root may list it.
                continue
            if os.path.islink(child.path) and any(is_really_inside(each.path, child.path) for each in trail):
                self._add_link(Path(child.path), inner / name)
            else:
                new_name = next((cure.new_name for cure in self.cures if cure.folder is child and cure.new_name), name)
                self.add(child, inner / new_name, trail)

    def _add_files(self, folder: Folder, inner: Path) -> None:
        outputs: dict[str, OutputFile] = {name: CopiedFile(name, source) for name, source in folder.files.items()}
        for cure in self.cures:
            if cure.folder.identity == folder.identity:
                outputs = {name: output for name, output in outputs.items() if name not in cure.removes}
                outputs |= {output.name: output for output in cure.writes}
        for name, output in outputs.items():
            original = Path(folder.join(name))
            if is_scaffolding(name):
                continue
            if os.path.islink(original) and not os.path.exists(original):
                self._add_link(original, inner / name)
            else:
                self.outputs.append(_renamed(output, str(inner / name)))
                self.access[inner / name] = Access.for_file(original)

    def _add_link(self, link: Path, inner: Path) -> None:
        self.links[inner] = os.readlink(link)
        self.access[inner] = Access.of(link)

    def make_folders(self, top: Path) -> None:
        """Make the folders under `top`. Their owner may write to them until `finish_folders`."""
        for inner in self.folder_times:
            (top / inner).mkdir(mode=stat.S_IRWXU, exist_ok=True)
            access = self.access[inner]
            access._replace(mode=access.mode | stat.S_IRWXU).give_to(top / inner)

    def write_files(self, top: Path, progress: Progress | None) -> None:
        write_privately(self.outputs, top, progress)
        for inner, target in self.links.items():
            (top / inner).symlink_to(target)
        for inner, access in self.access.items():
            if inner not in self.folder_times:
                access.give_to(top / inner)

    def finish_folders(self, top: Path) -> None:
        for inner, time in self.folder_times.items():
            self.access[inner].give_to(top / inner)
            with suppress(OSError):  # Only its owner may set a folder's time.
                os.utime(top / inner, ns=(time, time))

    def holds_all_in(self, top: Path) -> bool:
        """Whether the copy has a file or folder for each one under `top`."""
        present = (path.relative_to(top) for path in top.rglob("*"))
        return all(
            inner in self.access or is_scaffolding(inner.parts[0]) or inner == Path(_UNFINISHED_MARK)
            for inner in present
        )


def _copy_folder(top: Folder, cures: list[Cure], destination: Path, progress: Progress | None) -> None:
    """A new folder appears all at once. Into one that exists the files move one by one, behind a mark."""
    tree = _Tree(cures)
    tree.add(top, Path(), [])
    with staged(destination, size=sum(output.size for output in tree.outputs)) as stage:
        tree.make_folders(stage.folder)
        tree.write_files(stage.folder, progress)
        (stage.folder / _UNFINISHED_MARK).write_bytes(_mark_for(top.path))
        _require_free(destination, top.path)
        if destination.is_dir():
            if not tree.holds_all_in(destination):
                raise _exists(destination)
            stage.commit_first(_UNFINISHED_MARK)
            tree.make_folders(destination)
        # With these files, a checkpoint looks finished.
        stage.commit_folder(last=[out.name for out in tree.outputs if out.name.endswith((LATEST, "_state.json"))])
    (destination / _UNFINISHED_MARK).unlink()
    tree.finish_folders(destination)


def _renamed(output: OutputFile, name: str) -> OutputFile:
    other = copy(output)
    other.name = name
    return other
