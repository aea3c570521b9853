"""A waived finding stays in the report and fails nothing. Whatever is new still fails."""

import json
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from ckpt_doctor import scan
from ckpt_doctor.cli.main import main
from tests.support.crafted import Calls, saved


class Mine:
    pass


class Theirs:
    pass


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()


def run(*words):
    return CliRunner().invoke(main, ["scan", "--torch", "2.13", *words], catch_exceptions=False)


def waived(*words):
    findings = json.loads(run(*words, "--json").stdout)["findings"]
    return {(finding["code"], Path(finding["path"]).name): finding["waived"] for finding in findings}


def write_baseline(*words, encoding="utf-8"):
    Path("accepted.json").write_text(run("models", "--json", *words).stdout, encoding=encoding)


def test_an_ignored_code_stays_in_the_report_and_the_others_still_count():
    saved(Mine(), "models/a.pt")
    flags = ("models", "--ignore", "unknown-global")

    assert waived(*flags) == {("unknown-global", "a.pt"): True, ("needs-allowlist", "a.pt"): False}
    assert [run(*flags, "--fail-on", level).exit_code for level in ("error", "warning")] == [0, 1]
    assert run(*flags, "--ignore", "needs-allowlist", "--fail-on", "warning").exit_code == 0
    assert scan("models", ignore="unknown-global").errors == []


def test_the_text_counts_what_is_waived_and_never_calls_it_intact():
    path = saved(torch.ones(99), Path("models/a.pt"))
    path.write_bytes(path.read_bytes()[:-700])

    brief, verbose = run("models", "--ignore", "truncated"), run("models", "--ignore", "truncated", "-v")

    assert brief.exit_code == 0
    assert brief.stdout.startswith("Damaged: a file is cut short. This error is waived.")
    assert "waived" not in run("models", "--ignore", "corrupt").stdout
    assert "1 finding is waived" in brief.stdout
    assert "[truncated]" not in brief.stdout
    assert "waived[truncated]" in verbose.stdout
    assert "0 errors" in verbose.stdout


def test_a_code_that_does_not_exist_is_wrong_usage():
    done = run("models", "--ignore", "unknown-globals")

    assert done.exit_code == 2
    assert "--ignore unknown-global" in " ".join(done.stderr.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spelling", [str, "./{}/".format, os.path.abspath])
def test_a_baseline_waives_its_own_findings(spelling, encoding):
    saved([Mine(), Calls(os.getcwd)], "models/a.pt")
    write_baseline(encoding=encoding)

    assert run(spelling("models")).exit_code == 1
    assert run(spelling("models"), "--baseline", "accepted.json", "--fail-on", "warning").exit_code == 0
    assert scan(spelling("models"), baseline=Path("accepted.json")).errors == []


NEW = {
    "another file": (Mine(), "b.pt", Mine()),
    "another unknown name": (Mine(), "a.pt", [Mine(), Theirs()]),
    "another dangerous name": (Calls(os.getcwd), "a.pt", [Calls(os.getcwd), Calls(os.getpid)]),
    "a name past those of the message": (
        [os.getcwd, os.getpid, os.getppid, os.getuid],
        "a.pt",
        [os.getcwd, os.getpid, os.getppid, os.system],
    ),
    "another code": (Mine(), "a.pt", [Mine(), Calls(os.getcwd)]),
    "another tensor": (
        {"a.weight": torch.full((9,), torch.nan), "b.weight": torch.ones(9)},
        "a.pt",
        {"a.weight": torch.ones(9), "b.weight": torch.full((9,), torch.nan)},
    ),
}


@pytest.mark.parametrize("change", NEW)
def test_a_baseline_waives_nothing_new(change):
    before, name, after = NEW[change]
    saved(before, "models/a.pt")
    write_baseline()
    assert run("models", "--baseline", "accepted.json").exit_code == 0

    saved(after, f"models/{name}")

    assert run("models", "--baseline", "accepted.json").exit_code == 1


def test_a_baseline_still_holds_for_new_weights_fewer_names_and_trusted_ones():
    saved([torch.ones(1), Mine(), Path, os.getcwd], "models/a.pt")
    write_baseline()

    saved([torch.ones(9), Mine(), Theirs()], "models/a.pt")

    assert run("models", "--baseline", "accepted.json", "--trust", "*.Theirs").exit_code == 0


@pytest.mark.parametrize("text", [None, "", "[]", '{"runs": []}', '{"files": [], "findings": [1]}', "[" * 2000])
def test_a_baseline_that_is_no_report_is_wrong_usage(text):
    if text is not None:
        Path("accepted.json").write_text(text)

    done = run("models", "--baseline", "accepted.json")

    assert done.exit_code == 2
    assert "accepted.json" in done.stderr


def test_allow_empty_passes_a_folder_without_checkpoints_and_nothing_else():
    Path("models/README.md").write_text("To come.")
    Path("pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")

    assert run("models").exit_code == 1
    assert run("models", "--allow-empty", "--fail-on", "warning").exit_code == 0
    assert scan("models", allow_empty=True).errors == []
    assert run("modles", "--allow-empty").exit_code == 1
    assert run("pointer.pt", "--allow-empty").exit_code == 1
