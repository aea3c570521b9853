"""A run's saves from the newest on, and the one that training can go on from."""

from collections.abc import Iterator
from dataclasses import dataclass

from ckpt_doctor.analyzer.examination import Examination, examine
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.loops.loop import Save
from ckpt_doctor.frameworks.loops.registry import loop_of
from ckpt_doctor.frameworks.loops.shortfalls import LostRandomState, no_optimizer
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.registry import set_of
from ckpt_doctor.loaders.discovery.steps import last_number, series, step_name, subfolders_of
from ckpt_doctor.loaders.formats.detection import FileCache

_CONTAINER = regex(r"checkpoints|lightning_logs|version_[0-9]+")
"""The folders in which accelerate and Lightning keep a project's saves."""


@dataclass(frozen=True)
class Judged:
    """One file or folder of a run, and what stands in the way of resuming from it."""

    path: str
    step: int | None
    obstacles: list[Finding]
    unread: list[Finding]
    doubts: list[Finding]

    @property
    def lacks_only_random_state(self) -> bool:
        return all(isinstance(each, LostRandomState) for each in self.obstacles)


@dataclass(frozen=True)
class ResumePoint:
    chosen: Judged | None
    skipped: list[Judged]
    """The newer ones, or all if none was chosen."""


def find_resume_point(run: Folder, files: FileCache, *, deep: bool = False) -> ResumePoint:
    """The newest save that resumes and has not diverged. Raises `CheckpointError` if a newer one cannot be read."""
    skipped: list[Judged] = []
    for judged in _newest_first(run, files, deep):
        if judged.obstacles:
            skipped.append(judged)
        elif judged.unread:
            raise CheckpointError(judged.unread[0])
        else:
            return ResumePoint(judged, skipped)
    # Other random numbers are better than starting afresh.
    for index, judged in enumerate(skipped):
        if judged.lacks_only_random_state and not judged.unread:
            return ResumePoint(judged, skipped[:index])
    return ResumePoint(None, skipped)


def _newest_first(run: Folder, files: FileCache, deep: bool) -> Iterator[Judged]:
    """Saves called checkpoint-N are examined only until one is good. Others have to be opened to tell their order."""
    numbered = series(child for name, child in subfolders_of(run).items() if _is_numbered_checkpoint(name))
    if not numbered and list(filter(_CONTAINER.fullmatch, run.folders)) == ["checkpoints"]:
        inside = subfolders_of(run.folders["checkpoints"])
        numbered = series(child for name, child in inside.items() if _is_numbered_checkpoint(name))
    if numbered:
        yield from filter(None, (_judge(folder.path, files, deep) for folder in reversed(numbered)))
        return
    if loop_of(run) and (itself := _save_at(run.path, examine([run.path], files, deep=deep))):
        yield _as_judged(run.path, itself)
        return
    judged = filter(None, (_judge(path, files, deep) for path in _members(run)))
    # One that cannot be read and tells no step may be the newest.
    yield from sorted(
        judged, key=lambda each: (each.step is None and bool(each.unread), each.step or 0, each.path), reverse=True
    )


def _is_numbered_checkpoint(name: str) -> bool:
    named = step_name(name)
    return named is not None and named.stem == "checkpoint"


def _members(run: Folder) -> Iterator[str]:
    """The paths of all that may be a save."""
    for name, folder in subfolders_of(run).items():
        if _CONTAINER.fullmatch(name):
            yield from _members(folder)
        elif not names.is_ignored_folder(name):
            yield folder.path
    for name, file in run.files.items():
        if names.CHECKPOINT_FILE.fullmatch(name) and not (names.is_ignored_file(name) or set_of(name)):
            yield file.path


def _judge(path: str, files: FileCache, deep: bool) -> Judged | None:
    """None for what is no checkpoint, or tells no step."""
    name = path.rpartition("/")[2]
    if names.STATE_FILE.fullmatch(name):
        return None
    found = examine([path], files, deep=deep)
    save = _save_at(path, found) or max(found.saves, key=lambda each: each.step or 0, default=None)
    if save is not None:
        judged = _as_judged(path, save)
        return None if judged.step is None and not step_name(name) else judged
    steps = [checkpoint.step for checkpoint in found.checkpoints if checkpoint.step is not None]
    step = max(steps) if steps else last_number(name)
    damage = [finding for finding in found.findings if finding.spoils_save]
    unread = [finding for finding in damage if finding.is_about_access]
    if unread and (step_name(name) or names.CHECKPOINT_FILE.fullmatch(name)):
        return Judged(path, step, [], unread, [])
    if step is None or not (found.files or step_name(name)):
        return None
    return Judged(path, step, damage or [no_optimizer(path)], [], [])


def _save_at(path: str, found: Examination) -> Save | None:
    return next((save for save in found.saves if save.path == path), None)


def _as_judged(path: str, save: Save) -> Judged:
    diverged = [finding for finding in save.loaded.findings if finding.code == Code.DIVERGED]
    step = last_number(path.rpartition("/")[2]) if save.step is None else save.step
    return Judged(path, step, save.obstacles + diverged, save.unread, list(save.resume.doubts))
