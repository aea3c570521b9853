"""Bounds on what a file may make us do, set above anything that users bring."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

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
}
_ALWAYS_HARMLESS = 16_000_000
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
