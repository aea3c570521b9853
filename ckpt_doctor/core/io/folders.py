"""Folders of sources, listed once and only when asked."""

import os
from abc import ABC, abstractmethod
from functools import cached_property

from ckpt_doctor.core.findings import os_failure
from ckpt_doctor.core.io.sources import LocalFile, Source, absolute
from ckpt_doctor.core.text import natural_order


class Folder(ABC):
    """A local or remote folder.

    A name from a file is only ever looked up in a listing, so it cannot lead outside.
    """

    path: str

    @abstractmethod
    def list(self) -> tuple[dict[str, Source], dict[str, "Folder"]]:
        """The files and the folders directly inside, by name."""

    @property
    @abstractmethod
    def parent(self) -> "Folder | None": ...

    @property
    def identity(self) -> str:
        """A key that is equal for all spellings of one folder."""
        return self.path

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @cached_property
    def _listing(self) -> tuple[dict[str, Source], dict[str, "Folder"]]:
        files, folders = self.list()
        return (
            {name: files[name] for name in sorted(files, key=natural_order)},
            {name: folders[name] for name in sorted(folders, key=natural_order)},
        )

    @property
    def files(self) -> dict[str, Source]:
        return self._listing[0]

    @property
    def folders(self) -> dict[str, "Folder"]:
        return self._listing[1]

    def join(self, name: str) -> str:
        return name if self.path == "." else f"{self.path.rstrip('/')}/{name}"


class LocalFolder(Folder):
    def __init__(self, path: str, parent: Folder | None = None) -> None:
        self.path = path.rstrip("/") or "/"
        self._parent = parent

    def list(self) -> tuple[dict[str, Source], dict[str, Folder]]:
        files: dict[str, Source] = {}
        folders: dict[str, Folder] = {}
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    path = self.join(entry.name)
                    if os.path.isdir(path):
                        folders[entry.name] = LocalFolder(path, self)
                    elif os.path.isfile(path) or not os.path.exists(path):  # No pipes or devices: they block.
                        files[entry.name] = LocalFile.at(path)
        except OSError as failure:
            raise os_failure(self.path, failure) from failure
        return files, folders

    @property
    def parent(self) -> Folder | None:
        if self._parent is None and self.identity != "/":
            above = os.path.dirname(self.identity)
            spelled = os.path.normpath(os.path.join(self.path, ".."))
            self._parent = LocalFolder(spelled if os.path.realpath(spelled) == above else above)
        return self._parent

    @cached_property
    def identity(self) -> str:
        return os.path.realpath(absolute(self.path))

    @property
    def name(self) -> str:
        return os.path.basename(os.path.normpath(absolute(self.path)))
