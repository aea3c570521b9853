"""An object as plain data, for the writers of JSON and of torch files."""

import datetime
import ntpath
import posixpath
from collections.abc import Callable

from ckpt_doctor.core.values.tree import Instance, Symbol, Value

_CLOCKS = {f"datetime.{kind.__name__}": kind for kind in (datetime.date, datetime.time, datetime.datetime)}


def call_parts(made: Instance) -> dict[str, Value]:
    """Name what an object was made from and filled with, besides its state. Empty parts are left out."""
    parts = {"args": made.args, "kwargs": made.kwargs, "items": made.items, "elements": made.elements}
    return {name: part for name, part in parts.items() if part}


def as_text(made: Instance) -> str | None:
    """Give a path, a date, a time or a nested class as the text that stands for it, and None for other objects."""
    match made.name, made.args, made.state:
        case "builtins.getattr", [Symbol(outer), str(inner)], None:
            return f"{outer}.{inner}"
        case name, [bytes(packed), *zone], None if name in _CLOCKS:
            return _iso_format(_CLOCKS[name], packed, zone)
        case name, parts, None if name.startswith("pathlib.") and all(isinstance(part, str) for part in parts):
            flavour = ntpath if "Windows" in name else posixpath
            return flavour.join("", *parts) or "."
    return None


def _iso_format(kind: Callable[..., Value], packed: bytes, zone: list[Value]) -> str | None:
    """Spell a pickled date or time. Gives None for malformed bytes, and for a zone that is no fixed offset."""
    try:
        match zone:
            case []:
                return str(kind(packed).isoformat())
            case [Instance("datetime.timezone", [Instance("datetime.timedelta", [int(days), int(seconds), 0]), *_])]:
                return str(kind(packed, datetime.timezone(datetime.timedelta(days, seconds))).isoformat())
    except (TypeError, ValueError, OverflowError):
        pass
    return None
