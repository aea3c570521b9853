"""A file that could not be read is not damaged, so a repair neither replaces it nor builds on its absence."""

import errno
import os
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

from ckpt_doctor import repair
from tests.support.cases import contents, copy_of


@contextmanager
def failing(path, skip=0, times=None):
    """Opening or listing `path` gives an I/O error: after `skip` successes, and `times` times or for ever."""
    calls = []

    def wrapped(real):
        def call(opened, *args, **options):
            if not isinstance(opened, int) and os.fspath(opened) == str(path):
                calls.append(opened)
                if len(calls) > skip and (times is None or len(calls) <= skip + times):
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(opened, *args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "open", wrapped(os.open))
        patch.setattr(os, "scandir", wrapped(os.scandir))
        yield calls


def checkpoint_of(case, tmp_path):
    return next(copy_of(case, tmp_path).parent.glob("**/checkpoint-4"))


def planned(path, **flags):
    return [os.path.basename(cure.path) for cure in repair(path, allow_lossy=True, **flags).cures]


def test_a_valid_state_stays_whichever_read_of_it_fails(tmp_path):
    folder = checkpoint_of("hf-plain-llama", tmp_path)
    repair(folder, in_place=True)
    state = folder / "trainer_state.json"
    with failing(state, times=0) as reads:
        repair(folder)

    assert reads
    for skip in range(len(reads)):
        with failing(state, skip, times=1):
            assert planned(folder) == []
    with failing(state):
        report = repair(folder, in_place=True, allow_lossy=True)
    assert (report.cures, [finding.code for finding in report.errors]) == ([], ["io-error"])
    assert "could not be read" in report.remarks[0]


def test_a_state_past_the_size_limit_stays(tmp_path):
    state = checkpoint_of("hf-plain-llama", tmp_path) / "trainer_state.json"

    assert planned(state, limits={"header-bytes": state.stat().st_size - 1}) == []


@pytest.mark.parametrize("name", ["trainer_state.json", "adapter_model.safetensors", "latest"])
def test_a_link_to_a_disk_that_is_not_mounted_stays(tmp_path, name):
    folder = checkpoint_of("hf-zero3-w3-lora", tmp_path)
    (folder / name).unlink()
    (folder / name).symlink_to(tmp_path / "unmounted" / name)

    assert name not in planned(folder)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-2",
        "checkpoint-2/trainer_state.json",
        "checkpoint-2/training_args.bin",
        "checkpoint-4/training_args.bin",
        "checkpoint-4/config.json",
        "checkpoint-4/scheduler.pt",
    ],
)
def test_a_state_is_not_rebuilt_without_a_source_that_is_there(tmp_path, name):
    folder = copy_of("hf-crash-tensor-plain", tmp_path)
    assert "trainer_state.json" in planned(folder)

    with failing(folder.parent / name):
        assert "trainer_state.json" not in planned(folder)


def test_weights_are_not_refilled(tmp_path):
    folder = checkpoint_of("hf-zero2-w2-qwen2", tmp_path)

    with failing(folder / "model.safetensors"):
        assert "model.safetensors" not in planned(folder)


@pytest.mark.parametrize("unreadable", ["*rank_1*", "the folder"])
@pytest.mark.parametrize("has_latest", [True, False])
def test_latest_does_not_go_back_to_an_earlier_tag(tmp_path, unreadable, has_latest):
    run = copy_of("zero2-w2-bf16-tags", tmp_path)
    newest = run / (run / "latest").read_text()
    if not has_latest:
        (run / "latest").unlink()

    with failing(next(newest.glob(unreadable), newest)):
        assert planned(run) == []


def test_an_index_is_not_rebuilt(tmp_path):
    for number in (1, 2):
        save_file({f"w{number}": torch.ones(2)}, tmp_path / f"model-{number:05}-of-00002.safetensors", {"format": "pt"})
    assert [cure.code for cure in repair(tmp_path, in_place=True).cures] == ["bad-index"]

    with failing(tmp_path / "model.safetensors.index.json"):
        assert planned(tmp_path) == []


def test_the_list_of_losses_is_not_taken_for_the_mark_of_a_finished_save(tmp_path):
    folder = checkpoint_of("hf-plain-llama", tmp_path)
    os.truncate(folder / "model.safetensors", 15000)
    repair(folder, in_place=True, allow_lossy=True)
    before = contents(folder)

    with failing(folder / "checkpoint-is-incomplete.txt"):
        repair(folder, in_place=True)

    assert contents(folder) == before
