"""What is not certain is refused by name, and so is a damaged save. Neither leaves anything behind."""

import shutil

import pytest
import torch

from ckpt_doctor import diff, reshard
from ckpt_doctor.core.findings import UsageError
from tests.commands.reshard.saves import edit, load, refusal_of, tag_of
from tests.support.cases import copy_of, target
from tests.support.faults import flip_storages

OPTIMIZERS = "*_optim_states.pt"


class Unknown:
    pass


def inner(content):
    return content["optimizer_state_dict"]["base_optimizer_state"]


@pytest.mark.parametrize(
    ("case", "options", "named"),
    [
        ("zero2-w2-bf16-elastic", {}, "elastic_checkpoint"),
        ("zero0-w2-bf16", {}, "without ZeRO"),
        ("ds0.18.4-mics-zero3-w4", {}, "MiCS"),
        ("ds0.18.4-zenflow-zero2-w2", {}, "ZenFlow"),
        ("ds0.18.4-ulysses-zero2-w4", {}, "Ulysses"),
        ("hf-plain-llama", {"stage": 2}, "which moment belongs to which parameter"),
        ("fsdp2-per-rank-w3", {}, "no ZeRO shards"),
        ("zero2-w4-bf16-moe", {"world_size": 3}, "does not divide 3"),
        ("zero1-w4-bf16-pipeline", {"world_size": 5}, "does not divide 5"),
        ("zero1-w2-bf16-tp2", {"stage": 3}, "stage cannot change"),
        ("zero2-w2-bf16", {"world_size": 1, "stage": 0}, "Trainer did not save"),
    ],
)
def test_a_layout_that_cannot_be_resharded_is_named(tmp_path, case, options, named):
    finding = refusal_of(target(case), tmp_path, **options)

    assert (finding.code, named in finding.message) == ("unsupported-layout", True), finding


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda content: inner(content)["param_groups"][0].update(use_muon=True), "Muon"),
        (lambda content: inner(content)["param_groups"][0].update(max_coeff=10.0), "LAMB"),
        (lambda content: inner(content)["state"][0].update(RMS=torch.tensor(0.3)), "Adafactor"),
        (lambda content: inner(content)["state"][1].update(absmax1=torch.ones(2)), "blocks"),
        (lambda content: inner(content)["state"][1].update(exp_avg=torch.ones(4, dtype=torch.uint8)), "blocks"),
        (lambda content: inner(content)["state"][1].update(hessian=torch.ones(4)), "hessian"),
        (lambda content: content["optimizer_state_dict"].update(residuals=[torch.ones(4)]), "residuals"),
    ],
)
def test_optimizer_state_of_another_kind_is_named(tmp_path, change, named):
    source = copy_of("zero2-w2-bf16", tmp_path)
    edit(source, OPTIMIZERS, change)

    assert named in refusal_of(source, tmp_path).message


def test_an_unknown_class_is_not_written(tmp_path):
    source = copy_of("zero2-w2-bf16", tmp_path)
    edit(source, "*_model_states.pt", lambda content: content.update(sampler=Unknown()))

    finding = refusal_of(source, tmp_path)

    assert (finding.code, "Unknown" in finding.message) == ("unknown-global", True)


def with_only_the_path_of_the_config(source):
    edit(source, "*_states.pt", lambda content: content.update(ds_config="ds_config.json"))
    return source


def test_without_the_config_the_files_must_tell_the_order(tmp_path):
    source = with_only_the_path_of_the_config(copy_of("zero2-w2-bf16", tmp_path))

    reshard(source, 1, tmp_path / "one")

    assert diff(source, tmp_path / "one").same
    # On one rank, round robin changes nothing and so leaves no trace.
    assert "round_robin_gradients" in refusal_of(tmp_path / "one", tmp_path).message


def test_without_the_config_stage_3_keeps_to_what_the_files_show(tmp_path):
    small = with_only_the_path_of_the_config(copy_of("zero3-w3-bf16-subgroups", tmp_path))
    usual = with_only_the_path_of_the_config(copy_of("zero3-w2-bf16", tmp_path))

    assert "sub_group_size" in refusal_of(small, tmp_path).message
    assert "round_robin_gradients" in refusal_of(usual, tmp_path, stage=2).message
    assert "sub_group_size" in reshard(usual, 3, tmp_path / "out").notes[-1]


def test_a_group_that_stage_3_sorted_by_dtype_stays_in_stage_3(tmp_path):
    source = copy_of("zero3-w2-bf16", tmp_path)
    edit(
        source, "*_model_states.pt", lambda content: content["module"].update({"blocks.1.down.weight": torch.empty(0)})
    )

    assert "sorted an optimizer group by dtype" in refusal_of(source, tmp_path, stage=2).message


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("zero3-w2-bf16", "*rank_1_*_optim_states.pt"),
        ("zero2-w2-bf16", "mp_rank_00_model_states.pt"),
        ("zero2-w4-bf16-moe", "layer_1_expert_2_*"),
        ("hf-zero2-w2-qwen2", "rng_state_1.pth"),
    ],
)
def test_a_changed_byte_is_refused_in_a_file_that_is_cut_or_copied(tmp_path, case, pattern):
    source = copy_of(case, tmp_path)
    [path] = source.rglob(pattern)
    flip_storages(path)

    finding = refusal_of(source, tmp_path)

    assert finding.code in ("checksum-mismatch", "mixed-shards")
    assert path.name in finding.path + finding.message


@pytest.mark.parametrize("pattern", ["*rank_1_*_optim_states.pt", "trainer_state.json", "scheduler.pt", "rng_state_0*"])
def test_a_cut_file_is_refused(tmp_path, pattern):
    source = copy_of("hf-zero2-w2-qwen2", tmp_path)
    [path] = source.rglob(pattern)
    path.write_bytes(path.read_bytes()[:300])

    assert refusal_of(source, tmp_path).path == str(path)


@pytest.mark.parametrize("case", ["zero3-w2-bf16", "zero1-w2-bf16-tp2"])
def test_a_lost_rank_is_refused(tmp_path, case):
    source = copy_of(case, tmp_path)
    max(source.rglob(OPTIMIZERS)).unlink()

    assert refusal_of(source, tmp_path).code == "missing-file"


@pytest.mark.parametrize("case", ["zero2-w2-bf16", "zero1-w2-bf16-tp2"])
@pytest.mark.parametrize("fault", ["step", "copy"])
def test_a_file_of_another_step_or_rank_is_refused(tmp_path, case, fault):
    source = copy_of(case, tmp_path)
    first, second = sorted(tag_of(source).glob(OPTIMIZERS))
    if fault == "copy":
        shutil.copy(first, second)
    else:
        content = load(second)
        for state in inner(content)["state"].values():
            state["step"] += 5
        torch.save(content, second)

    assert refusal_of(source, tmp_path).code == "mixed-shards"


@pytest.mark.parametrize(("world_size", "stage"), [(0, None), (2.0, None), (10**9, None), (2, 4), (2, 0)])
def test_wrong_arguments(tmp_path, world_size, stage):
    with pytest.raises(UsageError):
        reshard(target("zero2-w2-bf16"), world_size, tmp_path / "out", stage=stage)
