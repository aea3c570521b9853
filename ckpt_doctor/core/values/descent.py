"""Recursion without the call stack, since a file chooses how deep it nests."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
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


PENDING: Any = object()
"""Stands for a result that takes a descent."""


class Rewriter(ABC):
    """The frame for making one tree from another, with what is shared or cyclic in the old one staying so.

    `visit` makes the result for one value, and calls `each` for what that value holds. A result that is filled
    afterwards must be given to `record` first, since its contents may refer back to it.
    """

    leaves: tuple[type, ...] = ()
    """The types whose values stay as they are."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.results: dict[int, Any] = {}
        self._originals: list[Any] = []  # Kept alive, or the id of a short-lived one would be used again.

    @abstractmethod
    def visit(self, value: Any) -> Descent[Any]: ...

    def rewrite(self, root: Any) -> Any:
        return descend(self.each([root]), self.path)[0]

    def at_once(self, value: Any) -> Any:
        """Give the result if it takes no descent, and else `PENDING`."""
        return value if isinstance(value, self.leaves) else self.results.get(id(value), PENDING)

    def each(self, values: Iterable[Any], into: list[Any] | None = None) -> Descent[list[Any]]:
        """Rewrite values in order, and append the results to a list."""
        results = [] if into is None else into
        for value in values:
            result = self.at_once(value)
            if result is PENDING:
                result = self.record(value, (yield self.visit(value)))
            results.append(result)
        return results

    def record(self, original: Any, result: T) -> T:
        """Note a value's result, and give the one that counts: if a cycle has made one meanwhile, it is that."""
        self._originals.append(original)
        return self.results.setdefault(id(original), result)  # type: ignore[no-any-return]


class Allowance:
    """Counts values while shared references are expanded, which can double at every level."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.left = limit("values")

    def spend(self, count: int = 1) -> None:
        self.left -= count
        if self.left < 0:
            raise over_limit("values", self._path, "too many values once shared references are expanded")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Stop the cycle collector. Building millions of nodes makes no garbage, yet it would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
