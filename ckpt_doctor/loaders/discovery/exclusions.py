"""The paths that `--exclude` names."""

import re
from collections.abc import Sequence
from fnmatch import translate


class Exclusions:
    """Globs, in which `*` also matches a slash.

    Each is held against the name and against the path from the PATH on, at any depth. One with a slash is also held
    against the whole path as it is printed.
    """

    def __init__(self, globs: Sequence[str] = ()) -> None:
        spelled = [glob.removeprefix("./").removeprefix("**/").rstrip("/") for glob in globs]
        self._inside = [re.compile(f"(?s:.*/)?{translate(glob)}") for glob in spelled if glob]
        self._whole = [re.compile(translate(glob)) for glob in spelled if "/" in glob]

    def __bool__(self) -> bool:
        return bool(self._inside)

    def has_file(self, path: str, top: str) -> bool:
        """Whether a file is excluded by its own path. `top` is the PATH that led to it."""
        if not self._inside:
            return False
        inside = path.rpartition("/")[2] if path == top else path.removeprefix(f"{top}/")
        whole = path.removeprefix("./")
        return any(glob.match(inside) for glob in self._inside) or any(glob.match(whole) for glob in self._whole)

    def has_folder(self, path: str, top: str) -> bool:
        """Whether all of a folder under `top` is excluded, as by `data` or `data/*`."""
        return self.has_file(path, top) or self.has_file(f"{path}/", top)

    def has_member(self, path: str, top: str) -> bool:
        """Whether a member of an archive is excluded, by its own path or by that of a folder around it."""
        while self._inside and path and path != top:
            if self.has_file(path, top):
                return True
            path = path.rpartition("/")[0]
        return False


NONE = Exclusions()
