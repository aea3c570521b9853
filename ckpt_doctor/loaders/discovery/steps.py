"""The steps that folders are named after, and the order of a run's saves."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ckpt_doctor.core.io.folders import Folder, LocalFolder
from ckpt_doctor.core.patterns import regex

_STEP_FOLDER = regex(
    r"(?P<tmp>tmp-)?(?P<stem>checkpoint|ckpt|(?:global_)?step|iter(?:ation)?|epoch)(?P<sign>[-_=]?)(?P<step>[0-9]{1,18})"
)


class StepName(NamedTuple):
    """A name such as checkpoint-500, global_step8 or epoch=3."""

    stem: str
    number: int
    is_temporary: bool
    """Trainer's name for a save that has not ended."""
    is_trainers: bool

    @property
    def step(self) -> int | None:
        return None if self.stem == "epoch" else self.number


def step_name(name: str) -> StepName | None:
    """None for a name that tells no step or epoch."""
    match = _STEP_FOLDER.fullmatch(name)
    if match is None:
        return None
    is_trainers = (match["stem"], match["sign"]) == ("checkpoint", "-")
    return StepName(match["stem"], int(match["step"]), bool(match["tmp"]), is_trainers)


def subfolders_of(folder: Folder) -> dict[str, Folder]:
    """The folders inside, and any link that is named like a save and leads nowhere. Listing such a one raises."""
    dangling = {
        name: LocalFolder(folder.join(name), folder)
        for name in filter(_STEP_FOLDER.fullmatch, folder.files)
        if os.path.islink(folder.join(name)) and not os.path.exists(folder.join(name))
    }
    return folder.folders | dangling if dangling else folder.folders


def series(folders: Iterable[Folder]) -> list[Folder]:
    """The folders from oldest to newest, or none unless they are one series such as step_500 and step_1000."""
    named: dict[Folder, StepName] = {}
    for folder in folders:
        name = step_name(folder.name)
        if name is None:
            return []
        named[folder] = name
    if len({name.stem for name in named.values()}) > 1:
        return []
    return sorted(named, key=lambda folder: (named[folder].number, not named[folder].is_temporary))


def named_step(name: str) -> int | None:
    """The step in a name that Trainer gave, such as checkpoint-500."""
    named = step_name(name)
    return named.number if named and named.is_trainers else None


def last_number(name: str) -> int | None:
    """The last number in a name such as epoch=3-step=500.ckpt, which is the best guess at its step."""
    numbers = re.findall("[0-9]{1,18}", name)
    return int(numbers[-1]) if numbers else None
