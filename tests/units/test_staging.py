"""The hidden folder in which an output is written."""

import os

import pytest

from ckpt_doctor.core.io.staging import STAGING_NAME, staged


def test_a_worker_of_an_ended_run_cannot_reach_the_next_runs_file(tmp_path):
    with staged(tmp_path / "out") as ended:
        known_to_worker = ended.folder / "model.safetensors"

    with staged(tmp_path / "out") as stage:
        (stage.folder / "model.safetensors").write_bytes(b"new")
        with pytest.raises(FileNotFoundError):
            os.open(known_to_worker, os.O_WRONLY)


@pytest.mark.parametrize("name", ["files", "files-0123456789abcdef"])
def test_the_stage_of_a_killed_run_is_removed_before_the_next_one_writes(tmp_path, name):
    left = tmp_path / STAGING_NAME / name
    left.mkdir(parents=True)
    (left / "model.safetensors").write_bytes(b"old")

    with staged(tmp_path):
        assert not left.exists()

    assert list(tmp_path.iterdir()) == []
