"""The training loops, and the saves that they left under a path. A new loop is one module and one row here."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.frameworks.loaded import Loaded, LoadedIndex, enclosing_paths
from ckpt_doctor.frameworks.loops.accelerate import ACCELERATE
from ckpt_doctor.frameworks.loops.deepspeed import DEEPSPEED
from ckpt_doctor.frameworks.loops.lightning import LIGHTNING
from ckpt_doctor.frameworks.loops.loop import Save, TrainingLoop
from ckpt_doctor.frameworks.loops.megatron import MEGATRON
from ckpt_doctor.frameworks.loops.neighbours import neighbours
from ckpt_doctor.frameworks.loops.plain import PLAIN, holds_optimizer_apart
from ckpt_doctor.frameworks.loops.trainer import TRAINER
from ckpt_doctor.loaders.discovery.registry import set_of
from ckpt_doctor.loaders.discovery.steps import last_number, named_step
from ckpt_doctor.loaders.discovery.tags import LATEST, is_tag
from ckpt_doctor.loaders.formats.file import File

LOOPS = (TRAINER, ACCELERATE, LIGHTNING, DEEPSPEED, MEGATRON, PLAIN)
"""The first that owns a folder or a file gets it."""


def find_saves(folders: Sequence[Folder], whole: Loaded, sampled: Set[str]) -> list[Save]:
    """The saves in `folders`, which list each folder before those inside it, and among the lone files of `whole`.

    `sampled` has the paths of the checkpoints whose values were sampled.
    """
    index = LoadedIndex(whole)
    taken: set[str] = set()
    saves, unowned = [], []
    for folder in folders:
        is_inside_a_save = taken & enclosing_paths(folder.path) and named_step(folder.name) is None
        if is_inside_a_save:
            continue
        loop = loop_of(folder)
        if loop is None:
            unowned.append(folder)
            continue
        save = _save(index.in_folder(folder), loop, sampled)
        if save is not None:
            saves.append(_behind_latest(save, index))
            taken.add(folder.path)
        elif loop is not PLAIN:  # A final model: its shards are no save either, but a run's checkpoints may lie in it.
            taken.update(child.path for child in folder.folders.values() if is_tag(child))
    lone = [index.in_file(file.path) for file in whole.files if _stands_alone(file, taken)]
    saves += filter(None, (_save(loaded, loop, sampled) for loaded, loop in _owned_files(lone)))
    return [*saves, *_by_content(unowned, saves, index, sampled)]


def _by_content(unowned: list[Folder], found: list[Save], index: LoadedIndex, sampled: Set[str]) -> list[Save]:
    """The numbered folders that no name gives away as saves, and that hold no other save."""
    around_saves = {path for save in found for path in enclosing_paths(save.path)}
    saves: list[Save] = []
    for folder in reversed(unowned):
        if folder.path in around_saves or last_number(folder.name) is None:
            continue
        loaded = index.in_folder(folder)
        if loaded.checkpoints and holds_optimizer_apart(loaded) and (save := _save(loaded, PLAIN, sampled)):
            saves.append(save)
            around_saves |= enclosing_paths(folder.path)
    return saves[::-1]


def _stands_alone(file: File, taken: set[str]) -> bool:
    """Whether the file is no part of a save or of a set of rank files."""
    return set_of(file.source.name) is None and not taken & enclosing_paths(file.path)


def loop_of(folder: Folder) -> TrainingLoop | None:
    """The loop that wrote a folder. One that was cut off before it had any telling file goes by its neighbours."""
    own = _owner(folder)
    if own not in (None, PLAIN):
        return own
    inherited = next(filter(None, map(_owner, neighbours(folder))), None)
    return own if inherited in (None, DEEPSPEED) else inherited


def _owner(folder: Folder) -> TrainingLoop | None:
    return next((loop for loop in LOOPS if loop.owns_folder(folder)), None)


def _owned_files(lone: list[Loaded]) -> Iterator[tuple[Loaded, TrainingLoop]]:
    """Each file that is a save, with its loop. One too damaged to tell goes by the saves of its folder and suffix."""
    owners = {loaded: next((loop for loop in LOOPS if loop.owns_file(loaded)), None) for loaded in lone}
    by_place = {_place(loaded.path): loop for loaded, loop in owners.items() if loop}
    for loaded, loop in owners.items():
        if loop is None and loaded.files[0].errors and loaded.files[0].root is None:
            loop = by_place.get(_place(loaded.path))
        if loop is not None:
            yield loaded, loop


def _place(path: str) -> tuple[str, str]:
    return path.rpartition("/")[0], path.rpartition(".")[2]


def _save(loaded: Loaded, loop: TrainingLoop, sampled: Set[str]) -> Save | None:
    resume = loop.examine(loaded)
    if resume is None:
        return None
    diverged = None
    if any(finding.code == Code.DIVERGED for finding in loaded.findings):
        diverged = True
    elif any(checkpoint.path in sampled for checkpoint in loaded.checkpoints):
        diverged = False
    return Save(loaded, loop, resume, diverged)


def _behind_latest(save: Save, index: LoadedIndex) -> Save:
    """The save with the faults of the `latest` file beside it, if it is a tag that DeepSpeed finds through that."""
    folder = save.loaded.folder
    if folder is None or folder.parent is None or not is_tag(folder):
        return save
    faults = index.in_file(folder.parent.join(LATEST)).findings
    return replace(save, resume=replace(save.resume, obstacles=[*save.resume.obstacles, *faults]))
