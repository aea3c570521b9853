"""Inert objects in place of those whose classes are never imported."""

from typing import Any, NamedTuple


class Pickled(NamedTuple):
    """How the file says that the real object is made."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[Any, Any]
    state: Any


class StandIn:
    """A stand-in with the object's attributes, so `args.lr` and `vars(args)` work, and the rest in `_pickled`."""

    __slots__ = ()
    _pickled: Pickled

    def __repr__(self) -> str:
        return f"<stand-in for {self._pickled.name!r}>"


class ObjectStandIn(StandIn):
    __slots__ = ("__dict__", "_pickled")


class DictStandIn(dict[Any, Any], StandIn):
    __slots__ = ("__dict__", "_pickled")


class ListStandIn(list[Any], StandIn):
    __slots__ = ("__dict__", "_pickled")
