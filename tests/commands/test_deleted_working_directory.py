"""A shell that stands in a checkpoint which the run has since rotated away."""

import pytest
import torch
from safetensors.torch import load_file

from ckpt_doctor import CheckpointError, convert, diff, latest, scan
from ckpt_doctor.cli.render.sarif import sarif
from tests.support.cases import target
from tests.support.conversions import saved


@pytest.fixture(autouse=True)
def _stand_in_a_deleted_folder(tmp_path, monkeypatch):
    (tmp_path / "rotated").mkdir()
    monkeypatch.chdir(tmp_path / "rotated")
    (tmp_path / "rotated").rmdir()


def test_absolute_paths_work(tmp_path):
    path = saved(tmp_path, {"w": torch.ones(2), "steps": range(3)})

    convert(path, output=tmp_path / "out.safetensors")

    assert load_file(tmp_path / "out.safetensors")["w"].tolist() == [1, 1]
    assert diff(path, tmp_path / "out.safetensors").same
    [result] = sarif(scan(tmp_path, torch="2.13"))["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == path.as_uri()


def test_a_whole_run_is_examined():
    checkpoint = target("hf-zero2-w2-qwen2")

    assert not scan(checkpoint.parent).errors
    assert latest(checkpoint.parent).path == str(checkpoint)


def test_a_relative_path_is_refused_with_the_cause(tmp_path):
    saved(tmp_path, {"w": torch.ones(2)})

    with pytest.raises(CheckpointError, match="working directory has been deleted"):
        convert("../in.pt", output=tmp_path / "out.safetensors")
