"""Bounds on what a file may make us do, set above anything that users bring."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, misuse, refusal
from ckpt_doctor.core.text import human_bytes

DEFAULTS: Mapping[str, int] = {
    "opcodes": 20_000_000,
    "nodes": 5_000_000,
    "pickle-bytes": 1_000_000_000,
    "depth": 2_000,
    "values": 10_000_000,
    "header-bytes": 100_000_000,
    "expansion": 100,
    "chunks": 2_500_000,
    "nesting": 4,
    "members": 100_000,
    "inflated-bytes": 50_000_000_000,
}
_ALWAYS_HARMLESS = 16_000_000
_ALWAYS_INFLATED = 256_000_000
_ALWAYS_PARSED = 4_000_000
_active: ContextVar[Mapping[str, int]] = ContextVar("limits", default=DEFAULTS)


def limit(name: str) -> int:
    return _active.get()[name]


@contextmanager
def applying(overrides: Mapping[str, int] | None) -> Iterator[None]:
    for name, value in (overrides or {}).items():
        if name not in DEFAULTS:
            raise misuse("--limit", f"there is no limit named {name!r}", f"the limits are {', '.join(DEFAULTS)}")
        if value < 1:
            raise misuse("--limit", f"{name} is {value}", "give a whole number above 0")
    token = _active.set({**_active.get(), **(overrides or {})})
    try:
        yield
    finally:
        _active.reset(token)


def over_limit(name: str, path: str, what: str) -> CheckpointError:
    message = f"{what}: past the limit {name}={limit(name):,}"
    return refusal(
        Code.OVER_LIMIT, path, message, f"if you trust the file, raise it: --limit {name}={limit(name) * 10}"
    )


def require_proportionate(size: int, stored: int, path: str) -> None:
    """Refuse `size` bytes of values that come from far fewer `stored` bytes.

    Zero strides and zip bombs let a small file describe values without end.
    """
    if size > max(_ALWAYS_HARMLESS, stored * limit("expansion")):
        raise over_limit("expansion", path, f"{human_bytes(stored)} on disk stand for {human_bytes(size)} of values")


def require_shallow(depth: int, path: str) -> None:
    """Refuse a container that is the `depth`th, counted from the outermost."""
    if depth > limit("nesting"):
        raise over_limit("nesting", path, f"it is an archive inside {depth - 1} others")


@dataclass
class Budget:
    """What one archive, with all those inside it, has made us do."""

    path: str
    size: int
    limits: Mapping[str, int]
    """Those in force when it was opened. A member may be read later, or in another process."""
    members: int = 0
    inflated: int = 0
    parsed: int = 0

    @classmethod
    def of(cls, path: str, size: int) -> "Budget":
        return cls(path, size, _active.get())

    def count_members(self, count: int) -> None:
        self.members += count
        if self.members > self.limits["members"]:
            raise self._refusal("members", "the archive has too many members")

    def inflate(self, size: int) -> None:
        self.inflated += size
        if self.inflated > self._share(_ALWAYS_INFLATED):
            raise self._refusal(
                "expansion", f"its {human_bytes(self.size)} inflate to over {human_bytes(self.inflated)}"
            )
        if self.inflated > self.limits["inflated-bytes"]:
            raise self._refusal("inflated-bytes", f"it inflates to over {human_bytes(self.inflated)}")

    def require_room_for_a_pickle(self) -> None:
        """Each pickle has limits of its own, but an archive can repeat one many times in a few bytes."""
        if self.parsed > self._share(_ALWAYS_PARSED):
            raise self._refusal("expansion", f"its {human_bytes(self.size)} hold {human_bytes(self.parsed)} of pickles")

    def _share(self, always: int) -> int:
        return max(always // DEFAULTS["expansion"], self.size) * self.limits["expansion"]

    def _refusal(self, name: str, what: str) -> CheckpointError:
        with applying(self.limits):
            return over_limit(name, self.path, what)
