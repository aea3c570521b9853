import json
import os
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

from tests.support.crafted import Calls, saved
from tests.support.program import doctor

TESTS = Path(__file__).parents[2]
SCHEMA = json.loads((TESTS / "support/sarif/sarif-schema-2.1.0.json").read_text())


def test_sarif_is_valid_and_has_each_finding_at_its_file(tmp_path):
    (tmp_path / "my models").mkdir()
    saved(Calls(os.getcwd), tmp_path / "my models/bad #1.pt")
    saved(range(3), tmp_path / "old.pt")

    done = doctor("scan", "--format", "sarif", "--torch", "2.13", cwd=tmp_path)

    log = json.loads(done.stdout)
    jsonschema.validate(log, SCHEMA, format_checker=jsonschema.FormatChecker())
    (run,) = log["runs"]
    assert done.returncode == 1
    assert {
        (result["level"], run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"], place["artifactLocation"]["uri"])
        for result in run["results"]
        for place in [result["locations"][0]["physicalLocation"]]
    } == {
        ("error", "dangerous-global", "my%20models/bad%20%231.pt"),
        ("warning", "needs-rewrite", "my%20models/bad%20%231.pt"),
        ("warning", "needs-allowlist", "old.pt"),
    }


def test_a_clean_scan_is_valid_too(tmp_path):
    log = json.loads(doctor("scan", saved({"w": torch.ones(1)}, tmp_path / "in.pt"), "--format", "sarif").stdout)

    jsonschema.validate(log, SCHEMA)
    assert log["runs"][0]["results"] == []


@pytest.mark.parametrize(("level", "status"), [("error", 0), ("warning", 1), ("never", 0)])
def test_fail_on_sets_the_exit_status(tmp_path, level, status):
    assert doctor("scan", saved(range(3), tmp_path / "in.pt"), "--fail-on", level).returncode == status


def test_the_pre_commit_hook_picks_checkpoints_and_stops_a_dangerous_one(tmp_path):
    (hook,) = yaml.safe_load((TESTS.parent / ".pre-commit-hooks.yaml").read_text())
    names = ["a/model.safetensors", "b.pt", "a/pytorch_model-1-of-2.bin", "training_args.bin", "font.bin", "a.py"]
    _, *arguments = shlex.split(hook["entry"])

    assert [name for name in names if re.search(hook["files"], name)] == names[:4]
    assert doctor(*arguments, saved({"w": torch.ones(1)}, tmp_path / "good.pt")).returncode == 0
    assert doctor(*arguments, tmp_path / "good.pt", saved(Calls(os.getcwd), tmp_path / "bad.pt")).returncode == 1
