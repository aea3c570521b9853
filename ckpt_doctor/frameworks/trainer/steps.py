"""Finds an optimizer, a scheduler or a state that is from another step than the rest of its checkpoint."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error, warning
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.counters import Count, is_same_file, optimizer_count, scheduler_steps
from ckpt_doctor.frameworks.loops.neighbours import neighbours
from ckpt_doctor.frameworks.loops.shortfalls import use_another_save
from ckpt_doctor.frameworks.trainer.folder import SCHEDULER, TrainerFolder
from ckpt_doctor.loaders.discovery.names import TRAINER_STATE
from ckpt_doctor.loaders.discovery.steps import named_step


def check_steps(trainer: TrainerFolder, loaded: Loaded) -> Iterator[Finding]:
    """Hold the counters against the state's step.

    In a healthy save they can lag behind it: both stand still at an fp16 overflow, and both start again after a resume
    without their files. So only counters that disagree with each other, or run ahead, prove a mix-up.
    """
    step, folder = trainer.step, trainer.folder
    optimizer = _optimizer(loaded)
    scheduler_count = scheduler_steps(trainer.root(SCHEDULER))
    scheduler = None if scheduler_count is None else Count(folder.join(SCHEDULER), scheduler_count)
    counts = [count for count in (optimizer, scheduler) if count]
    odd = [count for count in counts if count.steps != step]
    if step is None or not odd:
        return
    help = use_another_save(folder, "replace it with the file of this save")
    if all(count.steps == named_step(folder.name) for count in counts):
        message = f"it is from step {step}, and the rest of the checkpoint from step {counts[0].steps}"
        yield error(Code.MIXED_SHARDS, folder.join(TRAINER_STATE), message, help)
        return
    for count in odd:
        message = f"it has counted {count.steps} steps, and the checkpoint is of step {step}"
        if count is optimizer and trainer.tags:
            continue  # DeepSpeed's own count drifts from Trainer's when an epoch ends between two updates.
        if count.steps > step or _is_copied_from_a_neighbour(trainer, optimizer) or _lags_alone(count, odd, optimizer):
            yield error(Code.MIXED_SHARDS, count.path, f"{message}, so it is from another save", help)
        elif trainer.args.get("fp16") is False and count is odd[0] and not trainer.tags:
            yield warning(Code.MIXED_SHARDS, count.path, f"{message}: it is from another save, or was reset", help)


def _optimizer(loaded: Loaded) -> Count | None:
    for checkpoint in loaded.checkpoints:
        if checkpoint.optimizer_steps is not None:
            return Count(checkpoint.path, checkpoint.optimizer_steps)
    return optimizer_count(loaded)


def _lags_alone(count: Count, odd: list[Count], optimizer: Count | None) -> bool:
    """Whether the scheduler lags behind an optimizer that is up to date.

    The reverse proves nothing: a parameter that was frozen for a while, or an optimizer that is reset on purpose, lags.
    """
    return optimizer is not None and count is not optimizer and count.steps < optimizer.steps and odd == [count]


def _is_copied_from_a_neighbour(trainer: TrainerFolder, optimizer: Count | None) -> bool:
    if optimizer is None or optimizer.steps == trainer.step:
        return False
    name = optimizer.path.rpartition("/")[2]
    own = trainer.folder.files.get(name)
    return any(is_same_file(own, other.files.get(name)) for other in neighbours(trainer.folder))
