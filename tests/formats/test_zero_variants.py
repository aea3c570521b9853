"""What DeepSpeed 0.17 and 0.18 save under the variants of ZeRO. test_cases.py compares each with its live model."""

import shutil

import pytest
import torch

from ckpt_doctor import CheckpointError, convert, scan
from tests.support.cases import copy_of, expected, hashes, target
from tests.support.live_weights import assert_same_weights, read_weights

ULYSSES_2, ULYSSES_3, MICS = "ds0.18.4-ulysses-zero2-w4", "ds0.18.4-ulysses-zero3-w4", "ds0.18.4-mics-zero3-w4"


def refusal(path, output):
    with pytest.raises(CheckpointError) as refused:
        convert(path, output=output)
    assert not output.exists()
    return refused.value.finding


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        (ULYSSES_2, "deepspeed-zero2", "Ulysses"),
        (ULYSSES_3, "deepspeed-zero3", "Ulysses"),
        (MICS, "deepspeed-zero3", "MiCS"),
    ],
)
def test_the_variant_is_plain_zero_under_its_own_name(case, kind, words):
    (checkpoint,) = scan(target(case)).checkpoints

    assert (checkpoint.kind, checkpoint.convertible) == (kind, True)
    assert words in checkpoint.description


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (ULYSSES_2, "bf16_zero_pp_rank_3_mp_rank_01_optim_states.pt"),
        (ULYSSES_2, "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        (ULYSSES_3, "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"),
        (ULYSSES_3, "zero_pp_rank_3_mp_rank_01_model_states.pt"),
        (ULYSSES_3, "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        (MICS, "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_lost_file_is_asked_for_by_its_real_name(tmp_path, case, name):
    path = copy_of(case, tmp_path)
    lost = path / "global_step2" / name
    lost.unlink()

    finding = refusal(path, tmp_path / "out")

    assert (finding.code, finding.path) == ("missing-file", str(lost))


def test_a_second_file_for_one_ulysses_rank_is_refused(tmp_path):
    tag = copy_of(ULYSSES_2, tmp_path) / "global_step2"
    name = "bf16_zero_pp_rank_1_mp_rank_{:02}_optim_states.pt"
    shutil.copy(tag / name.format(1), tag / name.format(0))

    assert refusal(tag, tmp_path / "out").code == "mixed-shards"


def test_tensor_parallel_files_that_are_left_in_the_pattern_of_ulysses_are_not_merged(tmp_path):
    path = copy_of("zero1-w2-bf16-tp2", tmp_path)
    (second,) = path.glob("*/*rank_0_mp_rank_01_optim_states.pt")
    second.rename(second.with_name(second.name.replace("pp_rank_0", "pp_rank_1")))

    assert refusal(path, tmp_path / "out").code in ("unsupported-layout", "mixed-shards")


def test_zenflow_masters_that_are_stored_by_columns_are_transposed_back(tmp_path):
    case = "ds0.18.4-zenflow-zero2-w2"
    (model_file,) = target(case).glob("*/*model_states.pt")
    held = torch.load(model_file, weights_only=True)["module"]
    assert not held["embed.weight"].is_contiguous()

    convert(target(case), output=tmp_path / "out", weights="master")

    # It was saved before the first step, so the masters do not lag.
    assert_same_weights({name: value.bfloat16() for name, value in read_weights(tmp_path / "out").items()}, held)


def with_int8_frozen_weight(folder, *, held_as):
    """A real stage 3 save with one frozen weight as int8. DeepSpeed's own quantizer needs a GPU."""
    path = copy_of(MICS, folder)
    for file in path.glob("*/*model_states.pt"):
        state = torch.load(file, weights_only=True)
        fragments = state["frozen_param_fragments"]
        fragments["frozen.weight"] = (fragments["frozen.weight"] * 300).to(torch.int8)
        state["module"]["frozen.weight"] = torch.empty(0, dtype=held_as)
        torch.save(state, file)
    return path


def test_int8_codes_without_their_scales_do_not_pass_as_weights(tmp_path):
    path = with_int8_frozen_weight(tmp_path, held_as=torch.bfloat16)

    (finding,) = scan(path).errors
    assert finding.code == "hollow-weights"
    assert "frozen.weight" in finding.message
    assert "frozen.weight" in refusal(path, tmp_path / "out").message
    with pytest.raises(CheckpointError):
        convert(path, to="torch", output=tmp_path / "out.pt")

    convert(path, output=tmp_path / "out", exclude="frozen.weight")
    assert hashes(tmp_path / "out") == {k: v for k, v in expected(MICS)["weights"].items() if k != "frozen.weight"}


def test_a_parameter_that_the_model_itself_holds_in_int8_is_merged(tmp_path):
    path = with_int8_frozen_weight(tmp_path, held_as=torch.int8)

    convert(path, output=tmp_path / "out")

    merged = hashes(tmp_path / "out")["frozen.weight"]
    assert (merged["dtype"], merged["shape"]) == ("I8", [10, 8])
    assert scan(path).errors == []
