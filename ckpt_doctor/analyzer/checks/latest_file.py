"""DeepSpeed's `latest` file, which names the tag folder to load."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed

_LONGEST = 1024


def read_latest(folder: Folder) -> str | None:
    source = folder.files.get("latest")
    if source is None:
        return None
    return source.read(0, min(source.size, _LONGEST)).decode("utf-8-sig", "replace").strip().rstrip("/")


def check_latest(folder: Folder, tags: list[str]) -> Iterator[Finding]:
    """`tags` are the DeepSpeed tag folders directly inside."""
    try:
        latest = read_latest(folder)
    except CheckpointError as failure:
        yield failure.finding
        return
    rewrite = Help("choose a tag with --tag, or point it at the newest complete one", command("repair", folder.path))
    if latest is None and tags:
        message = f"it is missing, so DeepSpeed finds no checkpoint, though there is {listed(tags)}"
        yield error(Code.MISSING_FILE, folder.join("latest"), message, rewrite)
    elif latest is not None and latest not in tags and tags:
        content = f"names {latest[:100]!r}" if latest else "is empty"
        message = f"it {content}, but the tags here are {listed(tags)}"
        yield error(Code.MISSING_FILE, folder.join("latest"), message, rewrite)
    elif latest and latest.startswith("global_step") and not tags and "latest_universal" not in folder.files:
        message = f"it names {latest[:100]!r}, but no ZeRO shards are here, so training cannot resume"
        yield error(
            Code.MISSING_FILE, folder.join("latest"), message, "fetch that folder; if it is gone, delete latest"
        )
