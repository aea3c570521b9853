"""Which checkpoint is the last good one, when a run has diverged, mixed its files or cannot be read."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from ckpt_doctor import CheckpointError, latest, repair, scan
from tests.support import loops
from tests.support.cases import copy_of
from tests.support.conversions import saved
from tests.support.program import doctor
from tests.support.ranks import run_ranks
from tests.support.trainer_runs import diverging_at, make_trainer
from tests.support.unprivileged import doctor_as_a_user


def _train(output, diverges):
    make_trainer(output, save_steps=2, max_steps=6, callbacks=[diverging_at(3)] if diverges else []).train()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run_ranks(None, _train, str(folder / "healthy"), False)
    run_ranks(None, _train, str(folder / "diverged"), True)
    run_ranks(None, loops.accelerate, str(folder / "accelerate"))
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "healthy", tmp_path / "run")


def codes(path, **options):
    return {finding.code for finding in scan(path, **options).findings if finding.severity != "note"} - {
        "needs-allowlist"
    }


def test_a_diverged_run_goes_back_to_its_last_good_checkpoint(runs):
    report, chosen = scan(runs / "diverged"), latest(runs / "diverged")

    assert [(save.step, save.diverged) for save in report.saves] == [(2, False), (4, True), (6, True)]
    assert all("since step 4" in finding.message for finding in report.errors)
    assert (chosen.step, len(chosen.skipped)) == (2, 2)
    assert doctor("scan", "diverged", cwd=runs).stdout.startswith(
        "Diverged: the last good checkpoint is diverged/checkpoint-2."
    )


def test_a_nan_in_the_log_alone_proves_nothing(run):
    state = json.loads((run / "checkpoint-6/trainer_state.json").read_text())
    state["log_history"][-1]["grad_norm"] = float("nan")
    (run / "checkpoint-6/trainer_state.json").write_text(json.dumps(state))

    assert latest(run).step == 6


def test_buffers_and_single_values_are_no_divergence(tmp_path):
    layer = torch.nn.Linear(64, 64)
    layer.weight.data[0] = torch.nan
    buffers = {"attn.bias": torch.full((8, 8), -torch.inf).triu(1), "mask": torch.full((4,), -torch.inf)}
    observer = torch.ao.quantization.MinMaxObserver().state_dict(prefix="weight_fake_quant.")

    assert codes(saved(tmp_path, {**layer.state_dict(), **buffers, **observer})) == set()


@pytest.mark.parametrize("case", ["zero2-w2-bf16", "zero3-w3-bf16-subgroups"])
def test_zeros_moments_are_sampled_and_read_by_parameter_name(tmp_path, case):
    run = copy_of(case, tmp_path)
    shards = {path: torch.load(path, weights_only=False) for path in sorted(run.glob("*/*optim_states.pt"))}
    inner = [shard["optimizer_state_dict"] for shard in shards.values()]
    states = [each.get("base_optimizer_state", each.get("optimizer_state_dict"))["state"][0] for each in inner]
    model = torch.load(min(run.glob("*/*model_states.pt")), weights_only=False)
    first = next(iter(model["param_shapes"][0]))

    states[0]["exp_avg_sq"][0] = torch.nan
    torch.save(next(iter(shards.values())), min(shards))
    (finding,) = (each for each in scan(run, deep=True).findings if each.code == "non-finite")
    assert f"{first}.exp_avg_sq (1 NaN" in finding.message
    assert codes(run) == set()

    for state, (path, shard) in zip(states, shards.items(), strict=True):
        state["exp_avg_sq"].fill_(torch.inf)
        torch.save(shard, path)
    assert [save.diverged for save in scan(run).saves] == [True]


def as_sharded_fsdp(run):
    """The files of FSDP's SHARDED_STATE_DICT, which has no config.json and no training_args.bin."""
    for folder in run.glob("checkpoint-*"):
        model, optimizer = load_file(folder / "model.safetensors"), torch.load(folder / "optimizer.pt")
        dcp.save({"model": model}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
        dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "optimizer_0", no_dist=True)
        for name in ("model.safetensors", "optimizer.pt", "config.json", "generation_config.json", "training_args.bin"):
            (folder / name).unlink()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_deep_scan_reads_the_moments_of_a_distributed_optimizer(run):
    optimizer = torch.load(run / "checkpoint-6/optimizer.pt")
    optimizer["state"][1]["exp_avg"][3, 3] = torch.nan
    torch.save(optimizer, run / "checkpoint-6/optimizer.pt")
    as_sharded_fsdp(run)

    assert (codes(run), codes(run, deep=True)) == (set(), {"non-finite"})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_crashed_save_of_a_sharded_fsdp_run_is_noticed_and_rebuilt(run):
    as_sharded_fsdp(run)
    written = json.loads((run / "checkpoint-6/trainer_state.json").read_text())
    (run / "checkpoint-6/trainer_state.json").unlink()
    assert (codes(run / "checkpoint-6"), latest(run).step) == ({"bad-trainer-state"}, 4)

    report = repair(run / "checkpoint-6", in_place=True)

    rebuilt = json.loads((run / "checkpoint-6/trainer_state.json").read_text())
    fields = ("global_step", "train_batch_size", "save_steps", "logging_steps")
    assert [rebuilt[name] for name in fields] == [written[name] for name in fields]
    assert latest(run).step == 6
    assert any("DoctorCallback" in remark for remark in report.remarks)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_no_state_is_written_without_the_batch_size_that_a_resume_needs(run):
    as_sharded_fsdp(run)
    for state in run.glob("*/trainer_state.json"):
        state.unlink()

    assert repair(run / "checkpoint-2", in_place=True).errors
    assert not (run / "checkpoint-2/trainer_state.json").exists()

    (run / "checkpoint-2/trainer_state.json").write_text('{"train_batch_size": 2}')
    assert repair(run / "checkpoint-2", in_place=True).resume_from == str(run / "checkpoint-2")


def test_repair_of_a_run_leaves_the_random_state_of_good_checkpoints_alone(run):
    (run / "checkpoint-6/trainer_state.json").unlink()

    def rewritten(path):
        return [cure.path for cure in repair(path).cures if cure.path.endswith("rng_state.pth")]

    assert rewritten(run) == [str(run / "checkpoint-6/rng_state.pth")]
    assert rewritten(run / "checkpoint-2") == [str(run / "checkpoint-2/rng_state.pth")]


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "trainer_state.json"])
@pytest.mark.parametrize("source", [2, 6])
def test_a_file_from_another_step_is_blamed(run, name, source):
    shutil.copyfile(run / f"checkpoint-{source}" / name, run / "checkpoint-4" / name)

    report = scan(run)

    assert [(finding.code, finding.path) for finding in report.errors] == [
        ("mixed-shards", str(run / "checkpoint-4" / name))
    ]
    assert [save.path for save in report.saves if not save.resumes] == [str(run / "checkpoint-4")]


@pytest.mark.parametrize("name", ["optimizer.bin", "scheduler.bin"])
def test_accelerates_file_from_another_step_is_blamed(runs, tmp_path, name):
    run = shutil.copytree(runs / "accelerate", tmp_path / "run")
    shutil.copyfile(run / "checkpoint-2" / name, run / "checkpoint-4" / name)

    assert [finding.path for finding in scan(run).errors] == [str(run / "checkpoint-4" / name)]


def test_accelerates_project_folder_leads_to_its_saves(runs, tmp_path):
    for index, step in enumerate((2, 4)):
        shutil.copytree(runs / f"accelerate/checkpoint-{step}", tmp_path / f"checkpoints/checkpoint_{index}")

    assert (latest(tmp_path).path, latest(tmp_path).step) == (str(tmp_path / "checkpoints/checkpoint_1"), 4)


def test_other_random_numbers_are_better_than_a_fresh_start(run):
    for path in run.glob("*/rng_state.pth"):
        path.unlink()

    assert {save.resumes for save in scan(run).saves} == {False}
    assert latest(run).step == 6


def test_a_file_whose_optimizer_is_none_is_skipped(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    saved(tmp_path, {"model": model.state_dict(), "optimizer": optimizer, "step": 100}, "step-100.pt")
    saved(tmp_path, {"model": model.state_dict(), "optimizer": None, "step": 200}, "step-200.pt")

    assert latest(tmp_path).step == 100
    assert [save.resumes for save in scan(tmp_path).saves] == [True, False]


def plain_run(folder, files):
    """Two saves of a hand-written loop. `files` gives what each holds, from the states of a model and its optimizer."""
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for step in (100, 200):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        (folder / f"step-{step}").mkdir()
        for name, tree in files(model.state_dict(), optimizer.state_dict()).items():
            (save_file if name.endswith(".safetensors") else torch.save)(tree, folder / f"step-{step}" / name)


PLAIN_SAVES = {
    "state file": lambda model, optimizer: {"model.safetensors": model, "training_state.pt": {"optimizer": optimizer}},
    "gan": lambda model, optimizer: {"g.pt": model, "d.pt": model, "g_optim.pt": optimizer, "d_optim.pt": optimizer},
    "accelerate's names": lambda model, optimizer: {"model.safetensors": model, "optimizer.bin": optimizer},
}


@pytest.mark.parametrize("layout", PLAIN_SAVES)
def test_a_hand_written_loop_may_name_its_files_freely(tmp_path, layout):
    plain_run(tmp_path, PLAIN_SAVES[layout])
    assert (latest(tmp_path).step, codes(tmp_path)) == (200, set())
    assert [save.step for save in scan(tmp_path).saves] == [100, 200]

    (tmp_path / "step-200" / list(PLAIN_SAVES[layout](None, None))[-1]).write_bytes(b"")
    assert latest(tmp_path).step == 100

    shutil.rmtree(tmp_path / "step-200")
    assert latest(tmp_path).step == 100


def test_a_copy_of_the_best_model_is_not_expected_in_later_saves(tmp_path):
    plain_run(tmp_path, lambda model, optimizer: {"model.pt": model, "optimizer.pt": optimizer})
    shutil.copy(tmp_path / "step-100/model.pt", tmp_path / "step-100/model_best.pt")

    assert (latest(tmp_path).step, codes(tmp_path)) == (200, set())


def test_accelerates_run_without_any_random_state_goes_on_with_a_doubt(runs, tmp_path):
    run = shutil.copytree(runs / "accelerate", tmp_path / "run")
    for path in run.glob("*/random_states_0.pkl"):
        path.unlink()
    newest = latest(runs / "accelerate").step

    assert latest(run).step == newest
    assert doctor("scan", run).stdout.startswith("Cannot tell whether accelerate resumes exactly")

    (run / f"checkpoint-{newest}/scheduler.bin").unlink()
    assert latest(run).step < newest


def test_many_saves_with_an_uncommon_suffix_are_no_dataset(tmp_path):
    for epoch in range(70):
        torch.save({"fc.weight": torch.ones(2)}, tmp_path / f"epoch{epoch}.tar")

    assert len(scan(tmp_path).checkpoints) == 70


@pytest.mark.parametrize("path", ["", f"{__file__}/run"], ids=["empty", "below a file"])
def test_a_path_that_can_never_be_a_run_is_no_fresh_start(path):
    with pytest.raises(CheckpointError):
        latest(path)


def test_a_latest_file_with_a_byte_order_mark_stops_deepspeed(tmp_path):
    run = copy_of("zero2-w2-bf16", tmp_path)
    (run / "latest").write_bytes(b"\xef\xbb\xbf" + (run / "latest").read_bytes())

    assert (codes(run), [save.resumes for save in scan(run).saves]) == ({"missing-file"}, [False])


def test_a_run_that_does_not_exist_yet_has_no_checkpoint(tmp_path):
    done = doctor("latest", tmp_path / "not/yet")

    assert (latest(tmp_path / "not/yet").path, done.returncode, done.stdout) == (None, 1, "")


@pytest.mark.parametrize("name", [".", "checkpoint-6", "checkpoint-6/optimizer.pt"])
def test_what_cannot_be_read_is_no_reason_to_go_back(run, name):
    (run / name).chmod(0)

    status, report = doctor_as_a_user("latest", run)

    (run / name).chmod(0o700)
    assert (status, report["findings"][0]["code"]) == (2, "io-error")


@pytest.mark.parametrize("name", [".", "checkpoint-6", "checkpoint-6/model.safetensors"])
def test_a_link_to_an_unmounted_disk_is_no_reason_to_go_back(run, tmp_path, name):
    link = (run / name).resolve()
    link.rename(tmp_path / "elsewhere")
    link.symlink_to(tmp_path / "unmounted")

    with pytest.raises(CheckpointError):
        latest(run)


def test_repair_does_not_point_latest_away_from_a_tag_on_an_unmounted_disk(tmp_path):
    run = copy_of("zero2-w2-bf16-tags", tmp_path)
    shutil.rmtree(run / "global_step10")
    (run / "global_step10").symlink_to(tmp_path / "unmounted")
    (run / "latest").write_text("global_step10")

    assert repair(run, in_place=True).errors
    assert (run / "latest").read_text() == "global_step10"


def _train_and_save_model(output):
    trainer = make_trainer(output, zero=3, max_steps=2, save_steps=2)
    trainer.train()
    trainer.save_model()


@pytest.mark.slow
def test_the_shards_that_save_model_leaves_are_a_final_model(tmp_path):
    run_ranks(1, _train_and_save_model, str(tmp_path))

    report = scan(tmp_path)

    assert report.errors == []
    assert [(save.path, save.resumes) for save in report.saves] == [(str(tmp_path / "checkpoint-2"), True)]
    assert f"ckpt-doctor convert {tmp_path} --to" in doctor("scan", tmp_path).stdout
