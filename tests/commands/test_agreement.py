"""The commands are held against each other, on every bundled checkpoint as saved and after every fault that fits it."""

import shutil
from pathlib import Path

import pytest

from ckpt_doctor import CheckpointError, convert, repair, scan
from tests.support import faults
from tests.support.cases import CASES, copy_of, target


def refusal_of_convert(path, output):
    try:
        convert(path, output=output)
    except CheckpointError as failure:
        return failure.finding
    shutil.rmtree(output)
    return None


def disagreements_with_convert(report, output):
    """A checkpoint is `convertible` exactly when `convert` succeeds on it."""
    for checkpoint in report.checkpoints:
        refusal = refusal_of_convert(checkpoint.path, output)
        if checkpoint.convertible and refusal:
            yield f"{checkpoint.path} is convertible, but convert says {refusal.code}: {refusal.message}"
        elif not checkpoint.convertible and not refusal:
            yield f"{checkpoint.path} is not convertible, but convert succeeds"


def is_answered_by(finding_path, cure_path):
    """`latest` serves the tags beside it, and an index or a whole model serves its shards."""
    found, cured = Path(finding_path), Path(cure_path)
    if cured.name == "latest":
        return cured.parent in found.parents
    is_shard = found.parent == cured.parent and "-of-" in found.name
    return found == cured or (is_shard and cured.name.startswith(found.name.partition("-")[0]))


def disagreements_with_repair(report, path):
    """Each cure that `repair` plans has the code of a finding of `scan`, on its own file or on one that it serves."""
    try:
        cures = repair(path, torch="2.13").cures
    except CheckpointError as failure:
        if not report.errors:
            yield f"scan finds no error in {path}, but repair says {failure.finding.code}: {failure.finding.message}"
        return
    for cure in cures:
        found = {finding.code for finding in report.findings if is_answered_by(finding.path, cure.path)}
        if cure.code not in found:
            yield f"repair cures {cure.code} in {cure.path}, but scan finds only {sorted(found)}"


def disagreements(path, scratch):
    report = scan(path, torch="2.13", deep=True)
    return [*disagreements_with_convert(report, scratch / "out"), *disagreements_with_repair(report, path)]


@pytest.mark.parametrize("case", CASES)
def test_the_commands_agree_on_a_checkpoint_as_saved(case, tmp_path):
    assert disagreements(target(case), tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(("change", "fields"), faults.CHANGES, ids=[change.__name__ for change, _ in faults.CHANGES])
def test_the_commands_agree_after_a_fault(change, fields, tmp_path):
    by_case = {}
    for case in CASES:
        path = copy_of(case, tmp_path)
        try:
            changed = change(path)
        except faults.DoesNotFit:
            continue
        moved = None if "damage" in fields else changed
        by_case[case] = disagreements(moved or path, tmp_path)

    assert by_case
    assert not any(by_case.values()), "\n".join(line for lines in by_case.values() for line in lines)
