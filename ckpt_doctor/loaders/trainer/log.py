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
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.loaders.trainer.fields import QUOTED_NUMBER, is_number
from ckpt_doctor.loaders.trainer.literals import parse_printed

_ESCAPE_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OPENING = re.compile(r"""\{\s*['"][^'"{}]{1,200}['"]\s*:""")
_BAR = re.compile(r"[0-9]{1,3}%\|[^|]*\| *(?P<done>[0-9]{1,18})/(?P<total>[0-9]{1,18}) \[")
_RANK_PREFIX = re.compile(r"\A(?:\[[\w .-]+\]:?|[\w.-]+:)(?=\s)")
_LONGEST_ENTRY = 1 << 16
_MOST_LINES = 50


class Bar(NamedTuple):
    done: int
    total: int


@dataclass
class LogEntry:
    values: dict[str, Any]
    is_quoted: bool
    """From transformers 5 on, floats are printed as strings of 4 digits."""
    bars: list[Bar] = field(default_factory=list)
    """Those drawn before anything else was printed. tqdm redraws its bars after each line, at the current step."""

    @property
    def is_trainers(self) -> bool:
        """Scripts print their configs as dicts too. Only an evaluation before training has no epoch."""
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


def read_training_log(source: Source) -> TrainingLog:
    log = TrainingLog(source.path, [], False)
    allowance = Allowance(source.path)
    begun: list[str] = []
    redrawn: LogEntry | None = None
    for line in _lines(source):
        log.save_crashed |= "is not JSON serializable" in line
        if bar := "%|" in line and _BAR.search(line[:1000]):
            if redrawn and len(redrawn.bars) < 2:
                redrawn.bars.append(Bar(int(bar["done"]), int(bar["total"])))
        elif _RANK_PREFIX.sub("", line).strip():
            redrawn = None
        values, begun = _take_line(begun, line)
        if values and (entry := _entry(values)).is_trainers:
            allowance.spend(len(values))
            log.entries.append(redrawn := entry)
    log.entries = _without_echoes(log.entries)
    return log


def _lines(source: Source) -> Iterator[str]:
    """A log of many hours can be larger than memory."""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(source.read(0, min(4, source.size))))("replace")
    rest = ""
    with source.open() as reader:
        for block in Storage(source, 0, source.size).blocks(reader):
            *lines, rest = re.split(r"[\r\n]+", rest[-_LONGEST_ENTRY:] + decoder.decode(block))
            yield from (_ESCAPE_CODE.sub("", line[-_LONGEST_ENTRY:]) for line in lines)
    yield _ESCAPE_CODE.sub("", rest[-_LONGEST_ENTRY:])


def _take_line(begun: list[str], line: str) -> tuple[dict[str, Any] | None, list[str]]:
    """The dict that ends on this line, and the lines of one that goes on: a printed vector wraps."""
    if opening := "{" in line and _OPENING.search(line):
        lines = [line[opening.start() :]]
    elif 0 < len(begun) < _MOST_LINES:
        lines = [*begun, _RANK_PREFIX.sub("", line)]
    else:
        return None, []
    text = "\n".join(lines)
    parsed = parse_printed(text)
    if parsed.is_whole:
        return parsed.value, []
    return None, [] if text[parsed.end :].strip() else lines


def _entry(printed: dict[str, Any]) -> LogEntry:
    quoted = {key: float(text) for key, text in printed.items() if type(text) is str and QUOTED_NUMBER.fullmatch(text)}
    return LogEntry(printed | quoted, bool(quoted))


def _without_echoes(entries: list[LogEntry]) -> list[LogEntry]:
    """Each node prints every line. Lines that are merely equal, as in a run that has diverged, all count."""
    texts = [repr(entry.values) for entry in entries]
    copies = Counter(Counter(texts).values()).most_common(1)[0][0] if len(set(texts)) > 1 else 1
    seen: Counter[str] = Counter()
    kept = []
    for text, entry in zip(texts, entries, strict=True):
        if seen[text] % copies == 0:
            kept.append(entry)
        seen[text] += 1
    return kept
