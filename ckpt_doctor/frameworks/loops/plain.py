"""A hand-written loop: one file with weights and an optimizer, or a folder that has them apart."""

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.loop import Resume, TrainingLoop
from ckpt_doctor.frameworks.loops.neighbours import lacking, names_in, neighbours
from ckpt_doctor.frameworks.loops.shortfalls import missing_state, no_optimizer
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.datasets import layouts_in
from ckpt_doctor.loaders.discovery.steps import last_number, step_name
from ckpt_doctor.loaders.layouts.optimizer_state import empty_optimizer_entry, has_optimizer_state

_OCCASIONAL = regex(r"best|final")
"""Files that a loop adds to only some of its saves."""


def _owns_folder(folder: Folder) -> bool:
    """Whether it has one optimizer's file or folder, or the files of several ranks, which may hold one."""
    if any(layout.has_ranks for layout in layouts_in(folder)):
        return True
    if any(map(step_name, folder.folders)):  # A run.
        return False
    optimizers = [name for name in names_in(folder) if names.OPTIMIZER_FILE.fullmatch(name) and _is_saved(name)]
    return len(optimizers) == 1 or (bool(optimizers) and step_name(folder.name) is not None)


def holds_optimizer_apart(loaded: Loaded) -> bool:
    """Whether a folder has an optimizer in a file whose name does not tell, such as training_state.pt.

    If those files have several numbers, it is a run whose saves lie side by side.
    """
    own = [file for file in loaded.files if loaded.top_name(file.path) == file.source.name]
    return len({last_number(file.source.name) for file in own if has_optimizer_state([file], [])}) == 1


def _is_saved(name: str) -> bool:
    """Whether the name is a folder's or a checkpoint file's, and not a config's or a script's."""
    return "." not in name or bool(names.CHECKPOINT_FILE.fullmatch(name))


def _owns_file(loaded: Loaded) -> bool:
    if not loaded.checkpoints:
        return False
    return has_optimizer_state(loaded.files, loaded.checkpoints) or bool(_empty_entry(loaded))


def _empty_entry(loaded: Loaded) -> str | None:
    return next(filter(None, (empty_optimizer_entry(each.state) for each in loaded.checkpoints)), None)


def _examine(loaded: Loaded) -> Resume | None:
    folder = loaded.folder
    steps = [each.step for each in loaded.checkpoints if each.step is not None]
    step = max(steps) if steps else last_number(loaded.path.rpartition("/")[2])
    world_size = next((each.world_size for each in loaded.checkpoints), None)
    if folder is not None and (missing := _lacking(folder)):
        lost = [missing_state(folder, missing, "may fail, since the save before has more files")]
        return Resume(step, world_size, obstacles=lost, findings=lost)
    if loaded.checkpoints and has_optimizer_state(loaded.files, loaded.checkpoints):
        return Resume(step, world_size)
    if entry := _empty_entry(loaded):
        empty = [no_optimizer(loaded.path, f"it holds no optimizer state: its entry {entry} is None")]
        return Resume(step, world_size, obstacles=empty, findings=empty)
    is_damaged = any(finding.spoils_save and finding.code != Code.DIVERGED for finding in loaded.findings)
    # A model that was only exported is no save. What is damaged and lies among saves may have been one.
    return Resume(step, world_size) if is_damaged and (folder is None or step_name(folder.name)) else None


def _lacking(folder: Folder) -> list[str]:
    """The files that the save before has and this one does not. A number in a name may be the step or a rank."""
    own = step_name(folder.name)
    previous = next(neighbours(folder), None)
    before = step_name(previous.name) if previous else None
    if own is None or before is None or before.number > own.number:
        return []
    return lacking(folder, previous, lambda name: _is_state(name) and last_number(name) is None)


def _is_state(name: str) -> bool:
    if _OCCASIONAL.search(name):
        return False
    return _is_saved(name) and bool(names.STATE_FILE.fullmatch(name) or name.startswith(("model", "pytorch_model")))


PLAIN = TrainingLoop("plain", "training", _examine, _owns_folder, _owns_file)
