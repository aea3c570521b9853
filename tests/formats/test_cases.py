"""Every bundled checkpoint, as saved and after each kind of damage, against the live model's hashes."""

import json
import random
import resource

import pytest

from ckpt_doctor import CheckpointError, convert, scan
from tests.support import faults
from tests.support.cases import CASES, FIXTURES, contents, copy_of, expected, hashes, target
from tests.support.program import doctor

CASES_PER_CHANGE = 4


def assert_converts(path, truth, output, may_refuse):
    try:
        convert(path, output=output / "out")
    except CheckpointError:
        assert may_refuse
        assert list(output.iterdir()) == []
        return
    found, optional = hashes(output / "out"), truth.get("optional", ())
    assert found == {name: entry for name, entry in truth["weights"].items() if name in found or name not in optional}


def assert_reported(report, damage, culprit):
    reported = [f for f in report.findings if f in report.errors or f.code == "unfinished-save"]
    assert any(f.code in damage["codes"] and culprit in f.path + f.message for f in reported), report.findings


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_live_models_weights(case, tmp_path):
    truth, before = expected(case), contents(FIXTURES / case)

    report = scan(target(case), torch="2.13", deep=True)

    if "damage" in truth:
        assert_reported(report, truth["damage"], truth["damage"].get("culprit", ""))
    else:
        assert report.errors == []
    assert {checkpoint.step for checkpoint in report.checkpoints} >= {truth["global_step"]}
    if "refused" in truth:
        with pytest.raises(CheckpointError) as refused:
            convert(target(case), output=tmp_path / "out")
        assert refused.value.finding.code == truth["refused"]
        assert truth["refused"] in {finding.code for finding in report.findings}
        assert list(tmp_path.iterdir()) == []
    else:
        assert_converts(target(case), truth, tmp_path, may_refuse=False)
    assert contents(FIXTURES / case) == before


@pytest.mark.parametrize(("change", "fields"), faults.CHANGES, ids=[change.__name__ for change, _ in faults.CHANGES])
def test_damage_is_named_and_untidiness_changes_nothing(change, fields, tmp_path):
    damage, tried = fields.get("damage"), 0
    intact = [case for case in CASES if not expected(case).keys() & {"damage", "refused"}]
    for case in random.Random(change.__name__).sample(intact, len(intact)):
        path = copy_of(case, tmp_path)
        try:
            changed = change(path)
        except faults.DoesNotFit:
            continue
        if damage:
            assert_reported(scan(path, deep=damage.get("deep", False)), damage, changed.name if changed else "")
        else:
            path = changed or path
            assert {finding.code for finding in scan(path).errors} <= set(fields.get("tolerated", ()))
        (tmp_path / f"{case}-out").mkdir()
        assert_converts(path, expected(case), tmp_path / f"{case}-out", damage and not damage.get("weights_survive"))
        if (tried := tried + 1) == CASES_PER_CHANGE:
            break
    assert tried


@pytest.mark.parametrize(("make", "codes", "suffix"), faults.FILES, ids=[make.__name__ for make, *_ in faults.FILES])
def test_a_file_past_a_limit_is_refused_within_two_gigabytes(make, codes, suffix, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))

    path = tmp_path / f"model{suffix}"
    make(path)

    scanned = doctor("scan", path, "--deep", "--json", preexec_fn=cap)
    refused = doctor("convert", path, "-o", tmp_path / "out", "--json", preexec_fn=cap)

    found = {finding["code"] for finding in json.loads(scanned.stdout)["findings"] if finding["severity"] == "error"}
    (refusal,) = json.loads(refused.stdout)["findings"]
    if codes:
        assert scanned.returncode == 1
        assert found & set(codes)
        assert refusal["code"] in codes
    else:
        assert (scanned.returncode, found, refusal["code"]) == (0, set(), "no-weights")
    assert refused.returncode == 1
    assert "memory" not in scanned.stderr + refused.stderr
    assert list(tmp_path.iterdir()) == [path]
