"""Where the input of a repair lies, and where its result will."""

import os

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.text import is_url
from ckpt_doctor.loaders.discovery.names import TRAINER_STATE
from ckpt_doctor.loaders.discovery.steps import named_step
from ckpt_doctor.loaders.discovery.survey import locate
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.formats.containers.folder import ArchiveFolder


def is_inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it, going by the names alone."""
    return os.path.commonpath([os.path.abspath(path), os.path.abspath(folder)]) == os.path.abspath(folder)


def is_really_inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it, once all links are followed."""
    return is_inside(os.path.realpath(path), os.path.realpath(folder))


def finished_name(name: str) -> str:
    """The name that Trainer gives a checkpoint once its save has ended. Any other name stays as it is."""
    return name if named_step(name) is None else name.removeprefix("tmp-")


def finished_path(path: str) -> str:
    above, name = os.path.split(path)
    return os.path.join(above, finished_name(name))


def place_of_input(path: str) -> str:
    """The local file or folder that PATH means. Raises `CheckpointError` if there is none."""
    if is_url(path):
        raise misuse("PATH", "repair needs files on a disk, not a URL", "download the checkpoint first")
    expanded = os.path.expanduser(path).rstrip("/") or path
    if not os.path.lexists(expanded):
        if os.path.isdir(finished_path(expanded)):
            return finished_path(expanded)  # An earlier run of the same command renamed it.
        above, name = os.path.split(expanded)
        if name in (TRAINER_STATE, LATEST):
            help = Help("to have it rebuilt, give its folder", command("repair", above or "."))
            raise refusal(Code.MISSING_FILE, path, "no such file", help)
    folder, file = locate(path)
    if isinstance(folder, ArchiveFolder):
        raise misuse("PATH", "repair changes nothing inside an archive", "unpack it, and repair what comes out")
    if file is not None:
        return file.path
    assert folder is not None
    return folder.path
