"""The step at which a checkpoint was saved, from the files that know it besides its state."""

from collections.abc import Iterator
from typing import NamedTuple

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.trainer.folder import SCHEDULER, TrainerFolder
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.names import TRAINER_OPTIMIZER
from ckpt_doctor.loaders.discovery.steps import named_step
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.repairs.reading import ignoring_damage, require_read


class SavedStep(NamedTuple):
    step: int
    source: str
    doubts: list[str]


def find_step(trainer: TrainerFolder) -> SavedStep | None:
    """The step of a checkpoint, or None if nothing tells it."""
    witnesses = dict(_witnesses(trainer))
    if not witnesses:
        return None
    step = next(iter(witnesses.values()))
    # The counters can lag behind the step, but never run ahead of it. If they all do, the folder was renamed.
    counters = list(witnesses.values())[1:]
    if len(counters) > 1 and len(set(counters)) == 1:
        step = max(step, counters[0])
    source = ", ".join(name for name, value in witnesses.items() if value == step)
    doubts = [f"the step is taken as {step}, but {name} says {n}" for name, n in witnesses.items() if n != step]
    return SavedStep(step, source, doubts)


def _witnesses(trainer: TrainerFolder) -> Iterator[tuple[str, int]]:
    """Each name or file that tells the step, with that step. The most reliable comes first."""
    counts: dict[str, Value] = {"the folder's name": named_step(trainer.folder.name)}
    if trainer.tags:
        tag = trainer.tags[-1]
        counts[tag.name] = _member(_model_states(tag, trainer.files), "global_steps")
    counts[SCHEDULER] = _member(trainer.root(SCHEDULER), "last_epoch")
    moments = _member(trainer.root(TRAINER_OPTIMIZER), "state")
    counts[TRAINER_OPTIMIZER] = (
        _member(next(iter(moments.values()), None), "step") if isinstance(moments, dict) else None
    )
    for name, value in counts.items():
        with ignoring_damage():
            if (step := as_count(value)) is not None:
                yield name, step


def _model_states(tag: Folder, files: FileCache) -> Value:
    """What the first of DeepSpeed's model files in a tag holds."""
    source = next((file for name, file in tag.files.items() if names.ZERO_MODEL.fullmatch(name)), None)
    if source is None:
        return None
    file = files.load(source)
    require_read(file.errors)
    return file.root


def _member(value: Value, key: str) -> Value:
    return value.get(key) if isinstance(value, dict) else None
