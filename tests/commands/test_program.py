import json
import os
import pty
import subprocess
import sys

import pytest
import torch

from ckpt_doctor.core.text import quote
from tests.support.cases import copy_of, expected, hashes, target
from tests.support.conversions import saved
from tests.support.program import doctor

PROGRAM = [sys.executable, "-m", "ckpt_doctor"]


@pytest.mark.parametrize(
    ("case", "flags", "code"),
    [
        ("zero2-w2-bf16", [], 0),
        ("zero2-w2-bf16", ["--fail-on", "warning"], 1),
        ("hf-crash-tensor-plain", [], 1),
        ("hf-crash-tensor-plain", ["--fail-on", "never"], 0),
        ("zero2-w2-bf16", ["--torch", "new"], 2),
        ("zero2-w2-bf16", ["--limit", "opcodes"], 2),
        ("zero2-w2-bf16", ["--limit", "opcodes=10"], 1),
    ],
)
def test_the_exit_code_of_a_scan(case, flags, code):
    assert doctor("scan", target(case), *flags).returncode == code


def test_a_refusal_is_json_too_when_json_was_asked_for(tmp_path):
    done = doctor("convert", tmp_path / "nowhere.pt", "--json")

    assert [finding["code"] for finding in json.loads(done.stdout)["findings"]] == ["missing-file"]


def test_a_closed_pipe_is_no_crash():
    reading, writing = os.pipe()
    os.close(reading)

    done = subprocess.run([*PROGRAM, "scan", target("hf-zero3-w8-llama")], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)

    assert done.stderr == b""


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(tmp_path):
    command = [*PROGRAM, "convert", target("zero2-w2-bf16"), "-o", tmp_path, "--force"]
    ours, theirs = pty.openpty()

    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True)

    assert b"Converting" in os.read(ours, 1 << 16)
    assert subprocess.run(command, capture_output=True).stderr == b""


def test_text_from_a_file_reaches_the_terminal_escaped(tmp_path):
    path = saved(tmp_path, {"model": {"a.weight": torch.ones(1)}, "\x1b[2J[bold]": 1}, "a\x1b[31m\n.pt")

    printed = doctor("scan", tmp_path).stdout + doctor("convert", path).stdout

    assert "\x1b" not in printed
    assert r"\x1b[2J[bold]" in printed


@pytest.mark.parametrize("word", ["plain", "a b é", "$(touch x); 'q'", "line\nbreak\x1b\\'", os.fsdecode(b"\xff")])
def test_a_quoted_word_comes_out_of_a_shell_unchanged(word):
    assert quote(word).isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf %s {quote(word)}"]) == os.fsencode(word)


def test_the_printed_cure_works_on_a_read_only_folder_with_an_awkward_name(tmp_path):
    run = copy_of("zero3-w2-bf16", tmp_path).rename(tmp_path / "-mon modèle's")
    subprocess.run(["chmod", "-R", "a-w", run], check=True)
    report = doctor("scan", "--", run.name, cwd=tmp_path).stdout
    cure = next(line for line in report.splitlines() if line.startswith("  ckpt-doctor convert"))

    subprocess.run(["bash", "-c", cure.replace("ckpt-doctor", " ".join(PROGRAM), 1)], cwd=tmp_path, check=True)

    assert hashes(tmp_path / f"safetensors-{run.name}") == expected("zero3-w2-bf16")["weights"]
