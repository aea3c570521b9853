"""The two files in which Megatron names the iteration to load."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery.megatron import (
    LATEST_PROGRESS,
    PROGRESS,
    TRACKER,
    iterations_in,
    named_in_progress,
    read_trackers,
    tracker_text,
)
from ckpt_doctor.loaders.discovery.steps import subfolders_of


def check_trackers(folder: Folder) -> Iterator[Finding]:
    """Find a tracker that Megatron cannot follow, or two that disagree, in a folder that has iterations."""
    iterations = iterations_in(folder)
    if not iterations:
        return
    try:
        trackers = read_trackers(folder)
    except CheckpointError as failure:
        yield failure.finding
        return
    if not trackers:
        return
    (file, named), *others = trackers.items()
    present = [name for name in trackers.values() if name in subfolders_of(folder)]
    if named not in present:
        message = f"it {_says(named)}, but the iterations here are {listed(reversed(iterations))}"
        help = _point_to(present[0] if present else iterations[-1], trackers, folder)
        yield error(Code.MISSING_FILE, folder.join(file), message, help)
    elif others and trackers[TRACKER] != named:
        message = (
            f"it {_says(trackers[TRACKER])}, but {LATEST_PROGRESS} names {named}. "
            "Megatron 0.21 goes by that file, and older releases by this one"
        )
        yield warning(Code.AMBIGUOUS, folder.join(TRACKER), message, _point_to(present[-1], trackers, folder))


def _says(iteration: str) -> str:
    return f"names {iteration}" if iteration else "holds no iteration"


def _point_to(iteration: str, trackers: dict[str, str], folder: Folder) -> str:
    """How to have all trackers name this iteration."""
    steps = []
    if trackers.get(LATEST_PROGRESS, iteration) != iteration:
        can_copy = _records_its_own_name(subfolders_of(folder)[iteration])
        steps.append(f"copy its {PROGRESS} over {LATEST_PROGRESS}" if can_copy else f"delete {LATEST_PROGRESS}")
    if trackers.get(TRACKER) != iteration:
        steps.append(f"write {tracker_text(iteration)} into {TRACKER}")
    return f"give {folder.join(iteration)} as the path, or {' and '.join(steps)}"


def _records_its_own_name(iteration: Folder) -> bool:
    """One that was renamed, as to `release`, does not."""
    try:
        return PROGRESS in iteration.files and named_in_progress(iteration.files[PROGRESS]) == iteration.name
    except CheckpointError:
        return False
