"""Megatron-LM: each iteration folder under `--save` is one save, in `torch_dist` or as rank files."""

import os

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, note, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import quote
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.loop import Resume, TrainingLoop
from ckpt_doctor.frameworks.loops.shortfalls import LostRandomState, missing_state, no_optimizer
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.megatron import (
    BACKENDS,
    COMMON,
    ITERATION,
    LATEST_PROGRESS,
    TRACKER,
    is_megatron_save,
    iterations_in,
    tracker_text,
)
from ckpt_doctor.loaders.discovery.steps import last_number
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.megatron.torch_dist import COMMON_ITEM, OPTIMIZER

_DISTRIBUTED_OPTIMIZER = "distrib_optim.pt"
_KINDS = ("dcp", "megatron")
"""An export may lie in the same folder."""


def _examine(loaded: Loaded) -> Resume | None:
    folder = loaded.folder
    assert folder is not None
    own = (each for each in (*loaded.checkpoints, *loaded.states) if each.kind in _KINDS)
    checkpoint = next((each for each in own if each.path == loaded.path), None)
    if checkpoint is None:  # The save was cut off before any rank wrote a file.
        lost = [missing_state(folder, ["every rank's file"], "fails")]
        return Resume(last_number(folder.name), None, obstacles=lost, findings=lost)
    step, world_size = checkpoint.step, checkpoint.world_size
    if checkpoint.faults:
        return Resume(step, world_size, _reads, obstacles=checkpoint.faults)
    entries = _entries(checkpoint)
    has_optimizer = any(name == "optimizer" or OPTIMIZER.match(name) for name in entries)
    if not (has_optimizer or checkpoint.settings or ITERATION.fullmatch(folder.name)):
        return None  # Another trainer keeps only its model here.
    lost = _check_beside_shards(folder, entries) if checkpoint.kind == "dcp" else []
    if not has_optimizer:
        chosen = no_optimizer(loaded.path, "it holds no optimizer state, as with --no-save-optim")
        return Resume(step, world_size, _reads, obstacles=[*lost, chosen], findings=lost)
    lost += _check_optimizer_files(folder, checkpoint)
    obstacles = [*lost, *_check_random_state(checkpoint, entries)]
    return Resume(step, world_size, _reads, obstacles=obstacles, findings=[*lost, *_check_untracked(folder)])


def _reads(name: str) -> bool:
    return name != "tokenizer"


def _entries(checkpoint: Checkpoint) -> set[str]:
    """The names at the top of what was saved. All rank files have the same."""
    roots = (file.root for file in checkpoint.files if names.MEGATRON_FILE.fullmatch(file.source.name))
    root = next(roots, checkpoint.state)
    return {name for name in root if isinstance(name, str)} if isinstance(root, dict) else set()


def _check_beside_shards(folder: Folder, entries: set[str]) -> list[Finding]:
    """Find what `torch_dist` needs apart from torch's own files."""
    needed = [BACKENDS] if COMMON_ITEM in entries else [BACKENDS, COMMON]
    if missing := [name for name in needed if name not in folder.files]:
        return [missing_state(folder, missing, "fails")]
    try:
        read_json_object(folder.files[BACKENDS], Code.CORRUPT, "copy it from another iteration of this run")
    except CheckpointError as failure:
        return [failure.finding]
    return []


def _check_optimizer_files(folder: Folder, checkpoint: Checkpoint) -> list[Finding]:
    """The distributed optimizer keeps its moments in a file of its own beside each rank's."""
    if not (checkpoint.settings or {}).get("use_distributed_optimizer"):
        return []
    ranks = {name: child for name, child in folder.folders.items() if names.MEGATRON_FOLDER.fullmatch(name)}
    missing = [f"{name}/{_DISTRIBUTED_OPTIMIZER}" for name in ranks if _DISTRIBUTED_OPTIMIZER not in ranks[name].files]
    return [missing_state(folder, missing, "fails")] if missing else []


def _check_random_state(checkpoint: Checkpoint, entries: set[str]) -> list[Finding]:
    """Without it, `torch_dist` resumes in silence, which matters only under dropout. Rank files need a flag."""
    args = checkpoint.settings or {}
    is_unused = checkpoint.kind == "dcp" and not args.get("hidden_dropout") and not args.get("attention_dropout")
    if is_unused or any(name.startswith("rng_state") for name in entries):
        return []
    message = "it holds no random state, as with --no-save-rng, so a resume goes on with other random numbers"
    found = note(Code.MISSING_RESUME_STATE, checkpoint.path, message, "resume with --no-load-rng")
    return [LostRandomState(found.code, found.severity, found.path, found.message, found.help)]


def _check_untracked(folder: Folder) -> list[Finding]:
    """Warn, for the newest iteration, if nothing above it tells Megatron that there is one."""
    run = folder.parent if ITERATION.fullmatch(folder.name) else None
    if run is None or TRACKER in run.files or LATEST_PROGRESS in run.files or iterations_in(run)[-1:] != [folder.name]:
        return []
    message = (
        f"it is missing, so Megatron's --load finds no checkpoint and starts afresh, though there is {folder.name}"
    )
    return [warning(Code.MISSING_FILE, run.join(TRACKER), message, f"write {tracker_text(folder.name)} into it")]


def _resume_hint(path: str) -> str:
    run, name = os.path.split(os.path.normpath(path))
    step = last_number(name)
    return f"--load {quote(run or '.')}" + ("" if step is None else f" --ckpt-step {step}")


MEGATRON = TrainingLoop("megatron", "Megatron", _examine, owns_folder=is_megatron_save, resume_hint=_resume_hint)
