"""A repair that is killed, interrupted or out of disk leaves nothing wrong, and the next one succeeds."""

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ckpt_doctor import CheckpointError, latest, repair
from ckpt_doctor.core.io.staging import staged
from tests.support.cases import FIXTURES, contents, copy_of
from tests.support.program import doctor

CASE = "hf4.38-crash-zero2-w2"
RUN, LOG = FIXTURES / CASE / "input", FIXTURES / CASE / "train.log"
# Python's audit hook fires just before each change to the file system. Each child signals itself at a later one,
# until one gets through. They are forked after a whole repair, so that none has to import anything.
INTERRUPTED = """
import itertools, os, shutil, signal, sys
from ckpt_doctor import repair
sent, stride, case, log, top, copies = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
def hook(event, args):
    global left
    if event in ("os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), sent)
repair(case, log=log, output=f"{top}/warm")
for left in itertools.count(1, stride):
    run = shutil.copytree(case, f"{top}/{left}/run")
    if copies == "into a folder":
        os.mkdir(f"{top}/{left}/out")
    if not os.fork():
        sys.addaudithook(hook)
        repair(run, log=log, in_place=not copies, output=f"{top}/{left}/out" if copies else None)
        os._exit(0)
    if not (status := os.wait()[1]):
        break
    assert os.waitstatus_to_exitcode(status) == -sent
    print(run, flush=True)
"""


def interrupted_runs(sent, stride, top, copies=""):
    arguments = map(str, (int(sent), stride, RUN, LOG, top, copies))
    done = subprocess.run([sys.executable, "-B", "-c", INTERRUPTED, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    runs = [Path(line) for line in done.stdout.splitlines()]
    assert len(runs) * stride > 10
    return runs


@pytest.fixture(scope="module")
def cured(tmp_path_factory):
    run = copy_of(CASE, tmp_path_factory.mktemp("cured")).parent
    repair(run, log=LOG, in_place=True)
    return contents(run)


@pytest.mark.parametrize(("sent", "stride"), [(signal.SIGKILL, 2), (signal.SIGINT, 5)], ids=["kill", "ctrl-c"])
def test_in_place_can_be_stopped_at_any_change(tmp_path, cured, sent, stride):
    original, time = contents(RUN / "tmp-checkpoint-4"), (RUN / "tmp-checkpoint-4").stat().st_mtime_ns
    for run in interrupted_runs(sent, stride, tmp_path):
        now = contents(next(run.glob("*checkpoint-4")))
        assert all(data in (now[name], now.get(f"{name}.bak")) for name, data in original.items())
        assert latest(run).path is None or contents(run) == cured

        assert not repair(run, log=LOG, in_place=True).errors

        assert contents(run) == cured
        assert (run / "checkpoint-4").stat().st_mtime_ns == time, run
        assert not list(run.rglob(".ckpt-doctor*"))


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
@pytest.mark.parametrize("copies", ["as a new folder", "into a folder"])
def test_a_stopped_copy_never_looks_whole_and_can_be_run_again(tmp_path, cured, sent, copies):
    whole = {name: data for name, data in cured.items() if not name.endswith(".bak")}
    for run in interrupted_runs(sent, 11, tmp_path, copies):
        output = run.with_name("out")
        if output.exists() and latest(output).path:
            assert contents(output).items() >= whole.items()

        assert not repair(run, log=LOG, output=output).errors

        assert set(run.parent.iterdir()) == {run, output}
        assert contents(output) == whole


def test_a_stopped_copy_is_not_finished_over_another_input_or_the_users_files(tmp_path):
    run, output = copy_of(CASE, tmp_path).parent, tmp_path / "out"
    output.mkdir()
    (output / "ckpt-doctor-copy.incomplete").write_text(str(run))
    (output / "notes.txt").write_text("mine")

    for original in (RUN, run):
        with pytest.raises(CheckpointError, match="exists already"):
            repair(original, output=output)


@pytest.mark.parametrize("flags", [["--in-place"], ["-o", "out"]], ids=["in place", "copy"])
def test_a_disk_that_fills_up_changes_nothing(tmp_path, flags):
    folder = copy_of(CASE, tmp_path)
    before, time = contents(tmp_path), folder.stat().st_mtime_ns

    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    done = doctor("repair", folder, *flags, cwd=tmp_path, preexec_fn=fill_up)

    assert (done.returncode, contents(tmp_path), folder.stat().st_mtime_ns) == (1, before, time)
    assert os.strerror(errno.EFBIG) in done.stderr
    assert not repair(folder, **({"output": tmp_path / "out"} if "-o" in flags else {"in_place": True})).errors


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
