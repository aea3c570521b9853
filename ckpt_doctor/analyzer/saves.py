"""The saves that a scan found, in order, and the state of each in a word or two."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Severity
from ckpt_doctor.core.text import natural_order
from ckpt_doctor.frameworks.loops.loop import Save
from ckpt_doctor.loaders.formats.file import size_of

_SIGNS_OF_A_CUT = (Code.TRUNCATED, Code.MISSING_FILE, Code.MISSING_RESUME_STATE, Code.UNFINISHED_SAVE)


class Row(NamedTuple):
    """One checkpoint in the table of a run."""

    path: str
    bytes: int
    state: str
    is_good: bool
    is_best: bool = False
    loss: float | None = None
    eval_loss: float | None = None


def in_order(saves: Iterable[Save]) -> list[Save]:
    """Run by run, and in each the oldest first."""
    saves = list(saves)
    by_name = {_run_of(save) for save in saves if save.step is None and save.loaded.folder is not None}

    def place(save: Save) -> tuple[object, ...]:
        step = 0 if _run_of(save) in by_name else save.step or 0
        return natural_order(_run_of(save)), step, natural_order(save.path)

    return sorted(saves, key=place)


def is_one_run(saves: Sequence[Save]) -> bool:
    return len(set(map(_run_of, saves))) == 1


def good_saves(saves: Iterable[Save]) -> list[Save]:
    """Those that `latest` would take."""
    return [save for save in saves if not (save.obstacles or save.unread or save.diverged)]


def was_cut_off(save: Save) -> bool:
    """Whether several things are short or missing, as a kill leaves them."""
    return len(save.obstacles) > 1 and any(finding.code in _SIGNS_OF_A_CUT for finding in save.obstacles)


def rows_of(saves: Sequence[Save]) -> list[Row]:
    """A row for each of the saves, which are in order. The best one is that which the newest state names."""
    best = {_run_of(save): save.resume.best_step for save in saves if save.resume.best_step is not None}
    good = set(good_saves(saves))
    rows = []
    for save in saves:
        is_best = save.step is not None and save.step == best.get(_run_of(save))
        state = _state_of(save) + (", best" if is_best else "")
        size = size_of(save.loaded.files)
        rows.append(Row(save.path, size, state, save in good, is_best, save.resume.loss, save.resume.eval_loss))
    return rows


def _run_of(save: Save) -> str:
    return save.path.rpartition("/")[0]


def _state_of(save: Save) -> str:
    if save.diverged:
        return "diverged"
    if was_cut_off(save):
        return "save was cut off"
    if save.obstacles:
        return (
            "weights only"
            if save.obstacles[0].severity is Severity.NOTE
            else f"will not resume: {save.obstacles[0].code}"
        )
    if save.unread:
        return "could not be read"
    return "resumes" if save.resumes else "may resume"
