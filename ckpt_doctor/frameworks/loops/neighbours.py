"""The other saves of a run, which show what a whole save has."""

from collections.abc import Callable, Iterator

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.loaders.discovery.steps import step_name

_MOST_LOOKED_AT = 3


def neighbours(folder: Folder) -> Iterator[Folder]:
    """A few readable folders of the same series: first the older ones, then the newer, each from the nearest on."""
    own = step_name(folder.name)
    if own is None or folder.parent is None or not _can_list(folder.parent):
        return
    numbers = {}
    for name, other in folder.parent.folders.items():
        named = step_name(name)
        if named and named.stem == own.stem and named.number != own.number:
            numbers[other] = named.number
    in_order = sorted(numbers, key=numbers.__getitem__)
    older = [other for other in reversed(in_order) if numbers[other] < own.number]
    newer = [other for other in in_order if numbers[other] > own.number]
    yield from filter(_can_list, older[:_MOST_LOOKED_AT] + newer[:_MOST_LOOKED_AT])


def lacking(folder: Folder, whole: Folder | None, matters: Callable[[str], object]) -> list[str]:
    """The files and folders that matter which a whole save has, and this one does not."""
    if whole is None:
        return []
    present = set(names_in(folder))
    return [name for name in names_in(whole) if matters(name) and name not in present]


def names_in(folder: Folder) -> list[str]:
    return [*folder.files, *folder.folders]


def _can_list(folder: Folder) -> bool:
    try:
        return folder.files is not None
    except CheckpointError:
        return False
