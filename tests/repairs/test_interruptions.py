"""A repair that is killed, interrupted or out of disk leaves nothing wrong, and the next one succeeds."""

import errno
import os
import resource
import signal
import subprocess
import sys

import pytest

from ckpt_doctor import CheckpointError, latest, repair
from ckpt_doctor.core.staging import staged
from tests.support.cases import FIXTURES, contents, copy_of
from tests.support.program import doctor

CASE = "hf4.38-crash-zero2-w2"
LOG = FIXTURES / CASE / "train.log"
# Python's audit hook fires just before each change to the file system. The child signals itself at the n-th.
INTERRUPTED = """
import os, sys
from ckpt_doctor import repair
signal, left, path, log, output = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
def hook(event, args):
    global left
    if event in ("os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal)
sys.dont_write_bytecode = True
sys.addaudithook(hook)
repair(path, log=log, in_place=not output, output=output or None)
"""


def interrupted(sent, at, run, output=""):
    arguments = map(str, (int(sent), at, run, LOG, output))
    return subprocess.run([sys.executable, "-c", INTERRUPTED, *arguments], capture_output=True).returncode != 0


@pytest.fixture(scope="module")
def cured(tmp_path_factory):
    run = copy_of(CASE, tmp_path_factory.mktemp("cured")).parent
    repair(run, log=LOG, in_place=True)
    return contents(run)


@pytest.mark.parametrize(("sent", "stride"), [(signal.SIGKILL, 2), (signal.SIGINT, 5)], ids=["kill", "ctrl-c"])
def test_in_place_can_be_stopped_at_any_change(tmp_path, cured, sent, stride):
    for at in range(1, 100, stride):
        folder = copy_of(CASE, tmp_path / str(at))
        run, time, original = folder.parent, folder.stat().st_mtime_ns, contents(folder)
        if not interrupted(sent, at, run):
            break
        now = contents(next(run.glob("*checkpoint-4")))
        assert all(data in (now[name], now.get(f"{name}.bak")) for name, data in original.items())
        assert latest(run).path is None or contents(run) == cured

        assert not repair(run, log=LOG, in_place=True).errors

        assert contents(run) == cured
        assert (run / "checkpoint-4").stat().st_mtime_ns == time, at
        assert not list(run.rglob(".ckpt-doctor*"))
    assert 10 < at < 99


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_copy_appears_whole_or_not_at_all(tmp_path, cured, sent):
    run, whole = FIXTURES / CASE / "input", {name: data for name, data in cured.items() if not name.endswith(".bak")}
    for at in range(1, 200, 11):
        output = tmp_path / str(at) / "out"
        output.parent.mkdir()
        if not interrupted(sent, at, run, output):
            break
        if not output.exists():
            repair(run, log=LOG, output=output)
            assert list(output.parent.iterdir()) == [output]
        assert contents(output) == whole
    assert 10 < at < 190


@pytest.mark.parametrize("flags", [["--in-place"], ["-o", "out"]], ids=["in place", "copy"])
def test_a_disk_that_fills_up_changes_nothing(tmp_path, flags):
    folder = copy_of(CASE, tmp_path)
    before, time = contents(tmp_path), folder.stat().st_mtime_ns

    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    done = doctor("repair", folder, *flags, cwd=tmp_path, preexec_fn=fill_up)

    assert (done.returncode, contents(tmp_path), folder.stat().st_mtime_ns) == (1, before, time)
    assert os.strerror(errno.EFBIG) in done.stderr
    assert doctor("repair", folder, *flags, cwd=tmp_path).returncode == 0


def test_two_runs_do_not_mix(tmp_path, cured):
    folder = copy_of(CASE, tmp_path)
    with staged(folder), pytest.raises(CheckpointError, match="another run"):
        repair(folder, log=LOG, in_place=True)
    assert not (folder / "trainer_state.json").exists()

    repair(folder, log=LOG, in_place=True)

    assert contents(folder.parent) == cured


def test_a_state_that_training_writes_meanwhile_is_not_replaced(tmp_path):
    folder = copy_of(CASE, tmp_path)

    with pytest.raises(CheckpointError, match="changed"):
        repair(folder, in_place=True, progress=lambda *_: (folder / "trainer_state.json").write_text("theirs"))

    assert (folder / "trainer_state.json").read_text() == "theirs"
