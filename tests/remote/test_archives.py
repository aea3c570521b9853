"""Archives on a web server and on a Hub, both on loopback."""

import os
import tarfile

import numpy as np
import torch
from safetensors.torch import load_file

from ckpt_doctor import convert, scan
from tests.support.carriers import WritesMarker, tar_of, torch_bytes, write_case, zip_of
from tests.support.program import doctor
from tests.support.servers import serving


def test_a_url_may_name_a_member(tmp_path):
    weights = {"w": torch.arange(6.0)}
    write_case(tmp_path, {"ppo.zip": zip_of({"a/policy.pth": torch_bytes(weights)})})

    with serving(tmp_path) as server:
        convert(f"{server.url}/ppo.zip/a/policy.pth", output=tmp_path / "out.safetensors")

    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), weights)


def test_an_array_of_objects_is_found_among_a_repositorys_many_arrays(tmp_path):
    for number in range(70):
        np.save(tmp_path / f"{number}.npy", np.array([WritesMarker(tmp_path / "marker") if number == 50 else 1]))

    with serving(tmp_path) as server:
        home = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        done = doctor("scan", "hf://org/repo", env=os.environ | home)

    assert "error[dangerous-global]: 50.npy" in done.stdout


def test_a_repository_is_judged_by_content_without_downloading_its_large_archives(tmp_path):
    dangerous = torch_bytes(WritesMarker(tmp_path / "marker"))
    large = tarfile.TarInfo("audio.wav")
    large.size = 200_000_000
    write_case(tmp_path, {"notes.txt": dangerous, "asr.nemo": large.tobuf(), "data.tar.gz": tar_of({"a": b"a"}, "gz")})
    os.truncate(tmp_path / "data.tar.gz", large.size)
    os.truncate(tmp_path / "asr.nemo", tarfile.BLOCKSIZE + large.size)
    with (tmp_path / "asr.nemo").open("ab") as file:
        file.write(tar_of({"weights.ckpt": dangerous}))

    with serving(tmp_path) as server:
        home = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        done = doctor("scan", "hf://org/repo", env=os.environ | home)
        alone = scan(f"{server.url}/asr.nemo")

    text = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert all(words in text for words in ("notes.txt", "asr.nemo/weights.ckpt", "[not-examined]: data.tar.gz"))
    assert [finding.path.rpartition("/")[2] for finding in alone.errors] == ["weights.ckpt"]
    assert server.sent < 3_000_000
