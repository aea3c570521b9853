"""Checkpoints that Megatron itself saved, against the live parallel model's weights and logits."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ckpt_doctor import CheckpointError, convert, diff, scan
from tests.support.cases import FIXTURES, contents, hashes

MEGATRON = FIXTURES / "megatron"
CASES = sorted(path.name for path in MEGATRON.iterdir())
WITH_HASHES = [case for case in CASES if (MEGATRON / case / "expected.json").exists()]


def export(run, output):
    config = run / "hf-config.json"
    return convert(run, to="hf", output=output, config=config if config.exists() else None)


def live_weights(case):
    truth = json.loads((MEGATRON / case / "expected.json").read_text())
    return {name: entry for name, entry in truth["weights"].items() if name not in truth.get("optional", ())}


@pytest.mark.parametrize("case", CASES)
def test_the_export_computes_the_live_models_logits_and_equals_the_save(case, tmp_path):
    live, before = json.loads((MEGATRON / case / "logits.json").read_text()), contents(MEGATRON / case)

    report = export(MEGATRON / case / "input", tmp_path / "out")

    model, loading = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values())
    logits = model(torch.tensor(live["input_ids"])).logits
    torch.testing.assert_close(logits, torch.tensor(live["logits"]), atol=live["atol"], rtol=0)
    assert report.findings == []
    assert contents(MEGATRON / case) == before
    if case in WITH_HASHES:
        assert hashes(tmp_path / "out") == live_weights(case)
    assert diff(MEGATRON / case / "input", tmp_path / "out").same


@pytest.mark.parametrize("case", CASES)
def test_an_intact_save_scans_clean(case):
    report = scan(MEGATRON / case / "input", torch="2.13", deep="adam" in case)

    assert {finding.code for finding in report.findings} <= {"needs-allowlist"}
    assert {name.risk for file in report.files for name in file.globals} == {"known"}
    assert len(report.checkpoints) == 1


@pytest.mark.parametrize(
    "case", ["mcore-qwen2-tp2-tied", "torch_dist-mixtral-ep2-distributed-adam", "megatron-llama-tp2-pp2-vpp2"]
)
def test_safetensors_has_only_the_model_and_leads_to_the_export(case, tmp_path):
    export(MEGATRON / case / "input", tmp_path / "direct")

    report = convert(MEGATRON / case / "input", output=tmp_path / "plain")
    convert(tmp_path / "plain", to="hf", config=tmp_path / "direct", output=tmp_path / "later")

    names = load_file(tmp_path / "plain/model.safetensors")
    assert all(name.startswith(("embedding.", "decoder.", "output_layer.")) and "_state" not in name for name in names)
    [finding] = report.findings
    assert finding.code == "live-names"
    assert finding.help.endswith("--to hf")
    assert hashes(tmp_path / "later") == hashes(tmp_path / "direct")


@pytest.mark.parametrize(
    ("case", "inside"),
    [
        ("mcore-llama-tp2-pp2", "iter_0000020"),
        ("mcore-llama-tp2-pp2", "iter_0000020/__2_0.distcp"),
        ("megatron-mixtral-tp2-ep2", "iter_0000020"),
        ("megatron-mixtral-tp2-ep2", "iter_0000020/mp_rank_01_000/model_optim_rng.pt"),
    ],
)
def test_an_iteration_or_one_of_its_files_stands_for_the_save(case, inside, tmp_path):
    convert(MEGATRON / case / "input" / inside, to="hf", output=tmp_path / "out")

    assert hashes(tmp_path / "out") == live_weights(case)


def harms(files):
    """For each file: its deletion, a cut in the middle or at the end, and a copy of the file most like it."""
    for number, file in enumerate(files):
        yield file, "deleted", file.unlink
        size = file.stat().st_size - 1 if number % 2 else file.stat().st_size // 2
        yield file, f"cut to {size}", partial(os.truncate, file, size)
        alike = [each for each in files if each.name == file.name or each.suffix == file.suffix == ".distcp"]
        alike.sort(key=lambda other: (other == file, abs(other.stat().st_size - file.stat().st_size)))
        if alike[0] != file:
            yield file, f"replaced by {alike[0]}", partial(shutil.copyfile, alike[0], file)


@pytest.mark.parametrize(
    "case",
    [
        "mcore-llama-tp2-pp2",  # The args are an item.
        "mcore-qwen2-tp2-tied",  # They are in common.pt.
        "megatron-llama-tp2-pp2-vpp2",
        "megatron-mixtral-tp2-ep2",
        "torch-qwen2moe-tp2-etp1-ep2",  # Not every pair of ranks has a folder.
    ],
)
def test_a_lost_cut_or_duplicated_file_gives_the_right_weights_or_is_named(case, tmp_path):
    run, output = shutil.copytree(MEGATRON / case / "input", tmp_path / "run"), tmp_path / "out"
    export(run, tmp_path / "intact")
    intact, refusals = contents(tmp_path / "intact"), 0
    for file, harm, apply in harms(sorted(path for path in run.rglob("*") if path.is_file())):
        if file.name == "hf-config.json":
            continue
        saved = file.read_bytes()
        apply()
        try:
            export(run, output)
        except CheckpointError as failure:
            said = f"{failure.finding.path} {failure.finding.message}"
            name = file.parent.name if file.parent.name.startswith("mp_rank") else file.name
            assert name in said, (file, harm, said)
            assert not output.exists()
            refusals += 1
        else:
            assert contents(output) == intact, (file, harm)
            shutil.rmtree(output)
        file.write_bytes(saved)
    assert refusals


@pytest.mark.parametrize("case", ["megatron-mixtral-tp2-ep2", "megatron-llama-tp2-pp2-vpp2"])
@pytest.mark.parametrize("other", ["mp_rank_00_001", "mp_rank_01_000"])
def test_rank_folders_that_were_swapped_are_refused(case, other, tmp_path):
    iteration = shutil.copytree(MEGATRON / case / "input/iter_0000020", tmp_path / "iter_0000020")
    (iteration / other).rename(tmp_path / "aside")
    (iteration / "mp_rank_00_000").rename(iteration / other)
    (tmp_path / "aside").rename(iteration / "mp_rank_00_000")

    with pytest.raises(CheckpointError, match=f"whose folder is {other}"):
        export(iteration, tmp_path / "out")
