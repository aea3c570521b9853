"""Cures for `trainer_state.json`: bad-trainer-state, non-standard-json and moved-best-checkpoint."""

import os
from typing import Any

from ckpt_doctor.analyzer.sanitizer import sanitized
from ckpt_doctor.converters.trainer_files import json_file, with_plain_numbers
from ckpt_doctor.converters.writers.base import DeferredFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.frameworks.trainer.checks import check_resume_fields, missing_for_resume
from ckpt_doctor.frameworks.trainer.folder import RNG_FILE, still_leads_to
from ckpt_doctor.loaders.trainer.fields import FIELDS, fields_in, unknown_fields, wrong_fields
from ckpt_doctor.repairs.cure import FULL_DISK, Cure, RepairJob
from ckpt_doctor.repairs.cures.trainer_state.rebuild import Rebuild, has_gap
from ckpt_doctor.repairs.cures.trainer_state.release import TargetRelease, target_release
from ckpt_doctor.repairs.places import finished_path, is_inside
from ckpt_doctor.repairs.reading import StrictTrainerFolder

_CONTROL_FLAGS = ("should_epoch_stop", "should_evaluate", "should_log", "should_save", "should_training_stop")


def cure_state(job: RepairJob, trainer: StrictTrainerFolder) -> Cure | None:
    """Rebuild a damaged state, or tidy one that Trainer can read."""
    path = trainer.folder.join(trainer.state_name)
    is_damaged = _is_damaged(job, trainer)
    release = target_release(job, trainer)
    # A state that is merely untidy keeps the fields that it has.
    rebuilds = is_damaged or job.transformers is not None
    adds_log = job.log is not None and has_gap(trainer, trainer.state.fields, trainer.state.last_logged_step)
    # Otherwise the history is read only when the cure is applied: a long run has it in hundreds of checkpoints.
    needs_history = rebuilds or adds_log
    own = _plain(trainer.read_fields() if needs_history else trainer.state.fields, trainer)
    wanted = fields_in(release.version) if rebuilds else [key for key in own if key in FIELDS]
    dropped = unknown_fields(own) + [key for key in own if key in FIELDS and key not in wanted]
    rebuild = Rebuild(trainer, _usable(own, dropped), job.log, release.version)
    if rebuilds:
        rebuild.fill_in()
        _complete_callbacks(rebuild, trainer, wanted)
        if not _is_worth_writing(rebuild.state, trainer):
            job.remarks.append(f"{path} cannot be rebuilt: nothing that survives tells the step. Try --log FILE.")
            return None
    added = rebuild.close_gap() if adds_log and not is_damaged else 0
    repointing = _repoint_best(job, trainer, rebuild)
    found = {key: value for key, value in sanitized(rebuild.state, path).items() if key in wanted or key not in FIELDS}
    state = {key: FIELDS[key].default for key in wanted} | found

    if _lacks_batch_size(state, trainer, release):
        job.remarks.append(
            f"{path} cannot be rebuilt: no file records the batch size, and without it a resume raises TypeError."
            f' Put {{"train_batch_size": N}} into that file, with your per-device batch size, and run repair again.'
        )
        return None
    code = Code.BAD_TRAINER_STATE
    if is_damaged:
        action = f"rebuild it for {release} ({release.source})"
    elif state.keys() != own.keys():
        action = f"give it the fields of {release}"
    elif added:
        action = f"add {counted(added, 'entry', 'entries')} from the log to its history"
    elif repointing:
        code, action = Code.MOVED_BEST_CHECKPOINT, repointing
    elif _has_curable_numbers(trainer):
        code = Code.NON_STANDARD_JSON
        action = "write numbers for tensors and quoted numbers, and null for NaN and Infinity"
    else:
        return None
    output = DeferredFile(
        trainer.state_name,
        lambda: json_file(trainer.state_name, state if needs_history else _with_history(state, trainer), path).data,
    )
    cure = Cure(code, trainer.folder, path, action, [output], notes=rebuild.notes)
    if dropped:
        cure.notes.append(f"dropped: {listed(dropped, 20)}")
    if is_damaged:
        cure.sources = {key: rebuild.sources.get(key, "Trainer's default: no file records it") for key in sorted(state)}
        _tell_what_is_lacking(job, cure, trainer)
    cure.prevention = _prevention(job, trainer)
    return cure


def _with_history(state: dict[str, Any], trainer: StrictTrainerFolder) -> dict[str, Any]:
    """Put the file's history into a state that was made from its outline."""
    if state.get("log_history") is None:
        return state
    return state | _plain({"log_history": trainer.read_fields().get("log_history") or []}, trainer)


def _plain(fields: dict[str, Any], trainer: StrictTrainerFolder) -> dict[str, Any]:
    return with_plain_numbers(sanitized(fields, trainer.folder.join(trainer.state_name)))


def _is_damaged(job: RepairJob, trainer: StrictTrainerFolder) -> bool:
    """Whether Trainer could not resume from the state, or there is none."""
    text = trainer.state
    if text.fault or wrong_fields(text.fields) or "global_step" not in text.fields:
        return True
    return any(check_resume_fields(trainer, job.transformers or trainer.version))


def _has_curable_numbers(trainer: StrictTrainerFolder) -> bool:
    """Whether a scan reports numbers that are not JSON's, and a rewrite would change them."""
    if not any(finding.code == Code.NON_STANDARD_JSON for finding in trainer.state.findings):
        return False
    if trainer.state.non_finite:
        return True
    fields = trainer.read_fields()
    return _plain(fields, trainer) != fields


def _usable(own: dict[str, Any], dropped: list[str]) -> dict[str, Any]:
    """The fields of the file that a rebuild can start from."""
    unset = [key for key in ("train_batch_size", "log_history") if own.get(key) is None]
    unusable = {*wrong_fields(own), *dropped, *unset}
    return {key: value for key, value in own.items() if key not in unusable}


def _is_worth_writing(state: dict[str, Any], trainer: StrictTrainerFolder) -> bool:
    """Whether enough survives. A checkpoint needs its step; a closing state is worth having for its history alone."""
    return "global_step" in state or (not trainer.is_checkpoint and "log_history" in state)


def _lacks_batch_size(state: dict[str, Any], trainer: StrictTrainerFolder, release: TargetRelease) -> bool:
    """Whether a resume would fail on the state. A guess will not do: some releases train on with the recorded size."""
    if release.is_exact and release.version < (4, 40):
        return False
    return trainer.is_checkpoint and trainer.has_optimizer and state.get("train_batch_size", 0) is None


def _prevention(job: RepairJob, trainer: StrictTrainerFolder) -> str:
    """What keeps the next save from ending as this one did."""
    cure = "Log its .item(), or pass callbacks=[ckpt_doctor.DoctorCallback()] to Trainer."
    if trainer.state.quoted_tensors or (job.log is not None and job.log.save_crashed):
        return f"The next save will crash too while a Tensor is logged. {cure}"
    if trainer.state_name not in trainer.folder.files and not missing_for_resume(trainer):
        return f"If the save crashed on a Tensor in the log, so will the next. {cure}"
    if trainer.state.fault and not trainer.state.is_whole:
        return FULL_DISK
    return ""


def _complete_callbacks(rebuild: Rebuild, trainer: StrictTrainerFolder, wanted: list[str]) -> None:
    """Add placeholders for the stateful callbacks, which every save looks up by name. A spare name is harmless."""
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


def _repoint_best(job: RepairJob, trainer: StrictTrainerFolder, rebuild: Rebuild) -> str:
    """Make `best_model_checkpoint` right for where the result will lie. Returns what was done."""
    place = _best_afterwards(job, trainer, rebuild.state)
    if place == rebuild.state.get("best_model_checkpoint"):
        return ""
    rebuild.state["best_model_checkpoint"] = place
    rebuild.sources["best_model_checkpoint"] = "where that checkpoint lies now" if place else "cleared: it is gone"
    return f"point best_model_checkpoint at {place}" if place else "clear best_model_checkpoint, whose folder is gone"


def _best_afterwards(job: RepairJob, trainer: StrictTrainerFolder, state: dict[str, Any]) -> str | None:
    """What `best_model_checkpoint` must be once the repair is applied."""
    recorded: str | None = state.get("best_model_checkpoint")
    if not recorded or not trainer.has_optimizer:
        return recorded
    best = trainer.best_folder(recorded, state.get("global_step"))
    place = _place_afterwards(job, best.path) if best else None
    # A copy has other neighbours, so a relative path that only fits the original's would lead nowhere.
    is_left_behind = job.output and best and not is_inside(best.path, job.path)
    return recorded if still_leads_to(recorded, None if is_left_behind else place) else place


def _place_afterwards(job: RepairJob, path: str) -> str:
    """The absolute path that a checkpoint will have once the repair is applied."""
    place = os.path.abspath(path)
    if not is_inside(path, job.path):
        return place
    if job.output:
        inner = os.path.relpath(path, job.path)
        place = os.path.abspath(os.path.join(job.output, inner))
        if inner == ".":
            return place
    return finished_path(place)


def _tell_what_is_lacking(job: RepairJob, cure: Cure, trainer: StrictTrainerFolder) -> None:
    """Add to a cure what even the rebuilt state cannot give back."""
    if lines := trainer.state.unread_lines:
        cure.loses.append(f"its last {counted(lines, 'line')}, unless you correct them ({trainer.state.fault})")
    is_absent = trainer.state_name not in trainer.folder.files
    if is_absent and not trainer.is_checkpoint:
        saved = [checkpoint.path for checkpoint in job.examination.checkpoints if not checkpoint.faults]
        cure.notes.append(f"weights were saved: {listed(saved)}" if saved else "no weights were saved in this folder")
    if is_absent and trainer.is_checkpoint:
        cure.loses += [f"{name}, which the save never wrote" for name in missing_for_resume(trainer)]
    if trainer.has_optimizer and not any(map(RNG_FILE.fullmatch, trainer.folder.files)):
        cure.notes.append("there is no rng_state file, so dropout will not go on as in an unbroken run")
