"""An archive as a folder, so that a path can lead into it."""

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.formats.containers.archives import Member


class ArchiveFolder(Folder):
    """An archive, or a folder inside one. `members` has their names from here on."""

    def __init__(self, path: str, members: list[Member], parent: Folder | None = None) -> None:
        self.path, self._members, self._parent = path, members, parent

    def list(self) -> tuple[dict[str, Source], dict[str, Folder]]:
        files: dict[str, Source] = {}
        below: dict[str, list[Member]] = {}
        for member in self._members:
            name, _, rest = member.name.partition("/")
            if rest:
                below.setdefault(name, []).append(member._replace(name=rest))
            else:
                files[name] = member.source
        return files, {name: ArchiveFolder(self.join(name), members, self) for name, members in below.items()}

    def head(self, name: str, length: int) -> bytes:
        # A peek would give a damaged member's bytes up to the damage, and raise nothing.
        return self.files[name].read(0, min(length, self.files[name].size))

    @property
    def parent(self) -> Folder | None:
        return self._parent
