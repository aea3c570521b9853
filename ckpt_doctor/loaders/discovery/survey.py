"""Lists what a path holds: which files are a checkpoint's, and which of them belong together."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, os_failure, refusal, warning
from ckpt_doctor.core.io.folders import Folder, LocalFolder
from ckpt_doctor.core.io.sources import LocalFile, Source
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.megatron import is_bookkeeping
from ckpt_doctor.loaders.discovery.registry import (
    DCP,
    HUB_SHARDS,
    LAYOUTS,
    SINGLE_FILE,
    TRAINER_STATE,
    FileSet,
    Layout,
    set_of,
)
from ckpt_doctor.loaders.discovery.steps import subfolders_of
from ckpt_doctor.loaders.formats.detection import HEAD_SIZE, starts_like_a_checkpoint
from ckpt_doctor.loaders.formats.json_files import read_json_object

PathLike = str | os.PathLike[str]


@dataclass(eq=False, repr=False)
class Candidate:
    """Files that would be one checkpoint, going by their names. None has been parsed yet."""

    layout: Layout
    path: str
    folders: list[Folder]
    """Where the files lie: one folder, or one per node."""
    sources: dict[str, Source]
    is_guess: bool = False
    """Found by its first bytes alone, so it raises no finding if it turns out to be something else."""

    @property
    def model_name(self) -> str:
        """The name that `from_pretrained` would know its weights by, whether they are sharded or not."""
        name = next(iter(self.sources))
        return self.layout.group(name) or name

    @cached_property
    def is_training_state(self) -> bool:
        """Whether it is named like an optimizer, a scheduler or the like, which lie beside the weights."""
        name = self.folders[0].name if self.layout.is_named_by_folder else next(iter(self.sources), "")
        if not self.layout.holds_weights or names.STATE_FILE.fullmatch(name):
            return True
        if self.layout in (SINGLE_FILE, DCP) and self.folders and is_bookkeeping(name, self.folders[0]):
            return True
        # What `convert --with-state` keeps under state/ has a tree beside it.
        return bool(self.folders) and f"{name.removesuffix('.safetensors')}.tree.json" in self.folders[0].files


@dataclass(eq=False, repr=False)
class Survey:
    """What one PATH holds."""

    path: str
    folder: Folder | None
    """The path itself, or the folder that it lies in. None for a lone URL."""
    file: Source | None
    candidates: list[Candidate] = field(default_factory=list)
    folders: list[Folder] = field(default_factory=list)
    """The path and all the folders examined under it. Empty if the path is a file."""
    findings: list[Finding] = field(default_factory=list)


def as_paths(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)] or ["."]


def locate(path: str) -> tuple[Folder | None, Source | None]:
    """A folder and None, or a file and the folder that it lies in."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", path):
        from ckpt_doctor.backends.remote import locate_remote

        return locate_remote(path)
    path = os.path.expanduser(path)
    try:
        os.stat(path)
    except OSError as failure:
        raise os_failure(path, failure) from failure
    if os.path.isdir(path):
        return LocalFolder(path), None
    if not os.path.isfile(path):
        raise refusal(Code.NOT_A_CHECKPOINT, path, "it is a pipe or a device", "save it to a file first")
    return LocalFolder(os.path.dirname(path) or "."), LocalFile.at(path)


def survey(path: str) -> Survey:
    """List the candidates under a path. Raises `CheckpointError` if it cannot be reached."""
    folder, file = locate(path)
    if file is not None:
        return Survey(file.path, folder, file, [_candidate_of(file, folder)])
    assert folder is not None
    return survey_folder(folder)


def survey_folder(top: Folder) -> Survey:
    """List the candidates in a folder and below it. A folder inside that cannot be listed becomes a finding."""
    found = Survey(top.path, top, None)
    seen: set[str] = set()
    pending = [top]
    while pending:
        folder = pending.pop()
        try:
            if folder.identity in seen or (folder is not top and "pyvenv.cfg" in folder.files):
                continue
            seen.add(folder.identity)
            inside = [child for name, child in subfolders_of(folder).items() if not names.is_ignored_folder(name)]
            whole = _spanning_subfolders(folder)
        except CheckpointError as failure:
            if folder is top:
                raise
            found.findings.append(failure.finding)
            continue
        found.folders.append(folder)
        if whole:
            found.candidates.append(whole)
        else:
            found.candidates += _candidates_in(folder)
            found.findings += _leftovers_in(folder)
            pending += reversed(inside)
    return found


def _candidate_of(file: Source, folder: Folder | None) -> Candidate:
    """One rank's file, or an index, stands for its whole set. One Hub shard is a file like any other."""
    if folder is not None and set_of(file.name) and not names.HUB_SHARD.fullmatch(file.name):
        siblings = {**folder.files, file.name: file}
        for candidate in _grouped(folder, siblings):
            if file.name in candidate.sources:
                return candidate
    is_of_a_rank = folder and names.MEGATRON_FILE.fullmatch(file.name) and names.MEGATRON_FOLDER.fullmatch(folder.name)
    if is_of_a_rank and folder and folder.parent and (whole := _spanning_subfolders(folder.parent)):
        return whole
    is_state = file.name.endswith(".json") and "trainer_state" in file.name
    return Candidate(
        TRAINER_STATE if is_state else SINGLE_FILE, file.path, [folder] if folder else [], {file.name: file}
    )


def _spanning_subfolders(folder: Folder) -> Candidate | None:
    for layout in LAYOUTS:
        if sources := layout.gather(folder):
            return Candidate(layout, folder.path, [folder], sources)
    return None


def _grouped(folder: Folder, files: dict[str, Source]) -> list[Candidate]:
    """A candidate for each set of files that belong together."""
    sets = {name: found for name in files if not names.is_ignored_file(name) and (found := set_of(name))}
    indexes = {name: _named_by_index(files[name]) for name in sets if names.HUB_INDEX.fullmatch(name)}
    groups = {sets[name]: Candidate(HUB_SHARDS, folder.path, [folder], {name: files[name]}) for name in indexes}
    # An index may call its shards anything. Unless they have an index of their own, their whole series is its.
    adopted: dict[FileSet | None, Candidate] = {}
    for index, shards in indexes.items():
        adopted |= {set_of(shard): groups[sets[index]] for shard in shards}
    for name, file_set in sets.items():
        if file_set not in groups and file_set not in adopted:
            groups[file_set] = Candidate(file_set.layout, folder.path, [folder], {})
        candidate = groups[file_set] if file_set in groups else adopted[file_set]
        candidate.sources[name] = files[name]
    for index, shards in indexes.items():
        groups[sets[index]].sources |= {name: files[name] for name in shards if name in files}
    return list(groups.values())


def _candidates_in(folder: Folder) -> Iterator[Candidate]:
    groups = _grouped(folder, folder.files)
    yield from groups
    taken = {name for group in groups for name in group.sources}
    for name, file in folder.files.items():
        if name in taken or names.is_ignored_file(name) or names.UNFINISHED.fullmatch(name):
            continue
        if name == names.TRAINER_STATE:
            yield Candidate(TRAINER_STATE, file.path, [folder], {name: file})
        elif names.CHECKPOINT_FILE.fullmatch(name):
            yield Candidate(SINGLE_FILE, file.path, [folder], {name: file})
        elif _starts_like_a_checkpoint(file):
            yield Candidate(SINGLE_FILE, file.path, [folder], {name: file}, is_guess=True)


def _leftovers_in(folder: Folder) -> Iterator[Finding]:
    for name, file in folder.files.items():
        if names.UNFINISHED.fullmatch(name) and not names.is_ignored_file(name):
            help = "the save or download that wrote it did not end; if none is running, delete it"
            yield warning(Code.UNFINISHED_SAVE, file.path, "a temporary file was left behind", help)


def _named_by_index(index: Source) -> list[str]:
    try:
        weight_map = read_json_object(index, Code.BAD_INDEX, "").get("weight_map")
    except CheckpointError:
        return []  # Its loader reports that.
    named = weight_map.values() if isinstance(weight_map, dict) else ()
    return list(dict.fromkeys(name for name in named if isinstance(name, str)))


def _starts_like_a_checkpoint(file: Source) -> bool:
    if file.is_remote and names.PLAINLY_OTHER.fullmatch(file.name):
        return False  # Each look is a request.
    try:
        return starts_like_a_checkpoint(file.read(0, min(HEAD_SIZE, file.size)))
    except CheckpointError:
        return False
