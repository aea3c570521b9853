"""What would make a resume from one of Trainer's folders fail, or go wrong silently."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.text import is_url
from ckpt_doctor.core.values.tree import walk
from ckpt_doctor.frameworks.loops.shortfalls import missing_state, use_another_save
from ckpt_doctor.frameworks.trainer.folder import INCOMPLETE_MARK, SCHEDULER, TrainerFolder, still_leads_to
from ckpt_doctor.loaders.discovery.names import TRAINER_OPTIMIZER, TRAINER_STATE
from ckpt_doctor.loaders.discovery.steps import step_name
from ckpt_doctor.loaders.trainer.fields import Version, is_of_older_release

_WEIGHTS = "the weights file"


def check_checkpoint(trainer: TrainerFolder) -> Iterator[Finding]:
    """Check a folder that was saved to be resumed for what it lacks, and its state for what a resume needs."""
    yield from _check_finished(trainer)
    yield from _check_state_is_there(trainer)
    yield from _check_rest_is_there(trainer)
    yield from check_resume_fields(trainer, trainer.version)
    yield from _check_best_checkpoint(trainer)


def _check_finished(trainer: TrainerFolder) -> Iterator[Finding]:
    folder = trainer.folder
    help = Help("if no save is running, see whether it can be completed", command("repair", folder.path))
    named = step_name(folder.name)
    if named and named.is_trainers and named.is_temporary:
        message = f"the save stopped before {folder.name} got its real name, so Trainer will not resume from it"
        yield warning(Code.UNFINISHED_SAVE, folder.path, message, help)
    if trainer.is_salvaged:
        message = "a lossy repair left the checkpoint without some of its tensors, which this file lists"
        yield warning(Code.UNFINISHED_SAVE, folder.join(INCOMPLETE_MARK), message, "to resume all the same, delete it")
    elif INCOMPLETE_MARK in folder.files:
        yield warning(Code.UNFINISHED_SAVE, folder.join(INCOMPLETE_MARK), "a just-in-time save did not end", help)


def _check_state_is_there(trainer: TrainerFolder) -> Iterator[Finding]:
    folder = trainer.folder
    if TRAINER_STATE in folder.files:
        return
    message = (
        "it is missing, so Trainer cannot resume. It is written last: the save was killed,"
        ' or raised "Object of type Tensor is not JSON serializable"'
    )
    help = Help("rebuild it, with --log FILE if you kept the console output", command("repair", folder.path))
    if missing_for_resume(trainer):
        message = "it was never written, so Trainer cannot resume"
        help = use_another_save(folder, "copy what is missing here")
    # Without an optimizer, it may as well be a copy of the weights alone.
    report = error if trainer.has_optimizer else warning
    yield report(Code.BAD_TRAINER_STATE, folder.join(TRAINER_STATE), message, help)


def missing_for_resume(trainer: TrainerFolder) -> list[str]:
    """What Trainer saves before its state, and would look for in vain."""
    missing = [] if trainer.may_have_weights else [_WEIGHTS]
    if trainer.args.get("save_only_model") is True:
        return missing
    deepspeed = trainer.args.get("deepspeed") or trainer.args.get("deepspeed_plugin")
    if not trainer.has_optimizer:
        missing.append("the global_step folder" if deepspeed else TRAINER_OPTIMIZER)
    if SCHEDULER not in trainer.folder.files and not _deepspeed_keeps_scheduler(trainer):
        missing.append(SCHEDULER)
    return missing


def _deepspeed_keeps_scheduler(trainer: TrainerFolder) -> bool:
    if not trainer.args:
        return bool(trainer.tags)
    configs = [trainer.args.get(name) for name in ("deepspeed", "deepspeed_plugin", "hf_deepspeed_config")]
    return any(path.endswith(".scheduler") for path, _ in walk(configs))


def _check_rest_is_there(trainer: TrainerFolder) -> Iterator[Finding]:
    missing = missing_for_resume(trainer)
    if not missing:
        return
    fails = (
        _WEIGHTS in missing
        or trainer.tags
        or trainer.args.get("deepspeed")
        or TRAINER_STATE not in trainer.folder.files
    )
    outcome = "fails" if fails else "silently resets both the optimizer and the learning rate schedule"
    yield missing_state(trainer.folder, missing, outcome)


def check_resume_fields(trainer: TrainerFolder, version: Version | None) -> Iterator[Finding]:
    """Fields that a state may lack only if the release that resumes from it does."""
    state = trainer.state.fields
    if not (version and trainer.state.is_whole and trainer.has_optimizer):
        return
    path = trainer.folder.join(TRAINER_STATE)
    help = Help("fill it in", command("repair", trainer.folder.path))
    callbacks = state.get("stateful_callbacks")
    if version >= (4, 40) and state.get("train_batch_size") is None:
        yield error(Code.BAD_TRAINER_STATE, path, "it has no train_batch_size: a resume raises TypeError", help)
    if version >= (4, 45) and not (isinstance(callbacks, dict) and "TrainerControl" in callbacks):
        message = "stateful_callbacks has no TrainerControl: a resumed run raises KeyError at its next save"
        if callbacks is None and is_of_older_release(state):  # As `repair --transformers` writes it.
            yield warning(Code.BAD_TRAINER_STATE, path, message, f"unless transformers is older than 4.45, {help}")
        else:
            yield error(Code.BAD_TRAINER_STATE, path, message, help)


def _check_best_checkpoint(trainer: TrainerFolder) -> Iterator[Finding]:
    recorded = trainer.state.fields.get("best_model_checkpoint")
    if not isinstance(recorded, str) or not trainer.has_optimizer:
        return
    best = trainer.best_folder(recorded, trainer.step)
    if is_url(trainer.folder.path) or still_leads_to(recorded, best.path if best else None):
        return
    message = (
        f"best_model_checkpoint is {recorded[:300]}, which {f'now lies at {best.path}' if best else 'is gone'}:"
        " a resumed run may delete the best checkpoint, or fail as it ends"
    )
    help = Help(f"before resuming, {'repoint' if best else 'clear'} it", command("repair", trainer.folder.path))
    yield warning(Code.MOVED_BEST_CHECKPOINT, trainer.folder.join(TRAINER_STATE), message, help)
