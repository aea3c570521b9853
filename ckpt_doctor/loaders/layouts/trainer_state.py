"""`trainer_state.json` as a checkpoint without weights, so that it can be scanned, shown and converted."""

from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.single import checkpoint_of
from ckpt_doctor.loaders.trainer.state import load_trainer_state


def load(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    (source,) = candidate.sources.values()
    return checkpoint_of(load_trainer_state(source), choice.key)


def check(checkpoint: Checkpoint, files: FileCache) -> Checkpoint:
    """There is nothing to hold one file against."""
    return checkpoint
