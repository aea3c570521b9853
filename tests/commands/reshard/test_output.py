"""The folder that `reshard` writes, the files beside the shards, and what it tells the user."""

import json
import shutil

import pytest
import torch

from ckpt_doctor import CheckpointError, reshard
from tests.commands.convert.test_cluster import cluster, distributed  # noqa: F401
from tests.commands.reshard.saves import edit, load, refusal_of, tag_of
from tests.support.cases import contents, copy_of, target
from tests.support.program import doctor

TRAINERS = "hf-zero2-w2-qwen2"


def test_trainers_files_are_kept_and_each_new_rank_gets_a_random_state(tmp_path):
    before = {name: data for name, data in contents(target(TRAINERS)).items() if "/" not in name}

    reshard(target(TRAINERS), 3, tmp_path / "three")
    reshard(target(TRAINERS), 1, tmp_path / "one")

    three, one = ({n: d for n, d in contents(tmp_path / each).items() if "/" not in n} for each in ("three", "one"))
    assert three == before | {"rng_state_2.pth": before["rng_state_0.pth"]}
    assert {name: data for name, data in one.items() if "rng" in name} == {"rng_state.pth": before["rng_state_0.pth"]}


def test_a_damaged_file_that_no_resume_reads_is_copied_with_a_warning(tmp_path):
    source = copy_of(TRAINERS, tmp_path)
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:40])

    result = reshard(source, 1, tmp_path / "out")

    assert [(each.severity, each.path) for each in result.findings] == [("warning", str(source / "model.safetensors"))]


def test_plain_trainer_gets_the_random_state_of_one_gpu(tmp_path):
    source = copy_of(TRAINERS, tmp_path)
    edit(source, "rng_state_*", lambda state: state.update(cuda=[torch.ones(16).byte(), torch.zeros(16).byte()]))

    reshard(source, 1, tmp_path / "out", stage=0)

    state = load(tmp_path / "out" / "rng_state.pth")
    assert state["cuda"].tolist() == [1] * 16
    assert state["numpy"][1].tolist() == load(source / "rng_state_0.pth")["numpy"][1].tolist()
    assert not {"latest", "global_step4"} & {path.name for path in (tmp_path / "out").iterdir()}


SCHEDULERS = {
    "lambda": lambda optimizer, size: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 1 - at / (10 * size)),
    "cosine": lambda optimizer, size: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * size),
    "one cycle": lambda optimizer, size: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10 * size),
}


def scheduler_state(kind, world_size, per_step):
    """After the fixture's three steps."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    scheduler = SCHEDULERS[kind](optimizer, world_size)
    optimizer.step()
    for _ in range(3 * per_step):
        scheduler.step()
    return scheduler.state_dict()


def accelerates_save(folder, state):
    source = copy_of("zero2-w2-bf16", folder)
    tag_of(source).rename(source / "pytorch_model")
    (source / "latest").write_text("pytorch_model")
    torch.save(state, source / "scheduler.bin")
    for rank in range(2):
        torch.save({"step": rank}, source / f"random_states_{rank}.pkl")
    return source


@pytest.mark.parametrize("kind", ["lambda", "cosine"])
def test_accelerates_scheduler_is_where_it_would_be_at_the_new_size(tmp_path, kind):
    reshard(accelerates_save(tmp_path, scheduler_state(kind, 2, per_step=2)), 3, tmp_path / "out")

    found, wanted = load(tmp_path / "out" / "scheduler.bin"), scheduler_state(kind, 3, per_step=3)
    assert found == wanted | {"_last_lr": pytest.approx(wanted["_last_lr"])}
    assert [load(tmp_path / "out" / f"random_states_{rank}.pkl")["step"] for rank in range(3)] == [0, 1, 0]


def test_a_scheduler_that_advances_once_a_step_stays_and_one_that_cannot_be_scaled_is_refused(tmp_path):
    unprepared = accelerates_save(tmp_path / "a", scheduler_state("one cycle", 1, per_step=1))
    prepared = accelerates_save(tmp_path / "b", scheduler_state("one cycle", 2, per_step=2))

    reshard(unprepared, 3, tmp_path / "out")

    assert (tmp_path / "out" / "scheduler.bin").read_bytes() == (unprepared / "scheduler.bin").read_bytes()
    assert refusal_of(prepared, tmp_path, 3).path == str(prepared / "scheduler.bin")


def test_the_advice_keeps_the_global_batch_over_several_reshards(tmp_path):
    source = target("zero1-w4-bf16-pipeline")  # 2 samples on each of 2 replicas, summed over 2 steps.

    one = reshard(source, 2, tmp_path / "one")
    three = reshard(tmp_path / "one", 6, tmp_path / "three")
    eight = reshard(tmp_path / "three", 16, tmp_path / "eight")

    assert (one.gradient_accumulation_steps, one.batch.global_size) == (4, 8)
    assert (three.gradient_accumulation_steps, three.batch.fitting_world_sizes) == (None, [2, 4, 8])
    assert (eight.gradient_accumulation_steps, eight.batch.micro_size, eight.batch.accumulation) == (None, 1, 1)


def test_the_summary_says_what_to_set(tmp_path):
    source = target("zero3-w2-bf16")

    fits = doctor("reshard", source, "--world-size", 1, "--stage", 2, "-o", tmp_path / "one")
    misfits = doctor("reshard", source, "--world-size", 3, "-o", tmp_path / "three", "--dry-run")
    as_json = doctor("reshard", source, "--world-size", 1, "-o", tmp_path / "json", "--json")

    assert [done.returncode for done in (fits, misfits, as_json)] == [0, 0, 0]
    assert "gradient_accumulation_steps to 2" in fits.stdout and '"stage": 2' in fits.stdout
    assert "No whole number" in misfits.stdout and "would fit: 1, 2" in " ".join(misfits.stdout.split())
    assert not (tmp_path / "three").exists()
    assert json.loads(as_json.stdout)["gradient_accumulation_steps"] == 2


def test_the_nodes_folders_are_joined(tmp_path):
    first, second = copy_of(TRAINERS, tmp_path), tmp_path / "node1" / "checkpoint-4"
    (second / "global_step4").mkdir(parents=True)
    for path in [*first.rglob("*rank_1_*"), first / "rng_state_1.pth"]:
        path.rename(second / path.relative_to(first))

    reshard([second, first], 3, tmp_path / "joined")
    reshard(target(TRAINERS), 3, tmp_path / "whole")

    assert contents(tmp_path / "joined") == contents(tmp_path / "whole")


def test_one_tag_is_written_and_a_strangers_folder_is_not_copied(tmp_path):
    source = target("zero2-w2-bf16-tags")
    other = next(path for path in source.iterdir() if path.is_dir() and path != tag_of(source))
    shutil.copytree(other, tmp_path / "home" / other.name)
    (tmp_path / "home" / "diary.txt").write_text("mine")

    chosen = reshard(source, 3, tmp_path / "chosen", tag=other.name)
    reshard(tmp_path / "home" / other.name, 3, tmp_path / "alone")

    assert tag_of(tmp_path / "chosen").name == other.name
    assert f"{tag_of(source).name}/" in chosen.left_out
    assert contents(tmp_path / "alone") == contents(tmp_path / "chosen")


@pytest.mark.parametrize("stage", [0, 2])
def test_force_leaves_nothing_of_an_earlier_output(tmp_path, stage):
    reshard(target(TRAINERS), 4, tmp_path / "out", stage=3)
    with pytest.raises(CheckpointError, match="--force"):
        reshard(target(TRAINERS), 1, tmp_path / "out", stage=stage)

    reshard(target(TRAINERS), 1, tmp_path / "out", stage=stage, force=True)
    reshard(target(TRAINERS), 1, tmp_path / "fresh", stage=stage)

    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("inside", [".", "global_step4"])
def test_force_never_writes_over_the_input(tmp_path, inside):
    source = copy_of(TRAINERS, tmp_path)

    with pytest.raises(CheckpointError, match="input"):
        reshard(source, 3, source / inside, force=True)

    assert contents(source) == contents(target(TRAINERS))


@pytest.mark.slow
def test_a_cluster_writes_the_bytes_of_a_local_run(cluster, tmp_path):  # noqa: F811
    reshard(target("hf-zero3-w8-llama"), 3, tmp_path / "local", stage=2)

    reshard(target("hf-zero3-w8-llama"), 3, tmp_path / "remote", stage=2, dask=cluster.scheduler_address)

    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
