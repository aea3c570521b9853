"""Findings as events: one event is told once, however many files it hurt."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ckpt_doctor.analyzer.saves import was_cut_off
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.frameworks.loops.loop import Save

_MOST_CAUSES = 2


class Event(NamedTuple):
    findings: list[Finding]
    """The first is the gravest, and its help is the event's."""
    text: str


def events_of(findings: Iterable[Finding], saves: list[Save], base: str) -> list[Event]:
    """The events in the order of their first findings. Paths are given from the folder `base` on."""
    cut_off = {finding: save for save in saves if was_cut_off(save) for finding in save.obstacles}
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        # Files that suffered alike differ in their numbers at most.
        alike = finding.code, re.sub(r"[0-9][0-9,.]*(?: [kMGT]?B)?", "", finding.message)
        groups.setdefault(cut_off.get(finding, alike), []).append(finding)
    events = []
    for key, group in groups.items():
        if isinstance(key, Save) and len(group) > 1:
            events.append(Event(group, _cut_off(group, key, base)))
        else:
            events.append(Event(group, _told(group, base)))
    return events


def _told(findings: list[Finding], base: str) -> str:
    """The place and the message. A message that starts with its file's name gets only the folder before it."""
    place, message = _places(findings, base), _message(findings)
    folder, slash, name = place.rpartition("/")
    if message.startswith(f"{name} "):
        return f"{folder}{slash}{message}"
    return _prefixed(place, message)


def _cut_off(findings: list[Finding], save: Save, base: str) -> str:
    causes = [event.text for event in events_of(findings, [], f"{save.path}/")]
    rest = f"; and {len(causes) - _MOST_CAUSES} more" if len(causes) > _MOST_CAUSES else ""
    return _prefixed(_relative(save.path, base), f"the save was cut off. {'; '.join(causes[:_MOST_CAUSES])}{rest}")


def _message(findings: list[Finding]) -> str:
    first = findings[0].message
    if all(finding.message == first for finding in findings):
        return first
    return f"{first} (this is the first of {len(findings):,} such findings)"


def _places(findings: list[Finding], base: str) -> str:
    paths = dict.fromkeys(_relative(finding.path, base) for finding in findings)
    labels = fold_numbers(paths)
    if len(labels) > 2:
        return f"{next(iter(paths))} and {counted(len(paths) - 1, 'other file')}"
    return listed(labels)


def _relative(path: str, base: str) -> str:
    return "" if f"{path}/" == base or path == base else path.removeprefix(base)


def _prefixed(place: str, text: str) -> str:
    return f"{place}: {text}" if place not in ("", ".") else text
