"""The names of weights: the wrappers that add to them, and renaming."""

from typing import NamedTuple


class Renaming(NamedTuple):
    """What `convert` does under `flags`."""

    prefix: str = ""
    replacements: tuple[tuple[str, str], ...] = ()

    def apply(self, name: str) -> str:
        name = name.removeprefix(self.prefix)
        for old, new in self.replacements:
            name = name.replace(old, new)
        return name

    @property
    def parts(self) -> list[str]:
        return [part for part in (self.prefix, *(old for old, _ in self.replacements)) if part]

    @property
    def flags(self) -> list[str]:
        renames = (word for old, new in self.replacements for word in ("--rename", f"{old}={new}"))
        return [*(("--strip-prefix", self.prefix) if self.prefix else ()), *renames]
