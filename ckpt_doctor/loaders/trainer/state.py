"""`trainer_state.json`, as far as it can be read, and what in it would stop a resume."""

import json
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, note, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.json_files import read_small
from ckpt_doctor.loaders.trainer.fields import (
    FIELDS,
    TOKENS,
    entries_with_text,
    quoted_numbers,
    unknown_fields,
    wrong_fields,
)
from ckpt_doctor.loaders.trainer.literals import parse_printed

_COMMENT_LINE = regex(r"^[ \t]*(?://|#).*", re.MULTILINE)


@dataclass
class StateText:
    """What the text of the file gives."""

    fields: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = False
    cut_field: str | None = None
    """The field of which only the first members are there."""
    fault: str = ""
    """Why Trainer cannot read the text."""
    unread_lines: int = 0
    """How many follow the place where the text stops making sense."""
    non_finite: int = 0
    quoted_tensors: int = 0


def read_state_text(source: Source) -> StateText:
    """Read as much of a state as makes sense. Raises `CheckpointError` only if the file cannot be read."""
    data = read_small(source)
    encoding = json.detect_encoding(data)
    found = StateText(quoted_tensors=data.count(b': "tensor('))

    def count(word: str) -> float:
        found.non_finite += 1
        return float(word)

    try:
        content = json.loads(data, parse_constant=count)
    except (ValueError, RecursionError) as failure:
        return _salvaged(_COMMENT_LINE.sub("", data.decode(encoding, "replace")), failure)
    if not isinstance(content, dict):
        return StateText(fault="it is JSON, but not an object")
    found.fields, found.is_whole = content, True
    if encoding != "utf-8":
        found.fault = "it starts with a byte order mark" if encoding == "utf-8-sig" else f"it is {encoding}, not UTF-8"
    return found


def _salvaged(text: str, failure: Exception) -> StateText:
    """Read the fields of a text that `json` refused, up to the place where it stops making sense."""
    if not text.strip("\0 \t\r\n"):
        return StateText(fault="the file is empty")
    parsed = parse_printed(text, max(text.find("{"), 0))
    fields = parsed.value if isinstance(parsed.value, dict) else {}
    unread = 0 if parsed.is_whole else text[parsed.end :].strip().count("\n")
    if fields and not parsed.is_whole and not unread:
        fault = f"it is cut short after {counted(len(text.rstrip(chr(0))), 'character')}"
    elif isinstance(failure, json.JSONDecodeError) and text.startswith("tensor(", failure.pos):
        fault = f"line {failure.lineno:,} holds tensor(...), which is not JSON"
    else:
        fault = f"it is not valid JSON: {failure}"
    return StateText(fields, bool(fields) and parsed.is_whole, parsed.broken_key, fault, unread)


def load_trainer_state(source: Source) -> File:
    """Load a state as a `File`. Its root is the parsed state, or None if part of that is lost."""
    try:
        text = read_state_text(source)
    except CheckpointError as failure:
        return File(source, FileFormat.TRAINER_STATE, [failure.finding])
    root = text.fields if text.is_whole else None
    return File(source, FileFormat.TRAINER_STATE, list(state_findings(text, source.path)), get_root=lambda: root)


def state_findings(text: StateText, path: str) -> Iterator[Finding]:
    repair = command("repair", path)
    if fault := text.fault or _wrong_values(text.fields):
        yield error(Code.BAD_TRAINER_STATE, path, f"Trainer cannot resume from it: {fault}", Help("rebuild it", repair))
        return
    if unknown := unknown_fields(text.fields):
        message = f"Trainer raises TypeError at keys that it does not know: {listed(unknown)}"
        yield warning(
            Code.BAD_TRAINER_STATE, path, message, Help("unless your own TrainerState has them, drop them", repair)
        )
    if text.non_finite:
        message = f"it has {counted(text.non_finite, 'bare NaN or Infinity', 'bare NaN or Infinity values')}"
        help = Help("strict JSON parsers refuse NaN, though Trainer reads it; to write null in its place", repair)
        yield warning(Code.NON_STANDARD_JSON, path, message, help)
    quoted = text.quoted_tensors + sum(map(len, map(quoted_numbers, entries_with_text(text.fields.get("log_history")))))
    if quoted:
        message = f'it has {counted(quoted, "string")} such as "tensor(0.99)" or "0.99" where numbers belong'
        yield warning(Code.NON_STANDARD_JSON, path, message, Help("to write the numbers", repair))
    if text.fields.get(TOKENS) == 0 and text.fields["global_step"]:
        help = Help("to count them from now on, set include_num_input_tokens_seen in TrainingArguments")
        yield note(Code.TOKENS_NOT_COUNTED, path, f"{TOKENS} is 0: Trainer counts tokens only when asked to", help)


def _wrong_values(state: dict[str, Any]) -> str:
    """Say which values Trainer cannot resume from. Empty if there are none."""
    if "global_step" not in state:
        return "it has no global_step, so training would silently restart at step 0"
    return "; ".join(
        f"{name} is {reprlib.repr(state[name])}, not {FIELDS[name].kind.words}" for name in wrong_fields(state)
    )
