"""The Trainer of transformers: alone, under DeepSpeed or under FSDP."""

from collections.abc import Callable

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import quote
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Instance
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.loop import Resume, TrainingLoop
from ckpt_doctor.frameworks.loops.neighbours import lacking, names_in, neighbours
from ckpt_doctor.frameworks.loops.shortfalls import lost_random_state, missing_state, no_optimizer, saved_ranks
from ckpt_doctor.frameworks.trainer.checks import check_checkpoint
from ckpt_doctor.frameworks.trainer.folder import (
    INCOMPLETE_MARK,
    LONE_RNG_FILE,
    RNG_FILE,
    SCHEDULER,
    TrainerFolder,
    is_written_by_trainer,
)
from ckpt_doctor.frameworks.trainer.steps import check_steps
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.tags import LATEST

_SCALER = "scaler.pt"
_MOST_RANKS = 1 << 20
_NEVER_READ = regex(
    r"training_args\.bin|(?:generation|adapter|tokenizer|\w*processor)_config\.json|tokenizer.*|vocab.*|merges\.txt|(?:special|added)_tokens.*|chat_template.*"
)


def _examine(loaded: Loaded) -> Resume | None:
    assert loaded.folder is not None
    trainer = TrainerFolder(loaded.folder, loaded.cache)
    if not trainer.is_for_resuming:
        return None
    world_size = _world_size(trainer, loaded)
    findings = list(check_checkpoint(trainer))
    if trainer.has_optimizer and trainer.state.is_whole:
        findings += [*check_steps(trainer, loaded), *_check_scaler(trainer), *_check_ranks(trainer, loaded, world_size)]
    obstacles = [finding for finding in findings if _is_obstacle(finding, trainer)]
    if trainer.args.get("save_only_model") is True:
        obstacles.append(no_optimizer(loaded.path, "it holds no optimizer state: it was saved with save_only_model"))
    # These warnings hold for some releases or subclasses of Trainer only.
    doubts = [
        each for each in (*loaded.findings, *findings) if each.code in (Code.BAD_TRAINER_STATE, Code.MIXED_SHARDS)
    ]
    return Resume(
        trainer.step,
        world_size,
        _reads(trainer),
        obstacles,
        [finding for finding in doubts if finding.severity is Severity.WARNING],
        findings,
        loss=trainer.state.loss,
        eval_loss=trainer.state.eval_loss,
        best_step=trainer.best_step,
    )


def _is_obstacle(finding: Finding, trainer: TrainerFolder) -> bool:
    if finding.code == Code.BAD_TRAINER_STATE and names.TRAINER_STATE not in trainer.folder.files:
        return True
    return finding.spoils_save or finding.code == Code.MISSING_RESUME_STATE


def _reads(trainer: TrainerFolder) -> Callable[[str], bool]:
    """Which names a resume reads. DeepSpeed and FSDP load their own shards, and not the model beside them."""
    present = names_in(trainer.folder)
    always = {names.TRAINER_STATE, SCHEDULER, _SCALER, INCOMPLETE_MARK}
    if trainer.tags:
        shards = {LATEST, *(tag.name for tag in trainer.tags)}
        return lambda name: name in always or name in shards or bool(RNG_FILE.fullmatch(name))
    if any(map(names.FSDP_MODEL.fullmatch, present)):
        return lambda name: not (_NEVER_READ.fullmatch(name) or names.is_of_model_file(name))
    return lambda name: not _NEVER_READ.fullmatch(name)


def _world_size(trainer: TrainerFolder, loaded: Loaded) -> int | None:
    """The number of processes. The files come before the arguments, which stay as they were in a resharded save."""
    ranks = saved_ranks(loaded, RNG_FILE)
    sharded = max((each.world_size or 0 for each in (*loaded.checkpoints, *loaded.states)), default=0)
    if trainer.tags and sharded:
        return sharded
    if ranks == {0} and LONE_RNG_FILE in trainer.folder.files:
        return 1
    state = trainer.args.get("distributed_state")
    if isinstance(state, Instance) and (recorded := as_count(state.fields.get("num_processes"))):
        return recorded
    return max([sharded, *(rank + 1 for rank in ranks)]) or None


def _check_ranks(trainer: TrainerFolder, loaded: Loaded, world_size: int | None) -> list[Finding]:
    """Find the ranks without a random state. With node-local saves, this node has only those of its own ranks."""
    saved = saved_ranks(loaded, RNG_FILE)
    if saved and trainer.args.get("save_on_each_node") is True:
        return []
    if world_size in (None, 1):
        return lost_random_state(trainer.folder, [] if saved else [LONE_RNG_FILE])
    ranks = range(min(world_size or 1, _MOST_RANKS))
    return lost_random_state(trainer.folder, (f"rng_state_{rank}.pth" for rank in ranks if rank not in saved))


def _check_scaler(trainer: TrainerFolder) -> list[Finding]:
    """Find a lost gradient scaler. Only an fp16 run on a GPU has one, which the previous save shows."""
    if trainer.args.get("fp16") is False:
        return []
    missing = lacking(trainer.folder, next(neighbours(trainer.folder), None), _SCALER.__eq__)
    return [missing_state(trainer.folder, missing, "silently resets the loss scale")] if missing else []


TRAINER = TrainingLoop(
    "trainer",
    "Trainer",
    _examine,
    owns_folder=is_written_by_trainer,
    resume_hint=lambda path: f"--resume_from_checkpoint {quote(path)}",
)
