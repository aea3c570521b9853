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
from ckpt_doctor.loaders.formats.detection import HEAD_SIZE, starts_like_a_checkpoint
from ckpt_doctor.loaders.formats.json_files import read_json_object

PathLike = str | os.PathLike[str]


@dataclass(eq=False, repr=False)
class Candidate:
    """Files that would be one checkpoint, going by their names. None has been parsed yet."""

    layout: str
    """file, trainer-state, hub-shards, deepspeed, dcp, dtensor-ranks, megatron or universal."""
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
        group = names.group_of(name)
        return group[1] if group and self.layout == "hub-shards" else name

    @cached_property
    def is_training_state(self) -> bool:
        """Named like an optimizer, a scheduler or the like, which lie beside the weights."""
        name = self.folders[0].name if self.layout == "dcp" else next(iter(self.sources), "")
        # What `convert --with-state` keeps under state/ has a tree beside it.
        tree = f"{name.removesuffix('.safetensors')}.tree.json"
        is_saved_state = any(tree in folder.files for folder in self.folders[:1])
        return self.layout == "trainer-state" or is_saved_state or bool(names.STATE_FILE.fullmatch(name))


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
    """Raises `CheckpointError` if the path cannot be reached."""
    folder, file = locate(path)
    found = Survey(file.path if file else folder.path if folder else "", folder, file)
    if file is not None:
        found.candidates.append(_candidate_of(file, folder))
    elif folder is not None:
        _walk(found, folder)
    return found


def _candidate_of(file: Source, folder: Folder | None) -> Candidate:
    """One rank's file, or an index, stands for its whole set. One Hub shard is a file like any other."""
    if folder is not None and names.group_of(file.name) and not names.HUB_SHARD.fullmatch(file.name):
        siblings = {**folder.files, file.name: file}
        for candidate in _grouped(folder, siblings):
            if file.name in candidate.sources:
                return candidate
    layout = "trainer-state" if file.name.endswith(".json") and "trainer_state" in file.name else "file"
    return Candidate(layout, file.path, [folder] if folder else [], {file.name: file})


def _walk(found: Survey, top: Folder) -> None:
    seen: set[str] = set()
    pending = [top]
    while pending:
        folder = pending.pop()
        try:
            if folder.identity in seen or (folder is not top and "pyvenv.cfg" in folder.files):
                continue
            seen.add(folder.identity)
            inside = [child for name, child in folder.folders.items() if not names.is_ignored_folder(name)]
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
            found.candidates += _candidates_in(folder, found.findings)
            pending += reversed(inside)


def _spanning_subfolders(folder: Folder) -> Candidate | None:
    if "zero" in folder.folders and "optimizer_state.pt" in folder.folders["zero"].files:
        layout = "universal"
    elif any(
        names.MEGATRON_FOLDER.fullmatch(name) and any(map(names.MEGATRON_FILE.fullmatch, child.files))
        for name, child in folder.folders.items()
    ):
        layout = "megatron"
    else:
        return None
    return Candidate(layout, folder.path, [folder], dict(_torch_files_under(folder, depth=3)))


def _torch_files_under(folder: Folder, depth: int) -> Iterator[tuple[str, Source]]:
    yield from ((name, file) for name, file in folder.files.items() if name.endswith(".pt") and name[:2] != "._")
    for name, child in folder.folders.items() if depth else ():
        yield from ((f"{name}/{inner}", file) for inner, file in _torch_files_under(child, depth - 1))


def _grouped(folder: Folder, files: dict[str, Source]) -> list[Candidate]:
    keys = {name: key for name in files if not names.is_ignored_file(name) and (key := names.group_of(name))}
    indexes = {name: _named_by_index(files[name]) for name in keys if names.HUB_INDEX.fullmatch(name)}
    groups = {keys[name]: Candidate("hub-shards", folder.path, [folder], {name: files[name]}) for name in indexes}
    # An index may call its shards anything. Unless they have an index of their own, their whole series is its.
    adopted = {names.group_of(shard): groups[keys[index]] for index, shards in indexes.items() for shard in shards}
    for name, key in keys.items():
        if key in groups or key not in adopted:
            groups.setdefault(key, Candidate(key[0], folder.path, [folder], {})).sources[name] = files[name]
        else:
            adopted[key].sources[name] = files[name]
    for index, shards in indexes.items():
        groups[keys[index]].sources |= {name: files[name] for name in shards if name in files}
    return list(groups.values())


def _candidates_in(folder: Folder, findings: list[Finding]) -> Iterator[Candidate]:
    groups = _grouped(folder, folder.files)
    yield from groups
    taken = {name for group in groups for name in group.sources}
    for name, file in folder.files.items():
        if name in taken or names.is_ignored_file(name):
            continue
        if names.UNFINISHED.fullmatch(name):
            help = "the save or download that wrote it did not end; if none is running, delete it"
            findings.append(warning(Code.UNFINISHED_SAVE, file.path, "a temporary file was left behind", help))
        elif name == names.TRAINER_STATE:
            yield Candidate("trainer-state", file.path, [folder], {name: file})
        elif names.CHECKPOINT_FILE.fullmatch(name):
            yield Candidate("file", file.path, [folder], {name: file})
        elif _starts_like_a_checkpoint(file):
            yield Candidate("file", file.path, [folder], {name: file}, is_guess=True)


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
