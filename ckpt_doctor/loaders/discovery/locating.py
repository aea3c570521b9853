"""From a PATH to the folder or the file that it names: on a disk, at a URL, or inside an archive."""

import os

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, os_failure, refusal
from ckpt_doctor.core.io.folders import Folder, LocalFolder
from ckpt_doctor.core.io.members import Inflated
from ckpt_doctor.core.io.sources import LocalFile, Source
from ckpt_doctor.core.text import is_url, listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.containers.archives import Archive, container_of, open_archive
from ckpt_doctor.loaders.formats.containers.folder import ArchiveFolder
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, TAR, ZIP, Signature

Place = tuple[Folder | None, Source | None]
_TORCH_MEMBERS = ("version", ".data/version", "archive_format")


def locate(path: str) -> Place:
    """A folder and None, or a file and the folder that it lies in.

    An archive is a folder, and a compressed file stands for what it holds.
    """
    (folder, file), inside = _outermost(path)
    if file is None:
        return folder, None
    return _descend(folder, file, [part for part in inside if part not in ("", ".")])


def _outermost(path: str) -> tuple[Place, list[str]]:
    """The file or folder that is really there, and the rest of the path, which lies inside that file."""
    if is_url(path):
        return _outermost_remote(path)
    path = os.path.expanduser(path)
    try:
        os.stat(path)
    except NotADirectoryError as failure:
        parts = path.split("/")
        for count in range(1, len(parts)):
            if os.path.isfile(outer := "/".join(parts[:count])):
                return _local_file(outer), parts[count:]
        raise os_failure(path, failure) from failure
    except OSError as failure:
        raise os_failure(path, failure) from failure
    if os.path.isdir(path):
        return (LocalFolder(path), None), []
    if not os.path.isfile(path):
        raise refusal(Code.NOT_A_CHECKPOINT, path, "it is a pipe or a device", "save it to a file first")
    return _local_file(path), []


def _local_file(path: str) -> Place:
    return LocalFolder(os.path.dirname(path) or "."), LocalFile.at(path)


def _outermost_remote(url: str) -> tuple[Place, list[str]]:
    from ckpt_doctor.backends.remote import locate_remote

    try:
        return locate_remote(url), []
    except CheckpointError as failure:
        # Each try is a request, so only a part that is named like an archive is taken for one.
        parts = url.split("/")
        count = next((n for n in range(4, len(parts)) if names.ARCHIVE.fullmatch(parts[n - 1])), None)
        if failure.finding.code != Code.MISSING_FILE or count is None:
            raise
        folder, file = locate_remote("/".join(parts[:count]))
        if file is None:
            raise
        return (folder, file), parts[count:]


def _descend(folder: Folder | None, file: Source, inside: list[str]) -> Place:
    while archive := _as_archive(file, is_entered=bool(inside)):
        folder = ArchiveFolder(file.path, archive.members)
        if archive.is_one_stream and not inside:
            inside = [archive.members[0].name]
        while inside and inside[0] in folder.folders:
            folder = folder.folders[inside.pop(0)]
        if not inside:
            return folder, None
        if inside[0] not in folder.files:
            help = f"{folder.path} holds {listed([*folder.files, *folder.folders], 8) or 'nothing'}"
            raise refusal(Code.MISSING_FILE, folder.join(inside[0]), "the archive has no such member", help)
        file = folder.files[inside.pop(0)]
    if inside:
        raise refusal(Code.MISSING_FILE, "/".join([file.path, *inside]), f"{file.name} is no archive", "check the path")
    return folder, file


def _as_archive(file: Source, *, is_entered: bool) -> Archive | None:
    """The file's members, unless it is a checkpoint itself. Raises `CheckpointError` for a damaged archive.

    What is named like a torch file has to be one, since that is how it will be opened.
    """
    if not is_entered and (names.NEVER_AN_ARCHIVE.fullmatch(file.name) or not file.size):
        return None
    try:
        kind = container_of(file.name, file.peek(0, HEAD_SIZE))
    except CheckpointError:
        if is_entered:
            raise
        return None  # Loading it reports that.
    if kind is None:
        return None
    archive = open_archive(file, kind)
    if not is_entered and _is_checkpoint(archive, kind):
        return None
    if archive.faults:
        raise CheckpointError(archive.faults[0])
    if archive.is_one_stream and isinstance(stream := archive.members[0].source, Inflated):
        stream.require_intact()
    return archive


def _is_checkpoint(archive: Archive, kind: Signature) -> bool:
    """Whether torch wrote it. A zip without a directory may be a torch file that was cut, which we can still read."""
    members = {member.name for member in archive.members}
    if kind is TAR:
        return {"sys_info", "pickle"} <= members
    if kind is not ZIP:
        return False
    roots = {name.removesuffix(own) for name in members for own in _TORCH_MEMBERS if name.endswith(f"/{own}")}
    is_torchs = [root for root in roots if f"{root}data.pkl" in members or f"{root}archive_format" in members]
    return len(is_torchs) == 1 or bool(archive.faults and not members)
