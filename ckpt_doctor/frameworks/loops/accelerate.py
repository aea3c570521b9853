"""accelerate's `save_state`: alone, under DeepSpeed or under FSDP."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error, note
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.counters import is_same_file, optimizer_count, steps_of
from ckpt_doctor.frameworks.loops.loop import Resume, TrainingLoop
from ckpt_doctor.frameworks.loops.neighbours import lacking, names_in, neighbours
from ckpt_doctor.frameworks.loops.shortfalls import lost_random_state, missing_state, saved_ranks, use_another_save
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.steps import step_name
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.layouts.optimizer_state import has_optimizer_state

_OPTIMIZER, _SCHEDULER = "optimizer.bin", "scheduler.bin"
RANDOM_STATES = regex(r"random_states_([0-9]{1,6})\.pkl")
_STATE = regex(
    r"(?:model|pytorch_model(?:_fsdp)?|optimizer|scheduler|sampler|dl_state_dict|custom_checkpoint)"
    r"(?:_[0-9]+)?(?:\.(?:safetensors|bin|pkl))?|scaler\.pt"
)
"""What `load_state` reads besides the random states. It asks DeepSpeed for a tag by name, so `latest` is not needed."""
_AUTOMATIC_NAME = regex(r"checkpoint_[0-9]+")
"""Its number counts saves, not steps."""


def _owns_folder(folder: Folder) -> bool:
    """A whole save has random states. One that was killed has nothing but the first of its files."""
    if any(map(RANDOM_STATES.fullmatch, folder.files)):
        return True
    present = [name for name in names_in(folder) if name not in (LATEST, names.ZERO_SCRIPT)]
    if not all(map(_STATE.fullmatch, present)):
        return False
    if "model.safetensors" in present:
        return _OPTIMIZER in present
    return any(name in folder.folders for name in ("pytorch_model", "pytorch_model_fsdp_0"))


def _examine(loaded: Loaded) -> Resume:
    folder = loaded.folder
    assert folder is not None
    whole = next((other for other in neighbours(folder) if any(map(RANDOM_STATES.fullmatch, other.files))), None)
    ranks = saved_ranks(loaded, RANDOM_STATES)
    world_size = max([1, *(rank + 1 for rank in ranks), *(each.world_size or 0 for each in loaded.checkpoints)])
    lost_ranks = [f"random_states_{rank}.pkl" for rank in range(world_size) if rank not in ranks]
    # A kill explains one save without random states, but not a run of them.
    alike = None if ranks or whole else next(filter(_owns_folder, neighbours(folder)), None)
    missing = lacking(folder, whole or alike, _STATE.fullmatch) or _missing_parts(loaded)
    doubts = list(_doubts(loaded, folder, whole))
    if missing:
        findings = [missing_state(folder, missing + lost_ranks, "fails")]
    elif alike is not None:
        findings = []
        message = "no save of this run has accelerate's random states, so a resume may draw other random numbers"
        help = "if accelerate wrote them, copy them here; a loop of your own needs none"
        doubts.append(note(Code.MISSING_RESUME_STATE, folder.path, message, help))
    elif not ranks and doubts:  # A lone save whose optimizer shows that a scheduler is missing too.
        findings = [missing_state(folder, lost_ranks, "may lack more, as it is written last")]
    else:
        findings = lost_random_state(folder, lost_ranks)
    findings += _check_copies(loaded, folder, world_size)
    return Resume(_step(loaded, folder), world_size if ranks else None, _reads, findings, doubts, [*findings, *doubts])


def _reads(name: str) -> bool:
    return bool(_STATE.fullmatch(name) or RANDOM_STATES.fullmatch(name)) or name.endswith((".safetensors", ".bin"))


def _step(loaded: Loaded, folder: Folder) -> int | None:
    named = step_name(folder.name)
    if named and named.step is not None and not _AUTOMATIC_NAME.fullmatch(folder.name):
        return named.step
    counts = [each.optimizer_steps for each in loaded.checkpoints if each.optimizer_steps is not None]
    if counts:
        return counts[0]
    count = optimizer_count(loaded)
    return count.steps if count else None


def _missing_parts(loaded: Loaded) -> list[str]:
    """What any save to resume from must have."""
    missing = [] if loaded.checkpoints else ["model.safetensors"]
    if not has_optimizer_state(loaded.files, loaded.checkpoints):
        missing.append(_OPTIMIZER)
    return missing


def _root(loaded: Loaded, folder: Folder, name: str) -> dict[Value, Value]:
    root = loaded.cache.load(folder.files[name]).root if name in folder.files else None
    return root if isinstance(root, dict) else {}


def _check_copies(loaded: Loaded, folder: Folder, world_size: int) -> Iterator[Finding]:
    """Find an optimizer or a scheduler that belongs to a neighbour. No file of such a save records its step."""
    own_name, steps = step_name(folder.name), steps_of(_root(loaded, folder, _OPTIMIZER))
    if own_name is None or steps is None:
        return
    scheduled = as_count(_root(loaded, folder, _SCHEDULER).get("last_epoch"))
    help = use_another_save(folder, "replace it with the file of this save")
    for other in neighbours(folder):
        other_name = step_name(other.name)
        assert other_name is not None
        is_others = steps == other_name.number or (steps != own_name.number and other_name.number < own_name.number)
        if (
            is_others
            and is_same_file(folder.files[_OPTIMIZER], other.files.get(_OPTIMIZER))
            and not _has_same_model(folder, other)
        ):
            yield error(Code.MIXED_SHARDS, folder.join(_OPTIMIZER), f"it is a copy of the one in {other.name}", help)
            return
        # accelerate steps a scheduler once for each process.
        if (
            scheduled
            and scheduled not in (steps, steps * world_size)
            and is_same_file(folder.files[_SCHEDULER], other.files.get(_SCHEDULER))
        ):
            others_steps = steps_of(_root(loaded, other, _OPTIMIZER)) or 0
            if scheduled in (others_steps, others_steps * world_size):
                yield error(
                    Code.MIXED_SHARDS, folder.join(_SCHEDULER), f"it is a copy of the one in {other.name}", help
                )
                return


def _has_same_model(folder: Folder, other: Folder) -> bool:
    """Whether the two were saved with no step between them, as at the end of an epoch."""
    models = filter(names.MODEL_FILE.fullmatch, folder.files)
    return all(is_same_file(folder.files[name], other.files.get(name)) for name in models)


def _doubts(loaded: Loaded, folder: Folder, whole: Folder | None) -> Iterator[Finding]:
    """What may be missing, since nothing records how many ranks and objects the script has."""
    help = "if your script has it, copy it here or resume from another save"
    fewer = lacking(folder, whole, RANDOM_STATES.fullmatch)
    if whole is not None and fewer and any(map(RANDOM_STATES.fullmatch, folder.files)):
        message = f"{whole.name} has {fewer[-1]} and this save does not: it is lost, or the number of ranks changed"
        yield note(Code.MISSING_RESUME_STATE, folder.path, message, help)
    groups = _root(loaded, folder, _OPTIMIZER).get("param_groups")
    is_scheduled = isinstance(groups, list) and any(isinstance(each, dict) and "initial_lr" in each for each in groups)
    has_scheduler = any(name.startswith(("scheduler", "custom_checkpoint")) for name in folder.files)
    if whole is None and is_scheduled and not has_scheduler:
        yield note(
            Code.MISSING_RESUME_STATE, folder.path, f"the optimizer has a scheduler, and there is no {_SCHEDULER}", help
        )


ACCELERATE = TrainingLoop(
    "accelerate",
    "accelerate",
    _examine,
    owns_folder=_owns_folder,
    resume_hint=lambda path: f"accelerator.load_state({path!a})",
)
