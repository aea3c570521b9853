import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from ckpt_doctor import convert, scan
from tests.support.cases import copy_of, expected, hashes, target
from tests.support.conversions import error_codes, refusal_of, saved
from tests.support.ranks import run_ranks
from tests.support.unprivileged import doctor_as_a_user


def weights_of(path, tmp_path, **options):
    convert(path, output=tmp_path / "out", force=True, **options)
    return hashes(tmp_path / "out")


@pytest.mark.parametrize(
    "inside", ["..", ".", "global_step4", "global_step4/zero_pp_rank_5_mp_rank_00_model_states.pt"]
)
def test_any_level_of_a_run_gives_the_same_model_folder(tmp_path, inside):
    case = "hf-zero3-w8-llama"

    assert weights_of(target(case) / inside, tmp_path) == expected(case)["weights"]
    assert {"config.json", "tokenizer.json", "training_args.json"} < {p.name for p in (tmp_path / "out").iterdir()}


def test_a_tag_is_taken_from_the_flag_then_from_latest_then_by_its_number(tmp_path):
    run, truth = copy_of("zero2-w2-bf16-tags", tmp_path), expected("zero2-w2-bf16-tags")["weights_by_tag"]
    (run / "latest").write_bytes(b"\xef\xbb\xbfglobal_step9\r\n")

    assert weights_of(run, tmp_path, tag="global_step2") == truth["global_step2"]
    assert weights_of(run, tmp_path) == truth["global_step9"]
    assert refusal_of(run, tag="global_step3").code == "missing-file"
    (run / "latest").unlink()
    assert weights_of(run, tmp_path) == truth["global_step10"]


def test_a_run_stands_for_its_final_model_else_its_newest_complete_checkpoint(tmp_path):
    run = copy_of("hf-crash-tensor-plain", tmp_path).parent
    truth = expected("hf-crash-tensor-plain")

    assert weights_of(run, tmp_path) == truth["weights_by_checkpoint"]["checkpoint-2"]
    assert any("passed over checkpoint-4" in note for note in convert(run, dry_run=True).notes)
    shutil.copy(run / "checkpoint-4" / "model.safetensors", run)
    assert weights_of(run, tmp_path) == truth["weights"]


def test_damaged_shards_are_refused_until_the_copy_is_asked_for(tmp_path):
    checkpoint, truth = copy_of("hf-zero2-w2-qwen2", tmp_path), expected("hf-zero2-w2-qwen2")
    first, second = sorted(checkpoint.glob("*/*optim_states.pt"))
    second.unlink()

    assert "--weights module" in refusal_of(checkpoint).help
    assert weights_of(checkpoint, tmp_path, weights="module") == truth["module_weights"]
    first.unlink()
    assert weights_of(checkpoint, tmp_path) == truth["module_weights"]
    assert any("16-bit copy" in note for note in convert(checkpoint, dry_run=True).notes)
    assert refusal_of(checkpoint, weights="master").code == "missing-file"


def test_zero3_needs_no_model_file_beyond_the_first(tmp_path):
    checkpoint = copy_of("hf-zero3-w8-llama", tmp_path)
    (checkpoint / "global_step4" / "zero_pp_rank_7_mp_rank_00_model_states.pt").unlink()

    assert error_codes(checkpoint) == ["missing-file"]
    assert weights_of(checkpoint, tmp_path) == expected("hf-zero3-w8-llama")["weights"]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [("hf-zero3-w8-llama", "*/*rank_[4-7]_*"), ("dcp-fsdp2-w3", "__2_*"), ("fsdp2-per-rank-w3", "*_2.pt")],
)
def test_the_folders_of_two_nodes_are_one_checkpoint(tmp_path, case, pattern):
    first, second = copy_of(case, tmp_path), tmp_path / "node1"
    for path in list(first.glob(pattern)):
        (second / path.relative_to(first)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(second / path.relative_to(first))

    assert refusal_of(first).code == "missing-file"
    assert error_codes([second, first]) == []
    assert weights_of([second, first], tmp_path) == expected(case)["weights"]


def test_two_whole_checkpoints_are_never_joined(tmp_path):
    run = copy_of("zero2-w2-bf16-tags", tmp_path)
    tags = [run / "global_step2", run / "global_step9"]

    assert refusal_of(tags).code == "ambiguous"
    assert [checkpoint.step for checkpoint in scan(tags).checkpoints] == [2, 9]


def test_unrelated_files_are_listed_and_never_merged(tmp_path):
    (tmp_path / "run").mkdir()
    for step in (100, 200):
        save_file({f"w{step}": torch.ones(1)}, tmp_path / "run" / f"step-{step}.safetensors")

    assert "step-100.safetensors, step-200.safetensors" in refusal_of(tmp_path / "run").message
    assert len(scan(tmp_path / "run").checkpoints) == 2


def test_a_folder_is_examined_by_name_and_by_first_bytes_only(tmp_path):
    saved(tmp_path, {"w": torch.ones(1)}, "no-suffix")
    saved(tmp_path, {"w": torch.ones(1)}, "old.pt.bak")
    (tmp_path / "train.bin").write_bytes(b"\x80\x03\xff" + bytes(range(256)))
    (tmp_path / "model.pt.tmp").write_bytes(b"PK")
    shutil.make_archive(tmp_path / "dataset", "zip", target("zero2-w2-bf16"), "latest")

    report = scan(tmp_path, torch="2.13")

    assert [file.path for file in report.files] == [str(tmp_path / "no-suffix")]
    assert [finding.code for finding in report.findings] == ["unfinished-save"]


def test_an_empty_folder_and_a_wrong_path_are_errors(tmp_path):
    assert error_codes(tmp_path) == ["not-a-checkpoint"]
    assert error_codes(tmp_path / "nowhere") == ["missing-file"]


@pytest.mark.parametrize("inside", [".", "iter_0000010/mp_rank_01/model_optim_rng.pt"])
def test_megatron_is_scanned_and_refused_by_name(tmp_path, inside):
    for rank in (0, 1):
        folder = tmp_path / "run" / "iter_0000010" / f"mp_rank_0{rank}"
        folder.mkdir(parents=True)
        saved(folder, {"model": {"a.weight": torch.ones(2)}}, "model_optim_rng.pt")

    assert [finding.code for finding in scan(tmp_path / "run" / inside).findings] == ["unsupported-layout"]
    assert "Megatron" in refusal_of(tmp_path / "run" / inside).help


def test_one_tensor_parallel_slice_cannot_pass_for_the_model(tmp_path):
    run = copy_of("zero1-w2-bf16-tp2", tmp_path)
    for path in list(run.glob("*/*mp_rank_01*")):
        path.unlink()
    renamed = shutil.copy(run / "global_step3" / "mp_rank_00_model_states.pt", tmp_path / "renamed.pt")

    assert refusal_of(run).code == refusal_of(run, weights="module").code == "missing-file"
    assert refusal_of(renamed).code == "unsupported-layout"


def test_a_deep_scan_names_the_tensors_that_are_not_finite(tmp_path):
    spoiled = torch.tensor([1, float("nan"), float("inf"), -float("inf")], dtype=torch.bfloat16)
    path = saved(tmp_path, {"fine": torch.ones(3), "spoiled": spoiled})

    assert scan(path).findings == []
    assert [f.message for f in scan(path, deep=True).findings] == [
        "1 tensor holds NaN or infinity: spoiled (1 NaN, 2 infinite)"
    ]


@pytest.mark.parametrize("given", [".", "model.safetensors"])
def test_an_unreadable_folder_beside_a_model_does_not_stop_its_conversion(tmp_path, given):
    (tmp_path / "disk/lost+found").mkdir(mode=0, parents=True)
    save_file({"fc.weight": torch.ones(2)}, tmp_path / "disk/model.safetensors")

    status, report = doctor_as_a_user("convert", tmp_path / "disk" / given, "-o", tmp_path / "out")

    assert (status, report["tensors"]) == (0, 1)


@pytest.mark.parametrize("unreadable", ["checkpoint-4", "checkpoint-4/model.safetensors"])
def test_a_checkpoint_that_cannot_be_read_does_not_lead_to_an_older_one(tmp_path, unreadable):
    for step in (2, 4):
        (tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        save_file({"fc.weight": torch.full((2,), float(step))}, tmp_path / f"run/checkpoint-{step}/model.safetensors")
    (tmp_path / "run" / unreadable).chmod(0)

    status, report = doctor_as_a_user("convert", tmp_path / "run", "-o", tmp_path / "out")

    assert (status, [finding["code"] for finding in report["findings"]]) == (1, ["io-error"])


def test_a_tag_of_another_series_is_mentioned(tmp_path):
    run = copy_of("zero2-w2-bf16-tags", tmp_path)
    (run / "global_step2").rename(run / "best")

    notes = convert(run, output=tmp_path / "out").notes

    assert any("and not best" in note for note in notes)


def save_actor_and_critic(folder):
    from accelerate import Accelerator, DeepSpeedPlugin

    def plugin():
        zero = {"stage": 2, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
        return DeepSpeedPlugin(hf_ds_config={"zero_optimization": zero, "train_micro_batch_size_per_gpu": 2})

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerator = Accelerator(deepspeed_plugins={"actor": plugin(), "critic": plugin()})
    for name, width in (("actor", 4), ("critic", 1)):
        accelerator.state.select_deepspeed_plugin(name)
        model = torch.nn.Linear(4, width)
        model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        model.backward(model(torch.randn(2, 4)).sum())
        model.step()
    accelerator.save_state(folder)


@pytest.mark.slow
def test_the_models_of_one_save_state_must_be_chosen_between(tmp_path):
    run_ranks(1, save_actor_and_critic, str(tmp_path / "state"))

    assert refusal_of(tmp_path / "state").code == "ambiguous"
    assert weights_of(tmp_path / "state", tmp_path, tag="pytorch_model")["weight"]["shape"] == [4, 4]
    assert weights_of(tmp_path / "state", tmp_path, tag="pytorch_model_1")["weight"]["shape"] == [1, 4]
