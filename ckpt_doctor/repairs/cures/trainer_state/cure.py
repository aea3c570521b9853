"""Cures for `trainer_state.json`: bad-trainer-state, non-standard-json and moved-best-checkpoint."""

import os
from typing import Any

from ckpt_doctor.analyzer.checks.trainer import check_resume_fields, missing_for_resume
from ckpt_doctor.analyzer.sanitizer import sanitized
from ckpt_doctor.converters.trainer_files import json_file, with_plain_numbers
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.loaders.trainer.fields import FIELDS, Version, fields_in, unknown_fields, wrong_fields
from ckpt_doctor.loaders.trainer.folder import RNG_FILE, TrainerFolder, named_step, still_leads_to
from ckpt_doctor.repairs.cure import Cure, RepairJob, is_inside
from ckpt_doctor.repairs.cures.trainer_state.rebuild import Rebuild

_CONTROL_FLAGS = ("should_epoch_stop", "should_evaluate", "should_log", "should_save", "should_training_stop")
# An argument that came in the same release as a field, or went after it. The newest first.
_CAME_WITH = {
    "tp_size": (4, 50),
    "restore_callback_states_from_checkpoint": (4, 41),
    "include_num_input_tokens_seen": (4, 36),
    "dispatch_batches": (4, 32),
}


def cure_state(case: RepairJob, trainer: TrainerFolder) -> Cure | None:
    text, path = trainer.text, trainer.folder.join(trainer.state_name)
    own = with_plain_numbers(sanitized(text.fields, path))
    is_damaged = bool(text.fault or wrong_fields(text.fields) or "global_step" not in own)
    is_damaged |= any(check_resume_fields(trainer, case.transformers or trainer.version))
    # A state that is merely untidy keeps the fields that it has.
    rebuilds = is_damaged or case.transformers is not None
    version, version_source = _version(case, trainer)
    wanted = fields_in(version) if rebuilds else [key for key in own if key in FIELDS]
    dropped = unknown_fields(own) + [key for key in own if key in FIELDS and key not in wanted]
    rebuild = Rebuild(trainer, _usable(own, dropped), case.log, version)
    if rebuilds and not _fill_in(rebuild, trainer, wanted):
        case.remarks.append(f"{path} cannot be rebuilt: nothing that survives tells the step. Try --log FILE.")
        return None
    added = 0 if is_damaged else rebuild.close_gap()
    moved = _repoint_best(case, trainer, rebuild)
    found = {key: value for key, value in sanitized(rebuild.state, path).items() if key in wanted or key not in FIELDS}
    state = {key: FIELDS[key].default for key in wanted} | found
    if is_damaged:
        code, action = Code.BAD_TRAINER_STATE, f"rebuild it for transformers {_spelled(version)} ({version_source})"
    elif state.keys() != own.keys():
        code, action = Code.BAD_TRAINER_STATE, f"give it the fields of transformers {_spelled(version)}"
    elif added:
        code, action = Code.BAD_TRAINER_STATE, f"add {counted(added, 'entry', 'entries')} from the log to its history"
    elif moved:
        code, action = Code.MOVED_BEST_CHECKPOINT, moved
    elif text.non_finite or own != text.fields:
        code, action = (
            Code.NON_STANDARD_JSON,
            "write numbers for tensors and quoted numbers, and null for NaN and Infinity",
        )
    else:
        return None
    cure = Cure(code, trainer.folder, path, action, [json_file(trainer.state_name, state, path)], notes=rebuild.notes)
    cure.notes += [f"dropped: {listed(dropped, 20)}"] if dropped else []
    if is_damaged:
        cure.sources = {key: rebuild.sources.get(key, "Trainer's default: no file records it") for key in sorted(state)}
        _tell_what_is_lacking(case, cure, trainer, state)
    return cure


def _usable(own: dict[str, Any], dropped: list[str]) -> dict[str, Any]:
    unset = [key for key in ("train_batch_size", "log_history") if own.get(key) is None]
    unusable = {*wrong_fields(own), *dropped, *unset}
    return {key: value for key, value in own.items() if key not in unusable}


def _fill_in(rebuild: Rebuild, trainer: TrainerFolder, wanted: list[str]) -> bool:
    """Whether enough survives. A checkpoint needs its step; a closing state is worth having for its history alone."""
    rebuild.fill_in()
    _complete_callbacks(rebuild, trainer, wanted)
    return "global_step" in rebuild.state or (not trainer.is_checkpoint and "log_history" in rebuild.state)


def _spelled(version: Version) -> str:
    return ".".join(map(str, version))


def _version(case: RepairJob, trainer: TrainerFolder) -> tuple[Version, str]:
    """Where the release is not recorded, the oldest that it can be: Trainer accepts a missing field, never an extra."""
    if case.transformers:
        return case.transformers, "as asked"
    if trainer.version:
        return trainer.version, "from the config"
    bounds = [FIELDS[name].since for name in trainer.text.fields if name in FIELDS]
    bounds += [version for name, version in _CAME_WITH.items() if name in trainer.args]
    if "eval_strategy" in trainer.args and "evaluation_strategy" not in trainer.args:
        bounds.append((4, 51))
    if case.log and any(entry.is_quoted for entry in case.log.entries):
        bounds.append((5, 0))
    if trainer.args or trainer.text.is_whole or (5, 0) in bounds:
        return max([(4, 0), *bounds]), "or later, going by what it wrote"
    return max([(4, 36), *bounds]), "assumed: choose another with --transformers"


def _complete_callbacks(rebuild: Rebuild, trainer: TrainerFolder, wanted: list[str]) -> None:
    """Every save looks up each stateful callback by name. A name that the run does not use is harmless."""
    callbacks = dict(rebuild.state.get("stateful_callbacks") or {})
    if "stateful_callbacks" not in wanted or "TrainerControl" in callbacks:
        return
    flags = {flag: flag == "should_save" and trainer.is_checkpoint for flag in _CONTROL_FLAGS}
    callbacks["TrainerControl"] = {"args": flags, "attributes": {}}
    # Restored from empty arguments, early stopping would lose its patience.
    if trainer.args.get("metric_for_best_model") and not trainer.args.get("restore_callback_states_from_checkpoint"):
        callbacks.setdefault("EarlyStoppingCallback", {"args": {}, "attributes": {}})
    rebuild.state["stateful_callbacks"] = callbacks
    rebuild.sources["stateful_callbacks"] = "placeholders, which the next save needs and replaces"
    if trainer.is_checkpoint:
        rebuild.notes.append(
            f"no file records the run's callbacks: if it has a stateful one besides {' and '.join(callbacks)},"
            ' add "ItsName": {} to stateful_callbacks'
        )


def _repoint_best(case: RepairJob, trainer: TrainerFolder, rebuild: Rebuild) -> str:
    """Make `best_model_checkpoint` right for where the result will lie. Returns what was done."""
    recorded = rebuild.state.get("best_model_checkpoint")
    if not recorded or not trainer.has_optimizer:
        return ""
    best = trainer.best_folder(recorded, rebuild.state.get("global_step"))
    place = _place_afterwards(case, best.path) if best else None
    # A copy has other neighbours, so a relative path that only fits the original's would lead nowhere.
    is_left_behind = case.output and best and not is_inside(best.path, case.path)
    if still_leads_to(recorded, None if is_left_behind else place):
        return ""
    rebuild.state["best_model_checkpoint"] = place
    rebuild.sources["best_model_checkpoint"] = "where that checkpoint lies now" if place else "cleared: it is gone"
    return f"point best_model_checkpoint at {place}" if place else "clear best_model_checkpoint, whose folder is gone"


def _place_afterwards(case: RepairJob, path: str) -> str:
    place = os.path.abspath(path)
    if not is_inside(path, case.path):
        return place
    if case.output:
        inner = os.path.relpath(path, case.path)
        place = os.path.abspath(os.path.join(case.output, inner))
        if inner == ".":
            return place
    above, name = os.path.split(place)
    return place if named_step(name) is None else os.path.join(above, name.removeprefix("tmp-"))


def _tell_what_is_lacking(case: RepairJob, cure: Cure, trainer: TrainerFolder, state: dict[str, Any]) -> None:
    if lines := trainer.text.unread_lines:
        cure.loses.append(f"its last {counted(lines, 'line')}, unless you correct them ({trainer.text.fault})")
    if trainer.is_checkpoint and state.get("train_batch_size", 0) is None:
        cure.notes.append("no file records train_batch_size: set it to your per-device batch size before resuming")
    is_absent = trainer.state_name not in trainer.folder.files
    if is_absent and not trainer.is_checkpoint:
        saved = [checkpoint.path for checkpoint in case.examination.checkpoints if not checkpoint.faults]
        cure.notes.append(f"weights were saved: {listed(saved)}" if saved else "no weights were saved in this folder")
    if is_absent and trainer.is_checkpoint:
        cure.loses += [f"{name}, which the save never wrote" for name in missing_for_resume(trainer)]
    if trainer.has_optimizer and not any(map(RNG_FILE.fullmatch, trainer.folder.files)):
        cure.notes.append("there is no rng_state file, so dropout will not go on as in an unbroken run")
