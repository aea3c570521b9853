"""The `--trust` patterns to suggest for some unknown names: few, and enough for all of them."""

import glob
from collections.abc import Iterable
from os.path import commonprefix

from ckpt_doctor.analyzer.safety.aliases import comes_with_torch
from ckpt_doctor.pickles.nodes import Global

_MOST_PATTERNS = 4
_LONGEST_PATTERN = 200


def trust_flags(names: Iterable[Global]) -> list[str] | None:
    """The flags that trust all these names, as words of a command. None if that would take too many.

    A few names are spelled out. Of more, those of one package become a wildcard, unless the package is Python's, numpy
    or torch, which have far too much in them to vouch for.
    """
    names = set(names)
    by_package: dict[str, list[Global]] = {}
    for name in sorted(names, key=str):
        by_package.setdefault(name.module.partition(".")[0], []).append(name)
    patterns = []
    for package, members in by_package.items():
        is_many = len(names) > _MOST_PATTERNS and len(members) > 1
        if is_many and package.isidentifier() and not comes_with_torch(members[0]):
            shared = commonprefix([name.module.split(".") for name in members])  # noqa: RUF071  # These are no paths.
            patterns.append(f"{glob.escape('.'.join(shared))}.*")
        else:
            patterns += [glob.escape(str(name)) for name in members]  # A file must not smuggle in a wildcard.
    if len(patterns) > _MOST_PATTERNS or any(len(pattern) > _LONGEST_PATTERN for pattern in patterns):
        return None
    return [word for pattern in patterns for word in ("--trust", pattern)]
