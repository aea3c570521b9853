"""Recursion without the call stack, since a file chooses how deep it nests."""

import gc
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ckpt_doctor.core.limits import limit, over_limit

T = TypeVar("T")
Descent = Generator[Any, Any, T]


def descend(root: Descent[T], path: str) -> T:
    """Run a recursive generator, in which `result = yield visit(child)` stands for a call."""
    deepest = limit("depth")
    stack: list[Descent[Any]] = [root]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
        except StopIteration as returned:
            stack.pop()
            result = returned.value
        else:
            result = None
            if len(stack) > deepest:
                raise over_limit("depth", path, "values are nested too deeply")
    return result  # type: ignore[no-any-return]


class Allowance:
    """Counts values while shared references are expanded, which can double at every level."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._left = limit("values")

    def spend(self, count: int = 1) -> None:
        self._left -= count
        if self._left < 0:
            raise over_limit("values", self._path, "too many values once shared references are expanded")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building millions of nodes makes no garbage, yet the cycle collector would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
