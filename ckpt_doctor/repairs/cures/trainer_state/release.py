"""The release of transformers that a rebuilt state is written for."""

from typing import Any, NamedTuple

from ckpt_doctor.frameworks.loops.neighbours import neighbours
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder
from ckpt_doctor.loaders.trainer.fields import FIELDS, Version
from ckpt_doctor.repairs.cure import RepairJob

# Arguments that came in the same release as a field of the state, or after it.
_ARGUMENT_SINCE = {
    "tp_size": (4, 50),
    "restore_callback_states_from_checkpoint": (4, 41),
    "include_num_input_tokens_seen": (4, 36),
    "dispatch_batches": (4, 32),
}


class TargetRelease(NamedTuple):
    version: Version
    source: str
    is_exact: bool = False

    def __str__(self) -> str:
        return "transformers {}.{}".format(*self.version)


def target_release(job: RepairJob, trainer: TrainerFolder) -> TargetRelease:
    """The release that was asked for or recorded, else the oldest that fits the evidence.

    The oldest is safest, since Trainer accepts a missing field but never an extra one.
    """
    if job.transformers:
        return TargetRelease(job.transformers, "as asked", is_exact=True)
    if trainer.version:
        return TargetRelease(trainer.version, "from the config", is_exact=True)
    state = trainer.state.fields if trainer.args else _state_of_the_run(trainer)
    at_least = [FIELDS[name].since for name in {*state, *trainer.state.fields} if name in FIELDS]
    at_least += [version for name, version in _ARGUMENT_SINCE.items() if name in trainer.args]
    if "eval_strategy" in trainer.args and "evaluation_strategy" not in trainer.args:
        at_least.append((4, 51))
    if job.log is not None and job.log.is_from_transformers_5:
        return TargetRelease((5, 0), "or later, going by what it printed")
    if trainer.args or state:
        return TargetRelease(max([(4, 0), *at_least]), "or later, going by what it wrote")
    # From 4.45 on, a run that resumed without the callbacks' states crashes at its next save.
    return TargetRelease(
        max([(4, 45) if trainer.has_optimizer else (4, 36), *at_least]), "assumed: choose another with --transformers"
    )


def _state_of_the_run(trainer: TrainerFolder) -> dict[str, Any]:
    """The folder's own state if it is whole, else a neighbour's. Under FSDP nothing else tells the release."""
    for each in (trainer, *(TrainerFolder(other, trainer.files) for other in neighbours(trainer.folder))):
        if each.state.is_whole and "global_step" in each.state.fields:
            return each.state.fields
    return {}
