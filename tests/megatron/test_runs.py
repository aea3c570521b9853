"""A `--save` folder with several iterations: which one is converted, and which one resumes."""

import io
import math
import os
import shutil

import pytest
import torch
from click.testing import CliRunner
from torch.distributed.checkpoint import FileSystemReader

from ckpt_doctor import convert, latest, scan
from ckpt_doctor.cli.main import main
from tests.support.cases import FIXTURES
from tests.support.conversions import refusal_of

TRACKER, LATEST_PROGRESS = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
DIST, RANKS = "torch_dist-mixtral-ep2-distributed-adam", "torch-llama-pp2-dp2-distributed-adam"


def scanned(run):
    return CliRunner().invoke(main, ["scan", str(run)]).stdout


def run_of(case, folder):
    """Iterations 10 and 20. Both record the step 20, and then their names give the order."""
    run = shutil.copytree(FIXTURES / "megatron" / case / "input", folder / "run")
    shutil.copytree(run / "iter_0000020", run / "iter_0000010")
    return run


@pytest.mark.parametrize(("case", "world_size"), [(DIST, 2), (RANKS, 4), ("mcore-qwen2-tp2-tied", 2)])
def test_a_whole_iteration_resumes(case, world_size):
    [save] = scan(FIXTURES / "megatron" / case / "input").saves

    assert (save.loop, save.step, save.world_size, save.resumes, save.diverged) == (
        "megatron",
        20,
        world_size,
        True,
        False,
    )


@pytest.mark.parametrize("case", ["mcore-llama-tp2-pp2", "megatron-mixtral-tp2-ep2"])
def test_an_iteration_without_an_optimizer_is_a_model_only(case):
    report = scan(FIXTURES / "megatron" / case / "input")

    assert [save.resumes for save in report.saves] == [False]
    assert report.errors == []


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        (DIST, "metadata.json"),
        (DIST, "common.pt"),
        (DIST, ".metadata"),
        (DIST, "__1_0.distcp"),
        (RANKS, "mp_rank_00_001/distrib_optim.pt"),
        (RANKS, "mp_rank_00_001/model_optim_rng.pt"),
    ],
)
@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 20)], ids=["lost", "cut"])
def test_latest_passes_over_an_iteration_that_lacks_a_file(case, lost, harm, tmp_path):
    run = run_of(case, tmp_path)
    harm(run / "iter_0000020" / lost)

    found = latest(run)

    assert found.path == str(run / "iter_0000010")
    assert lost.rpartition("/")[2] in found.skipped[0].reason


def test_a_scan_tells_how_to_load_the_last_good_iteration(tmp_path):
    run = run_of(DIST, tmp_path)
    (run / "iter_0000030").mkdir()

    assert f"--load {run} --ckpt-step 20" in scanned(run)


@pytest.mark.parametrize(
    ("text", "chosen"), [("10\r\n", "iter_0000010"), ("release", "release"), (None, "iter_0000020")]
)
def test_convert_takes_the_iteration_that_megatron_would_load(text, chosen, tmp_path):
    run = run_of(DIST, tmp_path)
    (run / TRACKER).unlink()
    if text:
        shutil.copytree(run / "iter_0000020", run / "release")
        (run / TRACKER).write_text(text)

    assert convert(run, to="hf", output=tmp_path / "out").source == str(run / chosen)
    assert [finding.code for finding in scan(run).findings if TRACKER in finding.path] == ["missing-file"] * (not text)


@pytest.mark.parametrize("text", ["30", ""])
def test_a_tracker_that_leads_nowhere_is_named(text, tmp_path):
    run = run_of(RANKS, tmp_path)
    (run / TRACKER).write_text(text)

    finding = refusal_of(run)

    assert finding.path.endswith(TRACKER)
    assert str(run / "iter_0000020") in finding.help
    assert finding in scan(run).errors


@pytest.fixture
def newer_run(tmp_path):
    """Release 0.21 also names the iteration in a copy of its train_state.pt, and goes by that."""
    run = run_of("mcore-llama-tp2-pp2", tmp_path)
    torch.save(torch.load(run / LATEST_PROGRESS) | {"step": torch.tensor(10)}, run / "iter_0000010/train_state.pt")
    return run


def test_convert_follows_latest_train_state(newer_run, tmp_path):
    (newer_run / TRACKER).unlink()
    shutil.copyfile(newer_run / "iter_0000010/train_state.pt", newer_run / LATEST_PROGRESS)

    assert convert(newer_run, to="hf", output=tmp_path / "out").source == str(newer_run / "iter_0000010")


@pytest.mark.parametrize(("is_deleted", "severity"), [(False, "warning"), (True, "error")])
def test_a_rollback_in_the_text_alone_is_named_with_its_cure(is_deleted, severity, newer_run, tmp_path):
    (newer_run / TRACKER).write_text("10")
    if is_deleted:
        shutil.rmtree(newer_run / "iter_0000020")

    [found] = [finding for finding in scan(newer_run).findings if "latest_" in finding.path]

    assert (found.severity, found.message) == (severity, refusal_of(newer_run).message)
    assert found.help.endswith(f"iter_0000010 as the path, or copy its train_state.pt over {LATEST_PROGRESS}")
    shutil.copyfile(newer_run / "iter_0000010/train_state.pt", newer_run / LATEST_PROGRESS)
    assert convert(newer_run, to="hf", output=tmp_path / "out").source == str(newer_run / "iter_0000010")


def test_an_iteration_that_was_renamed_to_release_needs_latest_train_state_gone(newer_run, tmp_path):
    (newer_run / "iter_0000020").rename(newer_run / "release")
    (newer_run / TRACKER).write_text("release")

    assert refusal_of(newer_run).help.endswith(f"or delete {LATEST_PROGRESS}")
    (newer_run / LATEST_PROGRESS).unlink()
    assert convert(newer_run, to="hf", output=tmp_path / "out").source == str(newer_run / "release")


@pytest.mark.parametrize("case", [DIST, RANKS])
def test_an_export_in_an_iterations_folder_does_not_hide_the_save(case, tmp_path):
    run = run_of(case, tmp_path)
    convert(run, to="hf", output=tmp_path / "out", max_shard_size="2KB")
    shutil.copytree(tmp_path / "out", run / "iter_0000020", dirs_exist_ok=True)

    assert latest(run).path == str(run / "iter_0000020")


def spoil_moments(iteration, keeps=lambda offset: False):
    """Write NaN into Adam's moments, but for those chunks of `torch_dist` that `keeps`."""
    for file in iteration.rglob("distrib_optim.pt"):
        content = torch.load(file, weights_only=False)
        for buffers in content[0].values():
            buffers["exp_avg_sq"].fill_(math.nan)
        torch.save(content, file)
    stored = FileSystemReader(iteration).read_metadata().storage_data if (iteration / ".metadata").exists() else {}
    for index, place in stored.items():
        if "exp_avg" in index.fqn and not keeps(index.offset[0]):
            with (iteration / place.relative_path).open("r+b") as file:
                file.seek(place.offset)
                moment = torch.load(io.BytesIO(file.read(place.length)))
                file.seek(place.offset)
                torch.save(moment.fill_(math.nan), spoiled := io.BytesIO())
                assert file.write(spoiled.getvalue()) == place.length


@pytest.mark.parametrize("case", [DIST, RANKS])
def test_latest_passes_over_moments_that_became_nan(case, tmp_path):
    run = run_of(case, tmp_path)
    spoil_moments(run / "iter_0000020")

    assert [save.diverged for save in scan(run).saves] == [False, True]
    assert latest(run).path == str(run / "iter_0000010")


def test_nan_in_the_padding_of_a_bucket_is_no_divergence(tmp_path):
    """Padding is never initialised, and may be anywhere but at the start."""
    run = run_of(DIST, tmp_path)
    spoil_moments(run / "iter_0000020", keeps=lambda offset: offset == 0)

    assert scan(run).errors == []


@pytest.mark.parametrize(("case", "target"), [(DIST, "hf"), (RANKS, "hf"), ("mcore-qwen3-pp2-no-args", "safetensors")])
def test_a_scan_offers_the_export_that_works(case, target):
    assert f"/input --to {target}" in scanned(FIXTURES / "megatron" / case / "input")
