"""One row of the table of known names."""

from collections.abc import Iterator
from typing import NamedTuple

from ckpt_doctor.analyzer.safety.risk.usage import Usage

READS_FILES = "reads a local file"


class Known(NamedTuple):
    about: str
    usage: Usage
    names: str
    """Words. One that ends in a colon is a module, or several joined by `|`, and the words after it are in it."""
    call_does: str = ""
    """The harm that a call outside that usage can do. Such a name must not be handed around as a value either."""

    def members(self) -> Iterator[tuple[str, str]]:
        modules: list[str] = []
        for word in self.names.split():
            if word.endswith(":"):
                modules = word[:-1].split("|")
            else:
                yield from ((module, word) for module in modules)
