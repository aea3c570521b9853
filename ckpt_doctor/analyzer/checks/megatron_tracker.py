"""Megatron's latest_checkpointed_iteration.txt, which names the iteration to load."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery.megatron import TRACKER, iterations_in, read_tracker, tracker_text
from ckpt_doctor.loaders.discovery.steps import subfolders_of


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
    if named is None or named in subfolders_of(folder):
        return
    newest, content = iterations[-1], f"names {named}" if named else "holds no iteration"
    message = f"it {content}, but the iterations here are {listed(reversed(iterations))}"
    help = f"give {folder.join(newest)} as the path, or write {tracker_text(newest)} into it"
    yield error(Code.MISSING_FILE, folder.join(TRACKER), message, help)
