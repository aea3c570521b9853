"""Folders as the Hub and other tools lay them out."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file

from ckpt_doctor import convert, scan
from tests.support.cases import copy_of
from tests.support.conversions import assert_identical, converted, refusal_of, saved

WEIGHTS = {"module.a.weight": torch.ones(2), "module.b.weight": torch.zeros(3)}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def save_shards(folder, pattern, index="model.safetensors.index.json"):
    weight_map = {name: pattern.format(number) for number, name in enumerate(WEIGHTS, 1)}
    for name, shard in weight_map.items():
        save_file({name: WEIGHTS[name]}, folder / shard, {"format": "pt"})
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return [folder / shard for shard in weight_map.values()]


@pytest.mark.parametrize(
    "pattern",
    [
        "model.safetensors-0000{}-of-00002.safetensors",
        "pytorch_model-0000{}-of-00002.safetensors",
        "model_0000{}-of-00002.safetensors",
        "model-0000{}-of-00002.fp16.safetensors",
    ],
)
def test_an_index_may_call_its_shards_anything(folder, pattern):
    first, _ = save_shards(folder, pattern)

    report = scan(folder)

    assert (len(report.checkpoints), report.findings) == (1, [])
    assert_identical(converted(folder), WEIGHTS)
    assert [finding.code for finding in scan(first).findings] == ["partial-weights"]
    first.unlink()
    assert refusal_of(folder).code == "missing-file"


def test_key_module_narrows_hub_shards_too(folder):
    save_shards(folder, "model-0000{}-of-00002.safetensors")

    assert converted(folder, key="module").keys() == {"a.weight", "b.weight"}


def test_the_index_of_a_format_that_was_not_downloaded_is_no_error(folder):
    for shard in save_shards(folder, "pytorch_model-0000{}-of-00002.bin", "pytorch_model.bin.index.json"):
        shard.unlink()
    assert [finding.code for finding in scan(folder).errors] == ["missing-file"]
    save_shards(folder, "model-0000{}-of-00002.safetensors")

    report = scan(folder)

    assert [(finding.severity, finding.code) for finding in report.findings] == [("warning", "missing-file")]
    assert len(report.checkpoints) == 1


def test_one_of_llamas_slices_cannot_pass_for_the_model(folder):
    first = saved(folder, WEIGHTS, "consolidated.00.pth")
    assert_identical(converted(first), WEIGHTS)
    second = saved(folder, WEIGHTS, "consolidated.01.pth")

    assert {refusal_of(path).code for path in (folder, first, second)} == {"unsupported-layout"}


def test_weights_in_a_subfolder_are_pointed_out(folder):
    (folder / "2_Dense").mkdir()
    for each in (folder, folder / "2_Dense"):
        save_file(WEIGHTS, each / "model.safetensors", {"format": "pt"})

    assert "2_Dense/ were not taken" in convert(folder, dry_run=True).notes[0]


def test_the_config_comes_along_whatever_the_one_weights_file_is_called(folder):
    save_file(WEIGHTS, folder / "model.fp16.safetensors", {"format": "pt"})
    (folder / "config.json").write_text("{}")

    assert convert(folder, dry_run=True).files == ["model.fp16.safetensors", "config.json"]


def test_a_plain_pickle_beside_a_runs_checkpoints_is_no_rival(tmp_path):
    run = copy_of("hf-plain-llama", tmp_path).parent
    (run / "labels.pkl").write_bytes(pickle.dumps({"classes": torch.arange(3).numpy()}))

    assert "checkpoint-4" in convert(run, dry_run=True).source


def test_an_empty_latest_is_called_empty(tmp_path):
    run = copy_of("zero2-w2-bf16-tags", tmp_path)
    (run / "latest").write_text("\n")

    assert refusal_of(run).message.startswith("it is empty")
