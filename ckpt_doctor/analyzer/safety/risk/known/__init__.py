"""The classes and functions that ordinary checkpoints name: what each is, and how it is normally pickled."""

from functools import lru_cache

from ckpt_doctor.analyzer.safety.aliases import importable
from ckpt_doctor.analyzer.safety.risk.known import (
    arguments,
    libraries,
    megatron,
    python,
    pytorch,
    reinforcement,
    sklearn,
    timm,
    torchao,
    torchvision,
)
from ckpt_doctor.analyzer.safety.risk.known.entry import Known
from ckpt_doctor.pickles.nodes import Global

_TABLES = (python, pytorch, arguments, libraries, megatron, reinforcement, sklearn, timm, torchao, torchvision)
ENTRIES = tuple(entry for table in _TABLES for entry in table.ENTRIES)


def known(name: Global) -> Known | None:
    today = importable(name)
    if libraries.is_model_config(today):
        return libraries.MODEL_CONFIG
    return _known_in(today.module).get(today.name)


@lru_cache(maxsize=1024)
def _known_in(module: str) -> dict[str, Known]:
    """Only the rows that mention the module are parsed: a file names a handful of the table's thousands of names."""
    rows = (entry for entry in ENTRIES if f"{module}:" in entry.names or f"{module}|" in entry.names)
    return {name: entry for entry in rows for home, name in entry.members() if home == module}
