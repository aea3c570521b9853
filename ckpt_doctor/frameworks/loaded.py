"""What the loaders found in one folder or file, which is all that a library or a training loop may look at."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Loaded:
    """All that lies at `path` or below it."""

    path: str
    folder: Folder | None
    """None if the path is a file."""
    checkpoints: Sequence[Checkpoint]
    """Those that hold weights, or would if they were whole."""
    states: Sequence[Checkpoint]
    """Sets of files that hold no weights, such as an optimizer's distributed checkpoint."""
    files: Sequence[File]
    findings: Sequence[Finding]
    cache: FileCache

    def top_name(self, path: str) -> str:
        """The name directly inside the folder under which a path lies. Empty for the folder itself."""
        if self.folder is None or path == self.path:
            return ""
        return path.removeprefix(self.folder.join("")).partition("/")[0]

    def trees(self) -> Iterator[tuple[str, Value]]:
        """The path and the whole tree of each checkpoint that has one, and of each other pickled file."""
        joined = [*self.checkpoints, *self.states]
        yield from ((each.path, each.state) for each in joined if each.state is not None)
        members = {file for each in joined for file in each.files}
        yield from ((file.path, file.root) for file in self.files if file.pickles and file not in members)


class LoadedIndex:
    """Finds the part of a `Loaded` under any path at once, which a run of hundreds of checkpoints needs."""

    def __init__(self, whole: Loaded) -> None:
        self._cache = whole.cache
        self._checkpoints = _by_enclosing_path(whole.checkpoints, lambda each: each.path)
        self._states = _by_enclosing_path(whole.states, lambda each: each.path)
        self._files = _by_enclosing_path(whole.files, lambda each: each.path)
        self._findings = _by_enclosing_path(whole.findings, lambda each: each.path)

    def in_folder(self, folder: Folder) -> Loaded:
        return self._at(folder.path, folder)

    def in_file(self, path: str) -> Loaded:
        return self._at(path, None)

    def _at(self, path: str, folder: Folder | None) -> Loaded:
        return Loaded(
            path,
            folder,
            self._checkpoints.get(path, []),
            self._states.get(path, []),
            self._files.get(path, []),
            self._findings.get(path, []),
            self._cache,
        )


def enclosing_paths(path: str) -> set[str]:
    """The path and each folder above it, spelled as `Folder.path` spells them."""
    parts = path.split("/")
    above = {"/".join(parts[:count]) for count in range(1, len(parts) + 1)}
    return above | {"/" if path.startswith("/") else "."}


def _by_enclosing_path(items: Iterable[T], path_of: Callable[[T], str]) -> dict[str, list[T]]:
    index: dict[str, list[T]] = {}
    for item in items:
        for path in enclosing_paths(path_of(item)):
            index.setdefault(path, []).append(item)
    return index
