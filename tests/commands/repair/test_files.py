"""The cures for weights, indexes and pickles. The real libraries read each result."""

import argparse
import json
import os
import zipfile
from dataclasses import asdict

import numpy as np
import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from ckpt_doctor import CheckpointError, latest, repair, scan
from tests.support.cases import contents, copy_of
from tests.support.program import doctor
from tests.support.trainer_runs import tiny_llama


def checkpoint_of(case, tmp_path):
    return next(copy_of(case, tmp_path).parent.glob("**/checkpoint-4"))


def tensors():
    return {name: torch.arange(1000.0) + i for i, name in enumerate("abcd")}


def same(found, wanted):
    assert_close(found, wanted, rtol=0, atol=0)


def cut_directory(path):
    with zipfile.ZipFile(path) as archive:
        os.truncate(path, archive.start_dir)


def repaired(path, errors_left=(), **flags):
    report = repair(path, in_place=True, **flags)
    assert {finding.code for finding in report.errors} == set(errors_left)
    assert repair(path, **flags).cures == []
    return report


def test_a_zip_without_its_directory_loses_nothing_not_even_its_classes(tmp_path):
    saved, path = {"model": tensors(), "args": argparse.Namespace(lr=0.1)}, tmp_path / "model.pt"
    saved["model"]["view"] = saved["model"]["a"][5:]
    torch.save(saved, path)
    cut_directory(path)

    repaired(path)

    loaded = torch.load(path, weights_only=False)
    same(loaded["model"], saved["model"])
    assert loaded["args"] == saved["args"]


SAVERS = {
    "zip.pt": (torch.save, torch.load),
    "legacy.pt": (lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False), torch.load),
    "model.safetensors": (save_file, load_file),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_cut_file_keeps_its_complete_tensors_only_when_allowed(tmp_path, name):
    (save, load), path = SAVERS[name], tmp_path / name
    save(tensors(), path)
    os.truncate(path, path.stat().st_size - 7000)
    before = contents(tmp_path)

    refused = doctor("repair", path, "--in-place")
    assert (refused.returncode, contents(tmp_path)) == (1, before)
    assert "--in-place --allow-lossy" in refused.stdout

    [cure] = repair(path, output=tmp_path / "out", allow_lossy=True).cures
    assert len(cure.loses) == 2
    same(load(tmp_path / "out" / name), {key: tensor for key, tensor in tensors().items() if key not in cure.loses})


def test_a_zip_cut_between_two_tensors_keeps_those_before(tmp_path):
    path = tmp_path / "last.ckpt"
    torch.save({"state_dict": tensors(), "args": argparse.Namespace(lr=0.1)}, path)
    with zipfile.ZipFile(path) as archive:
        os.truncate(path, archive.getinfo("last/data/2").header_offset)

    [cure] = repaired(path, allow_lossy=True).cures

    assert cure.loses == ["state_dict.c", "state_dict.d"]
    same(torch.load(path)["state_dict"], {name: tensors()[name] for name in "ab"})


@pytest.mark.parametrize("named", [".", "model.safetensors"])
def test_a_salvaged_checkpoint_is_never_taken_for_whole(tmp_path, named):
    folder = checkpoint_of("hf-plain-llama", tmp_path)
    os.truncate(folder / "model.safetensors", 15000)

    report = repaired(folder / named, ["model-mismatch"] if named == "." else [], allow_lossy=True)

    assert report.resume_from == latest(folder.parent).path == str(folder.with_name("checkpoint-2"))
    assert "lossy repair" in latest(folder.parent).skipped[0].reason


def test_a_cut_rank_is_not_salvaged(tmp_path):
    folder = checkpoint_of("hf-zero2-w2-qwen2", tmp_path)
    rank = next(folder.glob("global_step4/*rank_1*"))
    os.truncate(rank, rank.stat().st_size // 2)
    before = rank.read_bytes()

    assert repair(folder, in_place=True, allow_lossy=True).errors
    assert rank.read_bytes() == before


def test_safetensors_gets_its_format_and_keeps_its_metadata(tmp_path):
    save_file(tensors(), tmp_path / "model.safetensors", {"mine": "kept"})

    repaired(tmp_path)

    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "mine": "kept"}
    same(load_file(tmp_path / "model.safetensors"), tensors())


def test_a_token_goes_and_the_other_arguments_stay(tmp_path):
    path = checkpoint_of("hf-plain-llama", tmp_path) / "training_args.bin"
    before = torch.load(path, weights_only=False)

    [cure] = repaired(path).cures

    after = torch.load(path, weights_only=False)
    assert before.hub_token.encode() not in path.read_bytes()
    assert (type(after), after.hub_token) == (type(before), None)
    assert after.to_dict() == before.to_dict()
    assert "backup still holds the token" in cure.notes[0]


def test_numpy_state_loads_afterwards_and_gives_the_same_numbers(tmp_path):
    generator = np.random.RandomState(3)
    torch.save({"numpy": generator.get_state(), "best": np.float64(0.25)}, tmp_path / "rng_state.pth")

    repaired(tmp_path)

    loaded, restored = torch.load(tmp_path / "rng_state.pth", weights_only=True), np.random.RandomState()
    restored.set_state(loaded["numpy"])
    assert (restored.rand(5).tolist(), loaded["best"]) == (generator.rand(5).tolist(), 0.25)


@pytest.mark.parametrize(
    "value",
    [np.arange(3), argparse.Namespace(lr=1), torch.nn.GELU, torch.nn.functional.gelu, {np.dtype("f4"): 1}],
    ids=["array", "object", "class", "function", "key"],
)
def test_what_the_training_code_would_miss_is_not_rewritten(tmp_path, value):
    torch.save({"w": torch.ones(2), "extra": value}, tmp_path / "last.pt")

    assert repair(tmp_path, allow_lossy=True).cures == []


@pytest.mark.parametrize("other", [np.float64(1), torch.nn.GELU], ids=["rewritten", "repacked"])
def test_each_cure_takes_out_the_same_secrets(tmp_path, other):
    token = "hf_" + "a" * 34
    torch.save({"argv": ["train.py", token], "args": {"hub_token": token}, "other": other}, tmp_path / "last.pt")

    repaired(tmp_path)

    loaded = torch.load(tmp_path / "last.pt", weights_only=False)
    assert loaded == {"argv": ["train.py", ""], "args": {"hub_token": None}, "other": other}


def test_another_frameworks_format_stays(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(tensors(), path, {"format": "mlx"})
    assert repair(path).cures == []
    os.truncate(path, path.stat().st_size - 1)

    repaired(path, allow_lossy=True)

    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "mlx"}


def test_a_second_lossy_repair_adds_to_the_list_of_losses(tmp_path):
    folder = checkpoint_of("hf-plain-llama", tmp_path)
    listed = []
    for name in ("model.safetensors", "optimizer.pt"):
        os.truncate(folder / name, (folder / name).stat().st_size * 3 // 4)
        repair(folder, in_place=True, allow_lossy=True)
        listed.append((folder / "checkpoint-is-incomplete.txt").read_text())

    assert listed[1].startswith(f"{listed[0]}optimizer.pt: ")


def test_deepspeeds_files_stay_and_the_allowlist_is_named(tmp_path):
    folder = checkpoint_of("hf-zero3-w3-lora", tmp_path)
    before = contents(folder / "global_step4")

    done = doctor("repair", folder, "--in-place")

    assert (done.returncode, contents(folder / "global_step4")) == (0, before)
    assert "ckpt-doctor allowlist" in done.stdout


@pytest.mark.parametrize("content", [None, b"", b"global_step999", b"\xef\xbb\xbfNAME", "utf-16"])
def test_latest_is_written_again(tmp_path, content):
    path = copy_of("zero2-w2-bf16-tags", tmp_path) / "latest"
    true = path.read_bytes()
    path.unlink()
    if content is not None:
        path.write_bytes(true.decode().encode(content) if content == "utf-16" else content.replace(b"NAME", true))

    repaired(path.parent)

    assert path.read_bytes() == true


def test_going_back_to_an_earlier_tag_is_a_loss(tmp_path):
    run = copy_of("zero2-w2-bf16-tags", tmp_path)
    newest = (run / "latest").read_text()
    next((run / newest).glob("*rank_1*")).unlink()

    assert [cure.status for cure in repair(run, in_place=True).cures] == ["needs-allow-lossy"]
    repair(run, in_place=True, allow_lossy=True)

    assert (run / "latest").read_text() in {tag.name for tag in run.glob("global_step*")} - {newest}


HOLLOW = {
    "placeholders": lambda saved: {name: torch.empty(0) for name in saved},
    "empty": lambda saved: {},
}


@pytest.mark.parametrize("kind", HOLLOW)
@pytest.mark.parametrize("case", ["hf-zero2-w2-qwen2", "hf-zero3-w3-lora"])
def test_hollow_weights_are_refilled_with_what_trainer_saved(tmp_path, case, kind):
    [path] = checkpoint_of(case, tmp_path).glob("*model.safetensors")
    saved = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(HOLLOW[kind](saved), path, {"format": "pt"})

    repaired(path.parent)

    refilled = load_file(path)
    same({name: refilled[name] for name in saved}, saved)
    assert refilled.keys() - saved.keys() <= {"lm_head.weight"}  # Tied, so Trainer leaves it out.


def test_a_hollow_final_adapter_is_refilled_from_the_last_checkpoint(tmp_path):
    folder = checkpoint_of("hf-zero3-w3-lora", tmp_path)
    save_file({}, folder.parent / "adapter_model.safetensors", {"format": "pt"})

    repaired(folder.parent)

    same(load_file(folder.parent / "adapter_model.safetensors"), load_file(folder / "adapter_model.safetensors"))


@pytest.fixture
def sharded(tmp_path):
    tiny_llama().save_pretrained(tmp_path, max_shard_size=3000)
    return tmp_path / "model.safetensors.index.json"


INDEX_FAULTS = {
    "missing": lambda index: index.unlink(),
    "cut": lambda index: os.truncate(index, 100),
    "stale": lambda index: index.write_text(index.read_text().replace("-of-000", "-of-001")),
    "no metadata": lambda index: index.write_text(index.read_text().replace('"metadata"', '"other"')),
    "wrong shard": lambda index: index.write_text(index.read_text().replace("00002-of", "00001-of")),
}


@pytest.mark.parametrize("fault", INDEX_FAULTS)
def test_an_index_is_rebuilt_from_complete_shards(sharded, fault):
    true = json.loads(sharded.read_text())
    INDEX_FAULTS[fault](sharded)

    repaired(sharded.parent)

    rebuilt = json.loads(sharded.read_text())
    assert (rebuilt["weight_map"], rebuilt["metadata"]["total_size"]) == (
        true["weight_map"],
        true["metadata"]["total_size"],
    )
    same(AutoModelForCausalLM.from_pretrained(sharded.parent).state_dict(), tiny_llama().state_dict())


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("repeats_suffix", [False, True])
def test_from_pretrained_finds_a_rebuilt_index(tmp_path, variant, repeats_suffix):
    tiny_llama().save_pretrained(tmp_path, max_shard_size=3000, variant=variant)
    [index] = tmp_path.glob("*.index*.json")
    index.unlink()
    if repeats_suffix:
        for shard in list(tmp_path.glob("*.safetensors")):
            shard.rename(tmp_path / shard.name.replace("-", ".safetensors-", 1))

    repaired(tmp_path)

    assert list(tmp_path.glob("*.index*.json")) == [index]
    same(AutoModelForCausalLM.from_pretrained(tmp_path, variant=variant).state_dict(), tiny_llama().state_dict())


def test_a_dot_in_another_name_is_no_variant(tmp_path):
    for number, name in enumerate("ab", 1):
        save_file({name: tensors()[name]}, tmp_path / f"net-3.1-{number:05}-of-00002.safetensors")

    repaired(tmp_path)

    assert [path.name for path in tmp_path.glob("*.json")] == ["net-3.1.safetensors.index.json"]


def test_an_index_is_not_rebuilt_around_a_missing_shard(sharded):
    next(sharded.parent.glob("*00002-of*")).unlink()

    report = repair(sharded.parent, in_place=True, allow_lossy=True)

    assert (report.cures, [finding.code for finding in report.errors]) == ([], ["missing-file"])


def test_a_salvaged_shard_gets_its_index_in_the_same_run(sharded):
    shard = next(sharded.parent.glob("*00001-of*"))
    os.truncate(shard, shard.stat().st_size - 1)

    report = repaired(sharded.parent, ["model-mismatch"], allow_lossy=True)

    assert [len(cure.loses) for cure in report.cures] == [1, 1]


def test_an_index_left_from_an_earlier_save_is_set_aside(sharded):
    for shard in sharded.parent.glob("*-of-*"):
        shard.unlink()
    save_file(tiny_llama().state_dict(), sharded.with_name("model.safetensors"), {"format": "pt"})

    repaired(sharded.parent)

    assert not sharded.exists()


@pytest.mark.parametrize("output", ["model/inside", "model", "taken"])
def test_a_copy_replaces_nothing(tmp_path, output):
    for name in ("model", "taken"):
        (tmp_path / name).mkdir()
        save_file(tensors(), tmp_path / name / "model.safetensors")
    before = contents(tmp_path)

    with pytest.raises(CheckpointError):
        repair(tmp_path / "model", output=tmp_path / output)

    assert contents(tmp_path) == before


def test_a_cured_rank_serves_latest_and_hollow_weights_in_the_same_run(tmp_path):
    folder = checkpoint_of("hf-zero3-w3-lora", tmp_path)
    adapter = folder / "adapter_model.safetensors"
    saved = {name: tensor.clone() for name, tensor in load_file(adapter).items()}
    cut_directory(next(folder.glob("global_step4/*rank_1_*optim_states.pt")))
    (folder / "latest").unlink()
    save_file({}, adapter, {"format": "pt"})

    assert repaired(folder).resume_from == str(folder)

    same(load_file(adapter), saved)


def test_a_word_that_is_called_a_token_is_no_secret(tmp_path):
    torch.save({"w": torch.ones(2), "args": {"initializer_token": "painting"}}, tmp_path / "last.pt")

    assert repair(tmp_path).cures == []


def test_a_folder_without_a_checkpoint_is_not_copied(tmp_path):
    (tmp_path / "empty").mkdir()

    with pytest.raises(CheckpointError, match="no checkpoint"):
        repair(tmp_path / "empty", output=tmp_path / "out")

    assert not (tmp_path / "out").exists()


def test_the_same_cure_for_each_rank_is_told_once(tmp_path):
    done = doctor("repair", checkpoint_of("hf-zero3-w8-llama", tmp_path), "--in-place", "-v")

    assert done.stdout.count("no allowlist") == 1
    assert "backup: rng_state_{0..7}.pth.bak" in done.stdout


def test_shards_of_any_name_get_the_format_entry_and_the_cures_are_plain_data(tmp_path):
    weight_map = {f"w{n}": f"pytorch_model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    for name, shard in weight_map.items():
        save_file({name: torch.ones(2)}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

    report = repair(tmp_path, in_place=True)

    assert [safe_open(tmp_path / shard, "pt").metadata() for shard in weight_map.values()] == [{"format": "pt"}] * 2
    assert "code: missing-format" in yaml.safe_dump([asdict(cure) for cure in report.cures])
    assert "format: safetensors" in yaml.safe_dump([asdict(file) for file in scan(tmp_path).files])
