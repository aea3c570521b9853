"""A real save of each loop is harmed at every file, and `resumes` must agree with what a real resume then does."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from ckpt_doctor import latest, scan
from tests.support import loops
from tests.support.ranks import RankFailed, run_ranks


class Loop(NamedTuple):
    name: str
    train: object
    ranks: int | None
    save: str
    earlier: str
    beside: tuple[str, ...] = ()


LOOPS = {
    "trainer": Loop("trainer", loops.trainer, None, "checkpoint-4", "checkpoint-2"),
    "trainer-zero2": Loop("trainer", loops.trainer_with_zero, 2, "checkpoint-4", "checkpoint-2"),
    "accelerate": Loop("accelerate", loops.accelerate, None, "checkpoint-4", "checkpoint-2"),
    "lightning": Loop("lightning", loops.lightning, None, "step=4.ckpt", "step=2.ckpt"),
    "deepspeed": Loop("deepspeed", loops.deepspeed, 2, "global_step4", "global_step2", ("latest",)),
    "plain": Loop("plain", loops.plain, None, "step_4", "step_2"),
}


def lose(files, index):
    files[index].unlink()


def cut(files, index):
    os.truncate(files[index], files[index].stat().st_size // 2)


def kill(files, index):
    cut(files, index)
    for later in files[index + 1 :]:
        later.unlink()


def files_of(run, loop):
    """In the order in which they were written."""
    save = run / loop.save
    files = [save] if save.is_file() else [path for path in save.rglob("*") if path.is_file()]
    return sorted([*files, *(run / name for name in loop.beside)], key=lambda path: (path.stat().st_mtime_ns, path))


def try_resuming(train, runs, save):
    """The weights that a resume from each run ends with, or None where it raises."""
    results = []
    for run in runs:
        try:
            results.append(train(f"{run}-resumed", resume=f"{run}/{save}"))
        except Exception:
            results.append(None)
    return results


def resumed_weights(loop, runs):
    if loop.ranks is None:
        return run_ranks(None, try_resuming, loop.train, list(map(str, runs)), loop.save)[0]
    results = []
    for run in runs:  # A rank that raises leaves the others waiting, so each resume gets fresh processes.
        try:
            results.append(run_ranks(loop.ranks, loop.train, f"{run}-resumed", resume=f"{run}/{loop.save}")[0])
        except RankFailed:
            results.append(None)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_resumes_agrees_with_a_real_resume(tmp_path, name):
    loop, whole = LOOPS[name], tmp_path / "whole"
    unbroken = run_ranks(loop.ranks, loop.train, str(whole))[0]
    for last in [*whole.glob("*[-=]6"), *whole.glob("*=6.ckpt")]:
        shutil.rmtree(last) if last.is_dir() else last.unlink()
    order = [path.relative_to(whole) for path in files_of(whole, loop)]
    runs = [whole]
    for harm in (lose, cut) if loop.ranks else (lose, cut, kill):
        for index, file in enumerate(order):
            runs.append(shutil.copytree(whole, tmp_path / f"{harm.__name__}-{file.name}"))
            harm([runs[-1] / each for each in order], index)

    said, happened = {}, {}
    for run, weights in zip(runs, resumed_weights(loop, runs), strict=True):
        saves = {Path(save.path).name: save for save in scan(run).saves}
        said[run.name] = loop.save in saves and saves[loop.save].resumes
        happened[run.name] = weights is not None and all(torch.equal(weights[key], unbroken[key]) for key in unbroken)
        assert {save.loop for save in saves.values()} == {loop.name}
        if not run.name.endswith("latest") or not loop.beside:
            assert Path(latest(run).path).name == (loop.save if happened[run.name] else loop.earlier), run.name

    assert said == happened
    assert said["whole"] is True
