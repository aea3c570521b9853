"""The names of weights: the wrappers that add to them, and renaming."""

from collections.abc import Collection
from typing import NamedTuple

WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Where torch.compile, activation checkpointing and FSDP keep the module that they wrap, at any depth."""
PARALLEL_ATTRIBUTE = "module"
"""Where DDP and DeepSpeed's engine keep it. A layer of the user's may have this name too."""
WRAPPER_PREFIXES = (f"{PARALLEL_ATTRIBUTE}.", "_orig_mod.", "_forward_module.")
"""What wrappers around a whole model put in front of every name. The last is Lightning's."""


class Renaming(NamedTuple):
    """What `--strip-prefix` and `--rename` do: first the prefixes come off, then each replacement is made in turn."""

    prefixes: tuple[str, ...] = ()
    replacements: tuple[tuple[str, str], ...] = ()

    def apply(self, name: str) -> str:
        if self.prefixes:
            name = self._stripped(name)
        for old, new in self.replacements:
            name = name.replace(old, new)
        return name

    def _stripped(self, name: str) -> str:
        """Take each prefix off once, with its dot, whenever it is in front: wrappers stack in either order."""
        unused = [prefix for prefix in self.prefixes if prefix]
        while prefix := next((prefix for prefix in unused if name.startswith(prefix)), None):
            name = name.removeprefix(prefix).removeprefix(".")
            unused.remove(prefix)
        return name

    def idle_prefixes(self, names: Collection[str]) -> list[str]:
        """The prefixes that come off none of the names."""
        idle = []
        for prefix in self.prefixes:
            without = Renaming(tuple(other for other in self.prefixes if other != prefix))
            if all(self._stripped(name) == without.apply(name) for name in names):
                idle.append(prefix)
        return idle

    def idle_replacements(self, names: Collection[str]) -> list[str]:
        """The old texts that are in none of the names when their turn comes."""
        idle = []
        for turn, (old, _) in enumerate(self.replacements):
            earlier = Renaming(self.prefixes, self.replacements[:turn])
            if not any(old in earlier.apply(name) for name in names):
                idle.append(old)
        return idle

    @property
    def parts(self) -> list[str]:
        """The texts that are taken out of the names."""
        return [*self.prefixes, *(old for old, _ in self.replacements)]

    @property
    def flags(self) -> list[str]:
        """The arguments of `convert` that do the same."""
        flags = []
        for prefix in self.prefixes:
            flags += ["--strip-prefix", prefix]
        for old, new in self.replacements:
            flags += ["--rename", f"{old}={new}"]
        return flags


def unwrapping(names: Collection[str]) -> Renaming:
    """The renaming that takes out what wrappers have certainly added to these names."""
    prefixes = []
    while names and (prefix := _common_wrapper(names)):
        prefixes.append(prefix)
        names = [name.removeprefix(prefix) for name in names]
    return Renaming(tuple(prefixes), inner_wrappers(names))


def inner_wrappers(names: Collection[str]) -> tuple[tuple[str, str], ...]:
    """A replacement for each wrapper of a submodule that shows in these names."""
    parts = (f"{attribute}." for attribute in WRAPPER_ATTRIBUTES)
    return tuple((part, "") for part in parts if any(part in name for name in names))


def _common_wrapper(names: Collection[str]) -> str | None:
    return next((prefix for prefix in WRAPPER_PREFIXES if all(name.startswith(prefix) for name in names)), None)
