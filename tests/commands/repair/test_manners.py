"""A repair keeps owners and modes, stays inside its path, and copes with links and long runs."""

import os
import resource
import shutil
import stat

import pytest

from ckpt_doctor import CheckpointError, repair
from tests.support.cases import contents, copy_of
from tests.support.program import doctor

# Only root can give files away. Anyone else has at least another group, or keeps their own.
OWNER = (1234, 2345) if os.geteuid() == 0 else (os.geteuid(), [os.getegid(), *os.getgroups()][-1])


@pytest.fixture
def run(tmp_path):
    """A run whose last save crashed, and whose RNG states need a rewrite."""
    return copy_of("hf-crash-tensor-plain", tmp_path).parent


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.mark.parametrize("how", ["in place", "new copy", "empty folder"])
def test_old_and_new_files_have_the_runs_owner_group_and_mode(run, tmp_path, how):
    (run / ".env").write_text("KEY=value\n")
    (run / "empty").mkdir()
    modes = {".env": 0o600, "rng_state.pth": 0o440, "rng_state.pth.bak": 0o440}
    for path in [run, *run.rglob("*")]:
        os.chown(path, *OWNER)
        path.chmod(0o2770 if path.is_dir() else modes.get(path.name, 0o660))
    result = run if how == "in place" else tmp_path / "out"
    if how == "empty folder":
        result.mkdir()

    assert not repair(run, **({"in_place": True} if how == "in place" else {"output": result})).errors

    assert (result / "checkpoint-4/trainer_state.json").exists() and (result / "empty").is_dir()
    for path in [result, *result.rglob("*")]:
        assert access(path) == (*OWNER, 0o2770 if path.is_dir() else modes.get(path.name, 0o660)), path


def test_the_copy_of_a_private_file_is_private_while_it_is_written(run, tmp_path):
    file, seen = run / "checkpoint-2/model.safetensors", []
    file.chmod(0o400)

    def look(*_):
        seen.extend(access(path)[2] for path in (tmp_path / "out").rglob(file.name))

    repair(file, output=tmp_path / "out", progress=look)

    assert (set(seen), access(tmp_path / "out" / file.name)[2]) == ({0o600}, 0o400)


def test_a_run_can_have_more_checkpoints_than_a_process_may_open_files(run, tmp_path):
    for step in range(40):
        (tmp_path / f"long/save-{step}").mkdir(parents=True)
        shutil.copy(run / "checkpoint-2/rng_state.pth", tmp_path / f"long/save-{step}")

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))

    done = doctor("repair", tmp_path / "long", "--in-place", preexec_fn=few_files)

    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("long/*/rng_state.pth.bak"))) == 40


def test_links_that_dangle_or_lead_up_are_copied_as_links(run, tmp_path):
    links = {"debug.log": "/gone/debug.log", "itself": ".", "checkpoint-2/above": "..", "loop": "loop"}
    for name, target in links.items():
        (run / name).symlink_to(target)
    (tmp_path / "out").mkdir()

    repair(run, output=tmp_path / "out")

    assert {name: os.readlink(tmp_path / "out" / name) for name in links} == links
    assert (tmp_path / "out/checkpoint-4/trainer_state.json").exists()


def test_another_run_behind_a_linked_folder_is_left_alone(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    (run / "baseline").symlink_to(other)
    before = contents(other)

    report = repair(run, in_place=True)

    assert contents(other) == before
    assert (run / "checkpoint-4/trainer_state.json").exists()
    assert any(remark.startswith(str(run / "baseline")) for remark in report.remarks)
    assert not repair(run / "baseline", in_place=True).errors


def test_the_target_of_a_linked_file_is_left_alone(run, tmp_path):
    link = run / "checkpoint-2/rng_state.pth"
    target = link.rename(tmp_path / "rng_state.pth")
    link.symlink_to(target)
    before = target.read_bytes()

    [cure] = repair(link, in_place=True).cures

    assert target.read_bytes() == before != link.read_bytes()
    assert str(target) in cure.notes[-1]


def test_a_deleted_working_directory_stops_only_a_relative_output(run, tmp_path, monkeypatch):
    (tmp_path / "rotated").mkdir()
    monkeypatch.chdir(tmp_path / "rotated")
    (tmp_path / "rotated").rmdir()

    with pytest.raises(CheckpointError, match="no such file"):
        repair(run, output="out")
    assert not repair(run, in_place=True).errors
