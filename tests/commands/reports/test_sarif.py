import json
import os
import re
import shlex
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import pytest
import torch
import yaml

from ckpt_doctor.analyzer.report import ScanReport
from ckpt_doctor.cli.render.sarif import sarif
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import error
from tests.support.crafted import Calls, saved, saved_bytes
from tests.support.program import doctor
from tests.support.servers import serving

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


def results_of(*arguments, cwd):
    log = json.loads(doctor("scan", *arguments, "--format", "sarif", "--torch", "2.13", cwd=cwd).stdout)
    jsonschema.validate(log, SCHEMA, format_checker=jsonschema.FormatChecker())
    return {result["ruleId"]: result for result in log["runs"][0]["results"]}


def uri_of(result):
    return result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]


def test_every_code_has_a_rule_with_help():
    findings = [error(code, "a.pt", "it is wrong", "cure it") for code in Code]

    log = json.loads(json.dumps(sarif(ScanReport(1, "2.13", "flag", [], [], findings))))

    jsonschema.validate(log, SCHEMA)
    helps = {rule["id"]: rule["help"]["markdown"] for rule in log["runs"][0]["tool"]["driver"]["rules"]}
    assert helps.keys() == set(Code)
    assert helps["old-torch"] == "Before 2.6, `weights_only=True` is no security boundary."
    assert [code for code, text in helps.items() if not text or "##" in text or ".md)" in text] == []


def test_a_fingerprint_outlasts_new_weights_and_another_checkout_but_not_a_new_name(tmp_path):
    def fingerprint(checkout, *content):
        (tmp_path / checkout).mkdir()
        saved(content, tmp_path / checkout / "a.pt")
        return results_of(tmp_path / checkout, cwd=tmp_path / checkout)["dangerous-global"]["partialFingerprints"]

    first = fingerprint("first", torch.ones(1), os.getcwd)

    assert fingerprint("second", torch.zeros(9), os.getcwd) == first
    assert fingerprint("third", torch.ones(1), os.getcwd, os.getpid) != first


def test_a_waived_finding_is_suppressed(tmp_path):
    saved(Calls(os.getcwd), tmp_path / "a.pt")

    results = results_of("--ignore", "needs-rewrite", cwd=tmp_path)

    assert [each["kind"] for each in results["needs-rewrite"]["suppressions"]] == ["external"]
    assert results["dangerous-global"]["suppressions"] == []


def test_a_remote_file_has_a_relative_location_and_its_url_in_the_message(tmp_path):
    saved(Calls(os.getcwd), tmp_path / "a.pt")

    with serving(tmp_path) as server:
        url = f"{server.url}/a.pt"
        result = results_of(url, cwd=tmp_path)["dangerous-global"]

    assert not urlsplit(uri_of(result)).scheme
    assert not uri_of(result).startswith("/")
    assert uri_of(result).endswith("/a.pt")
    assert url in result["message"]["text"]


def test_a_member_is_shown_at_its_archive_and_has_a_fingerprint_of_its_own(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        for name in ("a.pt", "inner/b.pt"):
            archive.writestr(name, saved_bytes(Calls(os.getcwd)))

    results = json.loads(doctor("scan", "--format", "sarif", cwd=tmp_path).stdout)["runs"][0]["results"]

    assert [uri_of(result) for result in results] == ["bundle.zip"] * 2
    assert {result["message"]["text"].partition(":")[0] for result in results} == {"a.pt", "inner/b.pt"}
    assert results[0]["partialFingerprints"] != results[1]["partialFingerprints"]


def test_a_clean_scan_is_valid_too(tmp_path):
    log = json.loads(doctor("scan", saved({"w": torch.ones(1)}, tmp_path / "in.pt"), "--format", "sarif").stdout)

    jsonschema.validate(log, SCHEMA)
    assert log["runs"][0]["results"] == []


@pytest.mark.parametrize(("level", "status"), [("error", 0), ("warning", 1), ("never", 0)])
def test_fail_on_sets_the_exit_status(tmp_path, level, status):
    assert doctor("scan", saved(range(3), tmp_path / "in.pt"), "--fail-on", level).returncode == status


def test_the_pre_commit_hook_picks_checkpoints_and_stops_a_dangerous_one(tmp_path):
    (hook,) = yaml.safe_load((TESTS.parent / ".pre-commit-hooks.yaml").read_text())
    wanted = ["a/model.safetensors", "b.pt", "a/pytorch_model-1-of-2.bin", "training_args.bin", "a.pth.tar", "B.PKL"]
    wanted += ["a.zip", "a.nemo", "a.mar", "model.tar.gz", "a.pt.gz", "a.npy", "a.npz", "a.joblib.xz", "a.pt2"]
    others = ["font.bin", "a.py", "log.txt.gz", "a.pt.md"]
    _, *arguments = shlex.split(hook["entry"])

    assert [name for name in wanted + others if re.search(hook["files"], name)] == wanted
    with zipfile.ZipFile(tmp_path / "docs.zip", "w") as archive:
        archive.writestr("README.md", "No checkpoint is here.")
    assert doctor(*arguments, tmp_path / "docs.zip", saved({"w": torch.ones(1)}, tmp_path / "good.pt")).returncode == 0
    assert doctor(*arguments, tmp_path / "good.pt", saved(Calls(os.getcwd), tmp_path / "bad.pt")).returncode == 1
