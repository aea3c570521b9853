"""Trainer's state and arguments as strict JSON."""

import json
import math
from dataclasses import replace
from typing import Any

from ckpt_doctor.analyzer.sanitizer import sanitized
from ckpt_doctor.converters.writers.base import SmallFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.tree import Instance
from ckpt_doctor.loaders.discovery.names import TRAINER_STATE, TRAINING_ARGS, TRAINING_ARGS_JSON
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.trainer.fields import FIELDS, entries_with_text, is_number, quoted_numbers, wrong_fields
from ckpt_doctor.loaders.trainer.state import load_trainer_state


def trainer_files(folder: Folder, files: FileCache) -> tuple[list[SmallFile], list[Finding]]:
    """A folder's Trainer state and arguments as JSON, and why either cannot be had."""
    written, findings = [], []
    wanted = ((TRAINER_STATE, load_trainer_state, TRAINER_STATE), (TRAINING_ARGS, files.load, TRAINING_ARGS_JSON))
    for name, load, output in wanted:
        if name in folder.files:
            try:
                written.append(sanitized_file(load(folder.files[name]), output))
            except CheckpointError as failure:
                findings.append(replace(failure.finding, message=f"{failure.finding.message}; {output} is left out"))
    return written, findings


def sanitized_file(file: File, name: str) -> SmallFile:
    """What a file holds, as strict JSON. Raises `CheckpointError` if part of it is lost."""
    root = file.root
    if root is None:
        file.require_intact()
    content = sanitized(root.fields if isinstance(root, Instance) and root.fields else root, file.path)
    if file.format != FileFormat.TRAINER_STATE:
        return json_file(name, content, file.path)
    content = with_plain_numbers(content)
    if "total_flos" in content and content["total_flos"] is None:
        content["total_flos"] = 0  # Null would crash a resume.
    if wrong_fields(content) or "global_step" not in content:
        file.require_intact()
    return json_file(name, content, file.path)


def with_plain_numbers(state: dict[str, Any]) -> dict[str, Any]:
    """The state with plain numbers in the fields that write theirs another way, as `2.0`, `"2"` or `[2]`."""
    plain = dict(state)
    for name in wrong_fields(state):
        number = _number(name, state[name])
        if number is not None:
            plain[name] = number
    if "log_history" not in wrong_fields(plain) and entries_with_text(plain.get("log_history")):
        plain["log_history"] = [entry | _finite(quoted_numbers(entry)) for entry in plain["log_history"]]
    return plain


def _finite(numbers: dict[str, float]) -> dict[str, float | None]:
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}


def _number(name: str, value: Any) -> Any:
    """The number that a field's value stands for. None if it is no number that the field accepts."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        return None
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    return number if is_number(number) and math.isfinite(number) and FIELDS[name].kind.accepts(number) else None


def json_file(name: str, content: Any, path: str) -> SmallFile:
    """A file of strict JSON, laid out as Trainer does it."""
    try:
        return SmallFile(name, f"{json.dumps(content, indent=2, sort_keys=True, allow_nan=False)}\n".encode())
    except RecursionError:
        raise refusal(
            Code.OVER_LIMIT, path, "values are nested too deeply for JSON", "keep the file as it is"
        ) from None
