"""Damage that a check finds in the data of a file whose description is sound."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint


class Damage(NamedTuple):
    finding: Finding
    storages: Sequence[Storage] = ()
    """Those whose bytes cannot be trusted."""


def with_damage(checkpoint: Checkpoint, damage: Iterable[Damage]) -> Checkpoint:
    """The checkpoint with a fault for each damage that lies in its weights. Damage elsewhere stops no conversion."""
    findings = {_place(storage): each.finding for each in damage for storage in each.storages}
    if checkpoint.faults or not findings:
        return checkpoint
    places = map(_place, checkpoint.storages_of_weights())
    return checkpoint.adding(faults=dict.fromkeys(findings[place] for place in places if place in findings))


def _place(storage: Storage) -> tuple[str, int]:
    """Equal for two readings of one storage."""
    return storage.source.path, storage.offset
