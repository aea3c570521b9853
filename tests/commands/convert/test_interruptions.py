"""A conversion is killed, interrupted or starved of space before each of its file operations in turn."""

import itertools
import resource
import shutil
import subprocess
import sys

import pytest
import torch

from ckpt_doctor import CheckpointError, convert
from tests.support.cases import contents, hashes
from tests.support.conversions import refusal_of, saved
from tests.support.program import doctor

# Audit events come before every open, rename, removal and new folder, whichever library asks for it.
STOPPED_AT = """
import errno, os, signal, sys
from ckpt_doctor.cli.main import main
how, left, *arguments = sys.argv[1:]
left = int(left)
def hook(event, details):
    global left
    is_change = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and details[2] & 3)
    if is_change and "__pycache__" not in str(details[0]) and (left := left - 1) == -1:
        if how == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.kill(os.getpid(), getattr(signal, how))
sys.addaudithook(hook)
try:
    main(arguments)
finally:
    print("finished" * (left >= 0))
"""


def loadable(folder):
    """The weights that from_pretrained would find."""
    if (folder / "model.safetensors").exists():
        return hashes(folder / "model.safetensors")
    if (folder / "model.safetensors.index.json").exists():
        return {name: entry for shard in folder.glob("model-*") for name, entry in hashes(shard).items()}
    return None


@pytest.mark.parametrize(
    ("how", "old", "new"), [("SIGKILL", None, None), ("SIGKILL", "8", "8"), ("SIGINT", None, "8"), ("full", "8", None)]
)
def test_whenever_it_stops_the_weights_are_old_or_new_and_the_next_run_succeeds(tmp_path, how, old, new):
    inputs = [saved(tmp_path, {"a": torch.rand(2), "b": torch.rand(2)}, name) for name in ("old.pt", "new.pt")]
    convert(inputs[0], output=tmp_path / "old", max_shard_size=old)
    convert(inputs[1], output=tmp_path / "new", max_shard_size=new)
    before, out = [path.read_bytes() for path in inputs], tmp_path / "out"
    allowed = [loadable(tmp_path / "old"), loadable(tmp_path / "new")]
    if old and new:
        allowed.append(None)
    arguments = ["convert", inputs[1], "-o", out, "--force"]
    if new:
        arguments += ["--max-shard-size", new]

    for moment in itertools.count():
        shutil.copytree(tmp_path / "old", out)
        done = subprocess.run([sys.executable, "-c", STOPPED_AT, how, str(moment), *arguments], capture_output=True)
        assert b"Traceback" not in done.stderr
        assert loadable(out) in allowed
        convert(inputs[1], output=out, max_shard_size=new, force=True)
        assert contents(out) == contents(tmp_path / "new")
        shutil.rmtree(out)
        if b"finished" in done.stdout:
            break

    assert moment > 5
    assert [path.read_bytes() for path in inputs] == before


def test_a_kill_while_a_new_folder_is_made_leaves_nothing_after_the_next_run(tmp_path):
    path, out = saved(tmp_path, {"a": torch.rand(2)}), tmp_path / "out"

    for moment in itertools.count():
        done = subprocess.run(
            [sys.executable, "-c", STOPPED_AT, "SIGKILL", str(moment), "convert", path, "-o", out], capture_output=True
        )
        assert not out.exists() or list(loadable(out)) == ["a"]
        convert(path, output=out, force=True)
        assert sorted(tmp_path.rglob("*")) == [path, out, out / "model.safetensors"]
        shutil.rmtree(out)
        if b"finished" in done.stdout:
            break


def test_a_write_that_the_system_refuses_leaves_nothing(tmp_path):
    path = saved(tmp_path, {"w": torch.rand(1_000_000)})

    done = doctor(
        "convert",
        path,
        "-o",
        tmp_path / "a" / "b",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)),
    )

    assert (done.returncode, list(tmp_path.iterdir())) == (1, [path])
    assert "io-error" in done.stderr


def test_an_output_larger_than_the_free_space_is_refused_at_once(tmp_path):
    path = saved(tmp_path, {"w": torch.ones(1).expand(shutil.disk_usage(tmp_path).total)})

    assert "are free" in refusal_of(path, limits={"expansion": 10**15}).message


def test_a_second_run_on_one_output_is_refused_while_the_first_goes_on(tmp_path):
    first, second = (saved(tmp_path, {name: torch.rand(9)}, f"{name}.pt") for name in "ab")
    codes = []

    def meanwhile(done, total):
        with pytest.raises(CheckpointError) as caught:
            convert(second, output=tmp_path / "out", force=True)
        codes.append(caught.value.finding.code)

    convert(first, output=tmp_path / "out", progress=meanwhile)

    assert (codes, list(hashes(tmp_path / "out"))) == (["output-busy"], ["a"])
