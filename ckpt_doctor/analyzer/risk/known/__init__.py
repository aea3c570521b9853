"""The classes and functions that ordinary checkpoints name: what each is, and how it is normally pickled."""

from ckpt_doctor.analyzer.risk.known import libraries, python, pytorch
from ckpt_doctor.analyzer.risk.known.entry import Known
from ckpt_doctor.analyzer.risk.spelling import importable
from ckpt_doctor.pickles.nodes import Global

KNOWN = {name: entry for part in (python, pytorch, libraries) for entry in part.ENTRIES for name in entry.members()}


def known(name: Global) -> Known | None:
    today = importable(name)
    return KNOWN.get((today.module, today.name))
