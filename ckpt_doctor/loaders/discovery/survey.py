"""Lists what a path holds: which files are a checkpoint's, and which of them belong together."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, warning
from ckpt_doctor.core.io.compression import inflate
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.text import is_url
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.datasets import is_bulk, notable_names
from ckpt_doctor.loaders.discovery.exclusions import NONE, Exclusions
from ckpt_doctor.loaders.discovery.locating import locate as locate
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
from ckpt_doctor.loaders.discovery.tooling import is_conda_environment, is_virtual_environment
from ckpt_doctor.loaders.formats.containers.folder import ArchiveFolder
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, is_path_file, signature_of, starts_like_a_checkpoint
from ckpt_doctor.loaders.formats.torch.unzipped import PICKLE, Unzipped, unzipped
from ckpt_doctor.pickles.skimming import FIRST_OPCODES

PathLike = str | os.PathLike[str]
_LONGEST_PATH_FILE = 1 << 20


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

    @property
    def is_lone_index(self) -> bool:
        """Whether it is the index of Hub shards, with none of the shards."""
        return all(map(names.HUB_INDEX.fullmatch, self.sources))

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

    @property
    def is_in_archive(self) -> bool:
        """Whether the path is an archive, or leads into one."""
        return isinstance(self.folder, ArchiveFolder)

    def holds(self, path: str) -> bool:
        """Whether a path of a report is this one or lies under it."""
        if self.path == ".":
            return not path.startswith(("/", "../")) and not is_url(path)
        return path == self.path or path.startswith(f"{self.path.rstrip('/')}/")


def as_paths(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)] or ["."]


def survey(path: str, excluded: Exclusions = NONE) -> Survey:
    """List the candidates under a path. Raises `CheckpointError` if it cannot be reached."""
    folder, file = locate(path)
    if file is not None:
        candidates = [] if excluded.has_file(file.path, file.path) else [_candidate_of(file, folder)]
        return Survey(file.path, folder, file, candidates)
    assert folder is not None
    return survey_folder(folder, excluded)


def survey_folder(top: Folder, excluded: Exclusions = NONE) -> Survey:
    """List the candidates in a folder and below it. A folder inside that cannot be listed becomes a finding."""
    found = Survey(top.path, top, None)
    seen: set[str] = set()
    pending = [top]
    while pending:
        folder = pending.pop()
        try:
            if folder.identity in seen or (folder is not top and _is_environment(folder)):
                continue
            seen.add(folder.identity)
            inside = [
                child
                for name, child in subfolders_of(folder).items()
                if not (names.is_ignored_folder(name) or excluded.has_folder(child.path, top.path))
            ]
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
            notable = [name for name in notable_names(folder) if not names.is_ignored_file(name)]
            if excluded:
                notable = [name for name in notable if not excluded.has_file(folder.join(name), top.path)]
            own = list(_candidates_in(folder, notable))
            found.candidates += own
            found.findings += _leftovers_in(folder, notable)
            if not any(isinstance(each.sources.get(PICKLE), Unzipped) for each in own):
                pending += reversed(inside)
    return found


def _is_environment(folder: Folder) -> bool:
    return is_virtual_environment(folder) or is_conda_environment(folder)


def _candidate_of(file: Source, folder: Folder | None) -> Candidate:
    """One rank's file, or an index, stands for its whole set. One Hub shard is a file like any other."""
    if folder is not None and set_of(file.name) and not names.HUB_SHARD.fullmatch(file.name):
        siblings = {**folder.files, file.name: file}
        for candidate in _grouped(
            folder, siblings, [name for name in (*notable_names(folder), file.name) if not names.is_ignored_file(name)]
        ):
            if file.name in candidate.sources:
                return candidate
    is_of_a_rank = folder and names.MEGATRON_FILE.fullmatch(file.name) and names.MEGATRON_FOLDER.fullmatch(folder.name)
    if is_of_a_rank and folder and folder.parent and (whole := _spanning_subfolders(folder.parent)):
        return whole
    is_state = file.name.endswith(".json") and "trainer_state" in file.name
    sources = {file.name: _with_its_storages(file, folder)}
    return Candidate(TRAINER_STATE if is_state else SINGLE_FILE, file.path, [folder] if folder else [], sources)


def _spanning_subfolders(folder: Folder) -> Candidate | None:
    for layout in LAYOUTS:
        if sources := layout.gather(folder):
            return Candidate(layout, folder.path, [folder], sources)
    return None


def _grouped(folder: Folder, files: Mapping[str, Source], wanted: list[str]) -> list[Candidate]:
    """A candidate for each set of files that belong together, if one of them is wanted."""
    wanted_sets = set(filter(None, map(set_of, wanted)))
    if not wanted_sets:
        return []
    sets = {
        name: found
        for name in dict.fromkeys([*notable_names(folder), *wanted])
        if (found := set_of(name)) and found in wanted_sets and not names.is_ignored_file(name)
    }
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


def _candidates_in(folder: Folder, notable: list[str]) -> Iterator[Candidate]:
    """A dataset's files are not opened here. Only `scan` looks at them, later."""
    groups = _grouped(folder, folder.files, notable)
    yield from groups
    taken = {name for group in groups for name in group.sources}
    for_risk_only: dict[str, bool] = {}
    for name in notable:
        if name in taken or names.UNFINISHED.fullmatch(name):
            continue
        if name == names.TRAINER_STATE:
            yield Candidate(TRAINER_STATE, folder.join(name), [folder], {name: folder.files[name]})
        elif names.CHECKPOINT_FILE.fullmatch(name):
            file = folder.files[name]
            # Of a dataset of pickles, the first stands for all.
            group = name.rpartition(".")[2] if is_bulk(folder, name) else name
            if group not in for_risk_only:
                for_risk_only[group] = _is_for_risk_only(file)
            if not for_risk_only[group]:
                yield Candidate(SINGLE_FILE, file.path, [folder], {name: _with_its_storages(file, folder)})
        elif _starts_like_a_checkpoint(file := folder.files[name]):
            yield Candidate(SINGLE_FILE, file.path, [folder], {name: file}, is_guess=True)


def _with_its_storages(file: Source, folder: Folder | None) -> Source:
    """The data.pkl of an unzipped torch file stands for all of it."""
    return (unzipped(folder) or file) if folder is not None and file.name == PICKLE else file


def _is_for_risk_only(file: Source) -> bool:
    """Whether it has a checkpoint's suffix by right, and is none: a path file, or a pickle that joblib compressed."""
    is_small_pth = file.name.endswith(".pth") and file.size <= _LONGEST_PATH_FILE
    if not (is_small_pth or file.name.endswith((".pkl", ".pickle"))):
        return False
    try:
        head = file.peek(0, HEAD_SIZE)
        if is_small_pth:
            return is_path_file(file.name, head)
        signature = signature_of(head)
        if signature is None or signature.codec is None:
            return False
        return next(inflate(file, signature.codec), b"\0")[0] in FIRST_OPCODES
    except CheckpointError:
        return False


def _leftovers_in(folder: Folder, notable: list[str]) -> Iterator[Finding]:
    for name in filter(names.UNFINISHED.fullmatch, notable):
        help = "the save or download that wrote it did not end; if none is running, delete it"
        yield warning(Code.UNFINISHED_SAVE, folder.join(name), "a temporary file was left behind", help)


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
