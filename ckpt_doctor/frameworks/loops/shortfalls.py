"""The findings that all training loops give for a save that lacks something."""

import re
from collections.abc import Iterable, Sequence

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, note, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.neighbours import neighbours


class LostRandomState(Finding):
    """A save that lacks only this resumes, but with other dropout masks than the unbroken run."""

    __slots__ = ()


def use_another_save(folder: Folder, words: str) -> Help:
    """The help for a save that cannot be cured: `words`, and how to find a good one if the run has others."""
    if folder.parent is None or next(neighbours(folder), None) is None:
        return Help(words)
    return Help(f"{words}, or find the last good checkpoint", command("latest", folder.parent.path))


def missing_state(folder: Folder, missing: Sequence[str], outcome: str) -> Finding:
    """The finding for files that a resume would look for in vain. `outcome` says what it then does."""
    message = f"{listed(fold_numbers(missing))} {'is' if len(missing) == 1 else 'are'} missing: a resume {outcome}"
    return warning(
        Code.MISSING_RESUME_STATE, folder.path, message, use_another_save(folder, "copy what is missing here")
    )


def no_optimizer(path: str, reason: str = "it holds no optimizer state") -> Finding:
    """The obstacle in a save of the weights alone, which is no fault."""
    return note(Code.MISSING_RESUME_STATE, path, reason, "use it as a model, or resume from a save with an optimizer")


def saved_ranks(loaded: Loaded, pattern: re.Pattern[str]) -> set[int]:
    """The ranks that left a file of this pattern, on any node. The pattern's first group is the rank."""
    folders = [each for checkpoint in loaded.checkpoints for each in checkpoint.model_folders]
    same_save = [each for each in folders if loaded.folder and each.name == loaded.folder.name]
    names = {name for folder in filter(None, [loaded.folder, *same_save]) for name in folder.files}
    return {int(match[1] or 0) for match in map(pattern.fullmatch, names) if match}


def lost_random_state(folder: Folder, missing: Iterable[str]) -> list[Finding]:
    """The finding for ranks whose random state is missing, if there are any."""
    names = list(missing)
    if not names:
        return []
    found = missing_state(folder, names, "goes on with other random numbers, and says nothing")
    return [LostRandomState(found.code, found.severity, found.path, found.message, found.help)]
