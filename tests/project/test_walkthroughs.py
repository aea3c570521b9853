"""Runs docs/walkthroughs.md. After a change of wording in a report, run this file with UPDATE_SNAPSHOTS=1."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.support.cases import FIXTURES

PAGE = Path(__file__).parents[2] / "docs/walkthroughs.md"
CRASHED_RUN = {"out": "hf-crash-tensor-plain/input", "train.log": "hf-crash-tensor-plain/train.log"}


def section(title):
    return re.search(rf"^## {re.escape(title)}\n.*?(?=^## )", PAGE.read_text(), re.M | re.S)[0]


def lay_out(folder, files):
    for name, fixture in files.items():
        (shutil.copytree if (FIXTURES / fixture).is_dir() else shutil.copy)(FIXTURES / fixture, folder / name)


def shell(script, folder):
    path = os.pathsep.join([str(folder / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "PYTHONUTF8": "1"}
    return subprocess.run(["bash", "-c", script], cwd=folder, env=env, capture_output=True, encoding="utf-8")


def walk_through(title, folder):
    """Run the section's commands, and hold what they print against the page."""

    def replay(block):
        commands = re.findall(r"^\$ (.+)", block[0], re.M)
        transcript = "\n".join(f"$ {command}\n{shell(f'{command} 2>&1', folder).stdout}" for command in commands)
        return f"```console\n{transcript}```"

    replayed = re.sub(r"```console\n.*?```", replay, section(title), flags=re.S)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        PAGE.write_text(PAGE.read_text().replace(section(title), replayed))
    assert replayed == section(title)
    return replayed


def test_the_exported_zero_run_loads(tmp_path):
    lay_out(tmp_path, {"out": "hf-zero3-w8-llama/input"})

    walk_through("Export a ZeRO run", tmp_path)

    _, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "my-model", output_loading_info=True)
    assert not any(loading.values())


def test_the_pasted_allowlist_makes_torch_load_work(tmp_path):
    lay_out(tmp_path, {"last.ckpt": "lightning-namespace/input/epoch=1-step=6.ckpt"})

    page = walk_through("Make torch.load work", tmp_path)

    code = re.search(r"\$ ckpt-doctor allowlist last.ckpt\n(.*?)```", page, re.S)[1]
    (tmp_path / "load.py").write_text(f"{code}\nprint(torch.load('last.ckpt', weights_only=True)['global_step'])")
    assert shell("python load.py", tmp_path).stdout == "6\n"


def test_the_crashed_run_is_cured(tmp_path):
    lay_out(tmp_path, CRASHED_RUN)

    assert "$ ckpt-doctor latest out\nout/checkpoint-4\n" in walk_through("Resume a crashed run", tmp_path)


def launch(folder):
    """Run the job script with an srun that only records what it was given."""
    (folder / "bin").mkdir()
    (folder / "bin/srun").write_text('#!/bin/sh\necho "$@" > launched\n')
    (folder / "bin/srun").chmod(0o755)
    shell(re.search(r"```bash\n(.*?)```", section("Auto-resume a SLURM job"), re.S)[1], folder)
    return (folder / "launched").read_text().split()[4:] if (folder / "launched").exists() else None


@pytest.mark.parametrize(
    ("files", "arguments"), [({}, []), (CRASHED_RUN, ["--resume_from_checkpoint", "out/checkpoint-4"])]
)
def test_the_job_starts_afresh_or_resumes(tmp_path, files, arguments):
    lay_out(tmp_path, files)

    assert launch(tmp_path) == arguments


def test_the_job_skips_a_save_that_was_cut_off(tmp_path):
    lay_out(tmp_path, CRASHED_RUN)
    os.truncate(tmp_path / "out/checkpoint-4/optimizer.pt", 1000)

    assert launch(tmp_path) == ["--resume_from_checkpoint", "out/checkpoint-2"]


def test_the_job_does_not_start_while_its_disk_is_not_mounted(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "scratch/out")

    assert launch(tmp_path) is None
