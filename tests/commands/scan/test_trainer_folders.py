"""What a scan says about Trainer's folders, and which checkpoint `latest` takes."""

import json
import os
import shutil

import pytest
import torch

from ckpt_doctor import latest, scan
from tests.support.cases import FIXTURES, copy_of
from tests.support.program import doctor

QUIET = {"needs-allowlist", "tokens-not-counted", "secret", "torch-release"}


@pytest.fixture
def run(tmp_path):
    copy_of("hf-plain-llama", tmp_path)
    return tmp_path / "hf-plain-llama/input"


def said(path):
    return {
        (finding.code, str(finding.severity))
        for finding in scan(path, torch="2.13").findings
        if finding.code not in QUIET
    }


def edit_state(folder, **fields):
    path = folder / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_an_intact_run_has_only_its_token_and_a_note(run):
    assert said(run) == set()
    assert {"secret", "tokens-not-counted"} <= {finding.code for finding in scan(run).findings}
    assert "hf_" not in doctor("scan", run, "--json").stdout


FAULTS = {
    "no state": (lambda f: (f / "trainer_state.json").unlink(), "bad-trainer-state", "error"),
    "cut state": (lambda f: os.truncate(f / "trainer_state.json", 500), "bad-trainer-state", "error"),
    "no control": (lambda f: edit_state(f, stateful_callbacks={}), "bad-trainer-state", "error"),
    "no optimizer": (lambda f: (f / "optimizer.pt").unlink(), "missing-resume-state", "warning"),
    "no scheduler": (lambda f: (f / "scheduler.pt").unlink(), "missing-resume-state", "warning"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "missing-resume-state", "warning"),
    "cut optimizer": (lambda f: os.truncate(f / "optimizer.pt", 9000), "truncated", "error"),
    "marked": (lambda f: (f / "checkpoint-is-incomplete.txt").touch(), "unfinished-save", "warning"),
    "temporary": (lambda f: f.rename(f.with_name("tmp-checkpoint-4")), "unfinished-save", "warning"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_latest_takes_the_checkpoint_before(run, fault):
    damage, *finding = FAULTS[fault]
    damage(run / "checkpoint-4")

    report = latest(run)

    assert tuple(finding) in said(run)
    assert (report.path, report.step, len(report.skipped)) == (str(run / "checkpoint-2"), 2, 1)


def test_nan_is_a_warning_that_does_not_stop_a_resume(run):
    edit_state(run / "checkpoint-4", log_history=[{"loss": float("nan"), "step": 1}])

    assert (said(run), latest(run).step) == ({("non-standard-json", "warning")}, 4)


def test_save_only_model_and_a_final_model_raise_no_alarm_but_cannot_resume(run):
    folder = run / "checkpoint-4"
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (folder / name).unlink()
    shutil.copytree(folder, run, dirs_exist_ok=True)
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    arguments.save_only_model = True
    torch.save(arguments, folder / "training_args.bin")

    assert said(run) == set()
    assert "save_only_model" in latest(run).skipped[0].reason


def test_latest_prints_the_path_alone_and_counts_by_number(run):
    shutil.copytree(run / "checkpoint-4", run / "checkpoint-10")

    done = doctor("latest", run)

    assert (done.returncode, done.stdout) == (0, f"{run}/checkpoint-10\n")


def test_latest_fails_when_nothing_can_resume():
    done = doctor("latest", FIXTURES / "hf4.38-crash-zero2-w2/input")

    assert (done.returncode, done.stdout) == (1, "")
    assert "ckpt-doctor repair" in done.stderr


def test_latest_knows_deepspeed_tags():
    run = FIXTURES / "zero2-w2-bf16-tags/input"

    assert latest(run).path == str(run / (run / "latest").read_text())


def test_latest_finds_the_optimizer_in_the_model_file_only_without_zero(tmp_path):
    copy_of("zero2-w2-bf16", tmp_path)
    for shard in tmp_path.rglob("*optim_states.pt"):
        shard.unlink()

    assert latest(FIXTURES / "zero0-w2-bf16/input").step == 3
    assert latest(tmp_path / "zero2-w2-bf16/input").path is None


def test_latest_knows_the_files_of_a_plain_loop(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    for step in (9, 10, 11):
        torch.save({"model": model.state_dict(), "optimizer": optimizer}, tmp_path / f"step-{step}.pt")
    os.truncate(tmp_path / "step-11.pt", 900)
    torch.save(model.state_dict(), tmp_path / "weights-12.pt")

    assert latest(tmp_path).path == str(tmp_path / "step-10.pt")
