"""Imports are most of the time that a scan takes, so it must not bring what it has no use for."""

import subprocess
import sys

from tests.support.cases import target

UNUSED = ("numpy", "rich", "tempfile", "subprocess", "ckpt_doctor.converters", "ckpt_doctor.frameworks.translation")
UNUSED += ("ckpt_doctor.frameworks.libraries.checks", "ckpt_doctor.loaders.layouts.sliced")


def test_a_scan_of_zero_shards_imports_nothing_for_other_work():
    shards = target("hf-zero3-w8-llama") / "global_step4"
    command = [sys.executable, "-X", "importtime", "-m", "ckpt_doctor", "scan", shards, "--json"]

    done = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ckpt_doctor.analyzer.scanning" in imported
    assert imported & set(UNUSED) == set()
