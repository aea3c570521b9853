"""A base on a Hub that runs on loopback."""

import os

import pytest

from ckpt_doctor import convert
from tests.support.cases import contents
from tests.support.loras import saved_base, with_lora
from tests.support.program import doctor
from tests.support.servers import serving


@pytest.mark.slow
def test_a_base_on_the_hub_gives_the_bytes_of_a_local_one(tmp_path):
    kind = saved_base(tmp_path / "base", max_shard_size="5KB")
    with_lora(kind.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", merge_into=tmp_path / "base", output=tmp_path / "local")

    with serving(tmp_path / "base") as server:
        home = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        done = doctor("convert", "adapter", "--merge-into", "hf://org/repo", cwd=tmp_path, env=os.environ | home)

    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "hf-adapter") == contents(tmp_path / "local")
