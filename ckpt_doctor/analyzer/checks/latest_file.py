"""DeepSpeed's `latest` file, which names the tag folder to load."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery.tags import LATEST, LATEST_UNIVERSAL, read_latest


def check_latest(folder: Folder, tags: list[str]) -> Iterator[Finding]:
    """Find a `latest` that DeepSpeed cannot follow. `tags` are the tag folders directly inside."""
    try:
        latest = read_latest(folder)
    except CheckpointError as failure:
        yield failure.finding
        return
    path = folder.join(LATEST)
    if not tags:
        if latest and latest.meant.startswith("global_step") and LATEST_UNIVERSAL not in folder.files:
            message = f"it names {latest.meant[:100]!r}, but no ZeRO shards are here, so training cannot resume"
            yield error(Code.MISSING_FILE, path, message, "fetch that folder; if it is gone, delete latest")
        return
    rewrite = Help("choose a tag with --tag, or point it at the newest complete one", command("repair", folder.path))
    if latest is None:
        message = f"it is missing, so DeepSpeed finds no checkpoint, though there is {listed(tags)}"
        yield error(Code.MISSING_FILE, path, message, rewrite)
    elif latest.meant not in tags:
        content = f"names {latest.meant[:100]!r}" if latest.meant else "is empty"
        yield error(Code.MISSING_FILE, path, f"it {content}, but the tags here are {listed(tags)}", rewrite)
    elif latest.named not in tags:
        message = f"it was saved with a byte order mark or as UTF-16, so DeepSpeed cannot find {latest.meant}"
        yield warning(Code.MISSING_FILE, path, message, Help("write it again as plain text", rewrite.command))
