"""Takes tokens and passwords out of what a file holds."""

from typing import Any

from ckpt_doctor.analyzer.checks.secrets import is_secret
from ckpt_doctor.core.values.tree import Instance, children
from ckpt_doctor.pickles.nodes import Call, Mapping, pairs


def blank_secrets(root: Any) -> int:
    """Blank each secret in place, in a pickle's nodes or in the values built from them. Returns how many there were.

    A field becomes None. A word in a list, such as a command line, becomes an empty string.
    """
    blanked = 0
    seen: set[int] = set()
    pending = [root]
    while pending:
        holder = pending.pop()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        for container, place, blank in _secrets_in(holder):
            container[place] = blank
            blanked += 1
        pending += _held_by(holder)
    return blanked


def _secrets_in(holder: Any) -> list[tuple[Any, Any, str | None]]:
    """Each secret directly in `holder`, as the list or dict that has it, its place there, and its replacement."""
    if isinstance(holder, list):
        return [(holder, index, "") for index, word in enumerate(holder) if is_secret(None, word)]
    if isinstance(holder, dict):
        return [(holder, key, None) for key, value in holder.items() if is_secret(key, value)]
    if isinstance(holder, Instance):
        return _secrets_in(holder.items) + _secrets_in(holder.fields)
    if isinstance(holder, (Mapping, Call)):
        entries = holder.entries or []
        return [(entries, 2 * index + 1, None) for index, entry in enumerate(pairs(entries)) if is_secret(*entry)]
    return []


def _held_by(holder: Any) -> list[Any]:
    if isinstance(holder, Call):
        return [holder.args, holder.states, holder.elements, *(holder.entries or ())]
    if isinstance(holder, Mapping):
        return holder.entries
    return [child for _, child in children(holder)]
