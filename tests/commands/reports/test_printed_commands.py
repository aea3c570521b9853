"""Over all bundled checkpoints and faults: a report fits one screen, and each command in it works when pasted."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from ckpt_doctor.cli.main import main
from tests.support import faults
from tests.support.cases import CASES, FIXTURES, expected

MOST_LINES, WIDTH, MOST_STEPS = 24, 80, 3


def run(*args):
    return CliRunner().invoke(main, list(args), catch_exceptions=False)


def commands_in(done):
    lines = (line.strip() for line in done.output.splitlines() if line.startswith("  "))
    return [tuple(shlex.split(line)[1:]) for line in lines if line.startswith("ckpt-doctor ")]


def failures_from(typed, trail=()):
    """Paste each command that a report prints, and each that those print. Yields what fails or comes round again."""
    done = run(*typed)
    for output in Path().glob("*"):
        if output.name.startswith(("safetensors-", "torch-", "hf-")):
            shutil.rmtree(output)
    # A repair exits 1 while an error is left, and latest if no checkpoint is good: those are answers.
    is_answer = done.exit_code == 1 and typed[0] in ("repair", "latest")
    if trail and done.exit_code and not is_answer:
        yield f"{shlex.join(typed)} exits {done.exit_code}: {done.output}"
    if typed[0] == "convert":
        return  # It may offer the same conversion in half the size, which would be a second output.
    # What changes the files goes last, since the report knew them as they were.
    for offered in sorted(commands_in(done), key=lambda words: words[0] == "repair"):
        if offered in (*trail, typed):
            yield f"{shlex.join(typed)} leads back to {shlex.join(offered)}"
        else:
            yield from failures_from(offered, (*trail, typed))
        if "--in-place" in offered:
            return


def inside_a_copy(case, folder, monkeypatch):
    """Copy a case, change to the folder above it, and give its target as a user would type it."""
    shutil.copytree(FIXTURES / case / "input", folder / case / "run")
    monkeypatch.chdir(folder / case)
    return Path("run", *Path(expected(case)["target"]).parts[1:])


@pytest.mark.parametrize("case", CASES)
def test_the_report_on_a_saved_checkpoint_is_short_and_its_commands_work(case, tmp_path, monkeypatch):
    path = str(inside_a_copy(case, tmp_path, monkeypatch))
    done = run("scan", path)

    prose = [line for line in done.output.splitlines() if not line.startswith("  ckpt-doctor")]
    assert max(map(len, prose)) <= WIDTH
    assert len(done.output.splitlines()) <= MOST_LINES
    assert len(commands_in(done)) <= MOST_STEPS
    assert list(failures_from(("scan", path))) == []


@pytest.mark.slow
@pytest.mark.parametrize(("change", "fields"), faults.CHANGES, ids=[change.__name__ for change, _ in faults.CHANGES])
def test_the_commands_work_after_a_fault(change, fields, tmp_path, monkeypatch):
    by_case = {}
    for case in CASES:
        path = inside_a_copy(case, tmp_path, monkeypatch)
        try:
            changed = change(path.absolute())
        except faults.DoesNotFit:
            continue
        moved = None if "damage" in fields else changed
        by_case[case] = list(failures_from(("scan", str(moved or path), "--deep")))

    assert by_case
    assert not any(by_case.values()), "\n".join(f"{case}: {line}" for case in by_case for line in by_case[case])


class History:
    pass


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": {"a.weight": torch.ones(2)}, "ema": {"a.weight": torch.zeros(2)}, "log": History()},
        {"state_dict": {"a.weight": torch.eye(2).to_sparse()}, "log": History()},
        {"log": History()},
    ],
    ids=["several sets", "sparse", "no weights"],
)
def test_the_commands_for_an_unknown_class_have_the_trust_and_key_that_they_need(content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(content, "epoch_1.pth")

    offered = commands_in(run("scan", "epoch_1.pth"))

    assert ("allowlist", "epoch_1.pth", "--trust", f"{__name__}.History") in offered
    assert list(failures_from(("scan", "epoch_1.pth"))) == []


def test_a_folder_of_like_files_takes_a_few_lines(tmp_path):
    for number in range(200):
        torch.save({"a.weight": torch.ones(number + 1), "log": History()}, tmp_path / f"sample_{number}.pt")
        if number % 2:
            (tmp_path / f"sample_{number}.pt").write_bytes((tmp_path / f"sample_{number}.pt").read_bytes()[:-30])

    assert len(run("scan", str(tmp_path)).output.splitlines()) <= MOST_LINES
