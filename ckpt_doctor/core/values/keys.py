"""Following a dotted key, such as `state_dict.model`, down a tree of values."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckpt_doctor.core.values.tree import Value, children, key_text

Children = Callable[[Value], Iterable[tuple[Value, Value]]]


class Followed(NamedTuple):
    """How far a key led."""

    place: str
    value: Value
    rest: str
    """The end of the key, which names nothing in `value`. Empty if the whole key was followed."""
    beside: list[tuple[str, Value]]
    """All that was passed on the way down, by dotted path."""


def is_under(name: str, key: str) -> bool:
    """Whether a dotted name is the key itself or lies below it."""
    return f"{name}.".startswith(f"{key}.")


def follow(root: Value, key: str, children_of: Children = children) -> Followed:
    """Follow the key as far as it leads. Names may hold dots, so at each level the longest that fits is taken."""
    prefix, value, rest = "", root, key
    beside: list[tuple[str, Value]] = []
    while rest:
        named = [(key_text(name), child) for name, child in children_of(value)]
        fitting = [entry for entry in named if is_under(rest, entry[0])]
        if not fitting:
            break
        taken = max(fitting, key=lambda entry: len(entry[0]))
        beside += [(prefix + entry[0], entry[1]) for entry in named if entry is not taken]
        name, value = taken
        prefix, rest = f"{prefix}{name}.", rest[len(name) + 1 :]
    return Followed(prefix.removesuffix("."), value, rest, beside)
