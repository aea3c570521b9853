"""Megatron's latest_checkpointed_iteration.txt, which names the iteration to load."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery.megatron import LATEST_PROGRESS, TRACKER, iterations_in, read_tracker
from ckpt_doctor.loaders.discovery.steps import last_number, subfolders_of


def check_tracker(folder: Folder) -> Iterator[Finding]:
    """Find a tracker that Megatron cannot follow, in a folder that has iterations."""
    iterations = iterations_in(folder)
    if not iterations:
        return
    try:
        named = read_tracker(folder)
    except CheckpointError as failure:
        yield failure.finding
        return
    newest = iterations[-1]
    rewrite = f"write {newest if newest == 'release' else last_number(newest)} into it"
    if named is None and LATEST_PROGRESS not in folder.files:
        message = f"it is missing, so Megatron's --load finds no checkpoint and starts afresh, though there is {newest}"
        yield warning(Code.MISSING_FILE, folder.join(TRACKER), message, f"if {newest} is whole, {rewrite}")
    elif named is not None and named not in subfolders_of(folder):
        content = f"names {named}" if named else "holds no iteration"
        message = f"it {content}, but the iterations here are {listed(reversed(iterations))}"
        yield error(
            Code.MISSING_FILE, folder.join(TRACKER), message, f"give {folder.join(newest)} as the path, or {rewrite}"
        )
