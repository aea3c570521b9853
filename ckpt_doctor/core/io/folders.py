"""Folders of sources, listed once and only when asked."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from ckpt_doctor.core.findings import os_failure
from ckpt_doctor.core.io.sources import LocalFile, Source, absolute
from ckpt_doctor.core.text import natural_order

_MOST_SORTED_WORD_BY_WORD = 64


def _in_order(names: Collection[str]) -> list[str]:
    """Names so that rank 10 comes after rank 9. Of very many, that holds among those that differ in one number."""
    if len(names) <= _MOST_SORTED_WORD_BY_WORD:
        return sorted(names, key=natural_order)
    return sorted(sorted(names), key=len)


class Folder(ABC):
    """A local or remote folder.

    A name from a file is only ever looked up in a listing, so it cannot lead outside.
    """

    path: str

    @abstractmethod
    def list(self) -> tuple[Mapping[str, Source], dict[str, "Folder"]]:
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
    def _listing(self) -> tuple[Mapping[str, Source], dict[str, "Folder"]]:
        files, folders = self.list()
        if isinstance(files, dict):
            files = {name: files[name] for name in _in_order(files)}
        return files, {name: folders[name] for name in _in_order(folders)}

    @property
    def files(self) -> Mapping[str, Source]:
        return self._listing[0]

    @property
    def special_files(self) -> Sequence[str]:
        """The names of the pipes and devices inside, which are not among the files, since reading them would block."""
        return ()

    def head(self, name: str, length: int) -> bytes:
        """The first bytes of a file inside."""
        return self.files[name].peek(0, length)

    @property
    def folders(self) -> dict[str, "Folder"]:
        return self._listing[1]

    def join(self, name: str) -> str:
        return name if self.path == "." else f"{self.path.rstrip('/')}/{name}"


class LocalFolder(Folder):
    def __init__(self, path: str, parent: Folder | None = None) -> None:
        self.path = path.rstrip("/") or "/"
        self._parent = parent
        self._special: Sequence[str] = ()

    def list(self) -> tuple[Mapping[str, Source], dict[str, Folder]]:
        files, special = [], []
        folders: dict[str, Folder] = {}
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if entry.is_file(follow_symlinks=False):  # The listing tells that, without a call for each.
                        files.append(entry.name)
                    elif os.path.isdir(entry.path):
                        folders[entry.name] = LocalFolder(self.join(entry.name), self)
                    elif os.path.isfile(entry.path) or not os.path.exists(entry.path):
                        files.append(entry.name)
                    else:
                        special.append(entry.name)
        except OSError as failure:
            raise os_failure(self.path, failure) from failure
        self._special = special
        return _LocalFiles(self, _in_order(files)), folders

    @property
    def special_files(self) -> Sequence[str]:
        return self._special

    def head(self, name: str, length: int) -> bytes:
        # A third of the calls that a source would make, for each of a dataset's files.
        try:
            descriptor = os.open(f"{self.path}/{name}", os.O_RDONLY)
            try:
                return os.read(descriptor, length)
            finally:
                os.close(descriptor)
        except OSError as failure:
            raise os_failure(self.join(name), failure) from failure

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


class _LocalFiles(Mapping[str, Source]):
    """The files of a local folder. The size and time of each are noted when it is first asked for."""

    def __init__(self, folder: Folder, names: list[str]) -> None:
        self._folder = folder
        self._sources: dict[str, Source | None] = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Source:
        source = self._sources[name]
        if source is None:
            source = self._sources[name] = LocalFile.at(self._folder.join(name))
        return source

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
