"""Trainer's console output: the dicts that it printed, and the progress bar drawn after each."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.loaders.trainer.fields import QUOTED_NUMBER, is_number, quoted_numbers
from ckpt_doctor.loaders.trainer.literals import parse_printed

_ESCAPE_CODE = regex(r"\x1b\[[0-9;?]*[A-Za-z]")
_OPENING = regex(r"""\{\s*['"][^'"{}]{1,200}['"]\s*:""")
_BAR = regex(r"[0-9]{1,3}%\|[^|]*\| *(?P<done>[0-9]{1,18})/(?P<total>[0-9]{1,18}) \[")
_RANK_PREFIX = regex(r"\A(?:\[[\w .-]+\]:?|[\w.-]+:)(?=\s)")
_LONGEST_ENTRY = 1 << 16
_MOST_LINES = 50
# What LLaMA-Factory adds to each line of its trainer_log.jsonl. Trainer's history has none of it.
_LAUNCHER_KEYS = ("current_steps", "total_steps", "percentage", "elapsed_time", "remaining_time", "throughput")


class Bar(NamedTuple):
    done: int
    total: int


@dataclass
class LogEntry:
    values: dict[str, Any]
    is_quoted: bool
    """Whether all its floats were strings, as transformers 5 prints them, with 4 digits."""
    is_json: bool = False
    """Whether it was written as JSON, and so by a launcher or a script. Trainer prints Python's repr."""
    bars: list[Bar] = field(default_factory=list)
    """Those drawn before anything else was printed. tqdm redraws its bars after each line, at the current step."""

    @property
    def is_trainers(self) -> bool:
        """Whether it has Trainer's metrics, and is not a printed config. Only an early evaluation has no epoch."""
        if self.epoch is None:
            return is_number(self.values.get("eval_runtime"))
        ends_in_epoch = next(reversed(self.values)) == "epoch" and isinstance(self.values["epoch"], float)
        return ends_in_epoch or any("loss" in key or key.startswith("eval_") for key in self.values)

    @property
    def is_summary(self) -> bool:
        return "train_loss" in self.values

    @property
    def is_training(self) -> bool:
        return "loss" in self.values and not self.is_summary

    @property
    def epoch(self) -> float | None:
        epoch: Any = self.values.get("epoch")
        return float(epoch) if is_number(epoch) and 0 <= epoch < 1e12 else None


@dataclass
class TrainingLog:
    path: str
    entries: list[LogEntry]
    save_crashed: bool

    @property
    def is_from_transformers_5(self) -> bool:
        """Whether every training line is printed as releases from 5 on do it. A script's own lines prove nothing."""
        printed = [entry for entry in self.entries if entry.is_training and not entry.is_json]
        return bool(printed) and all(entry.is_quoted for entry in printed)


def read_training_log(source: Source) -> TrainingLog:
    """Collect Trainer's lines from a console log, each with the progress bars that follow it."""
    log = TrainingLog(source.path, [], False)
    allowance = Allowance(source.path)
    begun: list[str] = []
    redrawn: LogEntry | None = None
    for line in _lines(source):
        log.save_crashed |= "is not JSON serializable" in line
        bar = _BAR.search(line[:1000]) if "%|" in line else None
        if bar:
            if redrawn and len(redrawn.bars) < 2:
                redrawn.bars.append(Bar(int(bar["done"]), int(bar["total"])))
        elif _RANK_PREFIX.sub("", line).strip():
            redrawn = None
        entry, begun = _take_line(begun, line)
        if entry is not None and entry.is_trainers:
            allowance.spend(len(entry.values))
            log.entries.append(entry)
            redrawn = entry
    log.entries = _without_echoes(log.entries)
    return log


def _lines(source: Source) -> Iterator[str]:
    """The lines of a log without colour codes, read block by block: a log can be larger than memory."""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(source.read(0, min(4, source.size))))("replace")
    rest = ""
    with source.open() as reader:
        for block in Storage(source, 0, source.size).blocks(reader):
            *lines, rest = re.split(r"[\r\n]+", rest[-_LONGEST_ENTRY:] + decoder.decode(block))
            yield from (_ESCAPE_CODE.sub("", line[-_LONGEST_ENTRY:]) for line in lines)
    yield _ESCAPE_CODE.sub("", rest[-_LONGEST_ENTRY:])


def _take_line(begun: list[str], line: str) -> tuple[LogEntry | None, list[str]]:
    """The entry that ends on this line, and the lines of one that goes on: a printed vector wraps."""
    opening = _OPENING.search(line) if "{" in line else None
    if opening:
        lines = [line[opening.start() :]]
    elif 0 < len(begun) < _MOST_LINES:
        lines = [*begun, _RANK_PREFIX.sub("", line)]
    else:
        return None, []
    text = "\n".join(lines)
    parsed = parse_printed(text)
    if parsed.is_whole:
        return _entry(parsed.value, is_json=text[1:].lstrip().startswith('"')), []
    return None, [] if text[parsed.end :].strip() else lines


def _entry(printed: dict[str, Any], *, is_json: bool) -> LogEntry:
    """Make an entry of a printed dict, with numbers for its quoted numbers."""
    step, total = printed.get("current_steps"), printed.get("total_steps")
    bars = []
    if type(step) is int and type(total) is int and 0 < step <= total < 10**18:
        bars = [Bar(step, total)]
        # Older releases of that launcher write null for each metric that a line does not have.
        printed = {key: value for key, value in printed.items() if key not in _LAUNCHER_KEYS and value is not None}
    quoted = {key: float(text) for key, text in printed.items() if type(text) is str and QUOTED_NUMBER.fullmatch(text)}
    # Transformers 5 quotes every Python float, and the epoch and the loss always are one.
    is_quoted = bool(quoted) and not any(isinstance(printed.get(key), float) for key in ("epoch", "loss"))
    return LogEntry(printed | (quoted if is_quoted else quoted_numbers(printed)), is_quoted, is_json, bars)


def _without_echoes(entries: list[LogEntry]) -> list[LogEntry]:
    """Drop the copies of each line that further nodes printed. Lines that are merely equal all count."""
    texts = [repr(entry.values) for entry in entries]
    copies = Counter(Counter(texts).values()).most_common(1)[0][0] if len(set(texts)) > 1 else 1
    seen: Counter[str] = Counter()
    kept = []
    for text, entry in zip(texts, entries, strict=True):
        if seen[text] % copies == 0:
            kept.append(entry)
        seen[text] += 1
    return kept
