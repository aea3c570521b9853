"""A torch file that someone unzipped: a folder with data.pkl, data/ and version."""

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Extent, Joined, Source

PICKLE = "data.pkl"
STORAGE_FOLDERS = ("data", "constants")
_SMALL_MEMBERS = (PICKLE, "constants.pkl", "byteorder", "version")


class Unzipped(Joined):
    """The files of such a folder end to end, under the path of its pickle."""

    def __init__(self, members: dict[str, Source]) -> None:
        super().__init__(members[PICKLE].path, [Extent(each, 0, each.size) for each in members.values()])
        self.members = members


def unzipped(folder: Folder) -> Unzipped | None:
    """None unless the folder is one."""
    if PICKLE not in folder.files or not ("version" in folder.files or ".data" in folder.folders):
        return None
    members = {name: folder.files[name] for name in _SMALL_MEMBERS if name in folder.files}
    try:
        for inside in filter(folder.folders.__contains__, STORAGE_FOLDERS):
            members |= {f"{inside}/{name}": file for name, file in folder.folders[inside].files.items()}
        # A project's own data.pkl may lie beside a file called version, but it refers to no storage.
        start = members[PICKLE].peek(0, 1 << 16)
    except CheckpointError:
        return None  # Loading data.pkl alone reports it.
    is_torchs = "byteorder" in members or b"storage" in start
    return Unzipped(members) if is_torchs else None
