"""A conversion into a folder that holds an earlier output."""

import os

import pytest
import torch

from ckpt_doctor import convert
from tests.support.cases import contents, copy_of, target
from tests.support.conversions import saved

NEW = target("hf-plain-llama")
OLD = NEW.with_name("checkpoint-2")
LORA = target("hf-zero3-w3-lora")
SHARDS = {"max_shard_size": "4KB"}
TORCH = {"to": "torch"}


@pytest.mark.parametrize(
    ("old_source", "old", "new_source", "new"),
    [
        (OLD, {}, NEW, TORCH),
        (OLD, SHARDS, NEW, TORCH),
        (LORA, {}, NEW, {}),
        (LORA, {}, LORA, TORCH),
    ],
)
def test_force_leaves_nothing_that_from_pretrained_could_load_instead(tmp_path, old_source, old, new_source, new):
    convert(old_source, output=tmp_path / "out", **old)
    convert(new_source, output=tmp_path / "fresh", **new)

    result = convert(new_source, output=tmp_path / "out", force=True, **new)

    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
    assert any("--force removes" in note for note in result.notes)


def test_weights_that_from_pretrained_would_not_prefer_stay_and_are_warned_of(tmp_path):
    convert(OLD, output=tmp_path)
    models = ["model.best.safetensors", "model.safetensors.index.bf16.json", "pytorch_model.bin"]
    others = ["model_ema.safetensors", "model.bin", "model.q8_0.bin", "model.onnx"]
    for name in models + others:
        (tmp_path / name).write_text("{}")

    (finding,) = convert(NEW, output=tmp_path, force=True).findings

    assert all((tmp_path / name).exists() for name in models + others)
    assert [name for name in models + others if f" {name}," in finding.message] == models


def test_force_removes_nothing_from_the_folder_of_an_input(tmp_path):
    convert(OLD, output=tmp_path)
    before = contents(tmp_path)

    result = convert(saved(tmp_path, {"w": torch.ones(2)}, "ema.pt"), "torch", tmp_path, include="*", force=True)

    assert contents(tmp_path).items() > before.items()
    assert any("model.safetensors" in finding.message for finding in result.findings)


@pytest.mark.parametrize(
    ("old", "to", "name", "winner"),
    [(OLD, "torch", "pytorch_model.bin", "model.safetensors"), (LORA, "safetensors", "model.safetensors", "adapter")],
)
def test_one_output_file_is_warned_of_what_would_win_over_it(tmp_path, old, to, name, winner):
    convert(old, output=tmp_path)
    before = contents(tmp_path)

    (finding,) = convert(NEW, to, tmp_path / name, force=True, torch="2.13").findings

    assert (finding.code, winner in finding.message) == ("output-exists", True)
    assert contents(tmp_path).items() > before.items()


def test_a_config_and_a_step_that_stay_from_the_replaced_weights_are_warned_of(tmp_path):
    convert(OLD, output=tmp_path / "out")

    (finding,) = convert(saved(tmp_path, {"w": torch.ones(2)}), output=tmp_path / "out", force=True).findings

    assert "config.json" in finding.message and "trainer_state.json" in finding.message
    assert (tmp_path / "out/config.json").exists()


def test_without_force_other_weights_stay_and_are_warned_of(tmp_path):
    path = saved(tmp_path, {"w": torch.ones(2)})
    convert(path, output=tmp_path / "out")

    (finding,) = convert(path, "torch", tmp_path / "out", include="*", torch="2.13").findings

    assert "model.safetensors" in finding.message
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_whole_model_beside_a_new_adapter_stays_and_is_warned_of(tmp_path):
    convert(OLD, output=tmp_path)

    result = convert(LORA, output=tmp_path, force=True)

    assert (tmp_path / "model.safetensors").exists()
    assert any("model.safetensors" in finding.message for finding in result.findings)


def test_force_does_not_remove_the_input_in_the_other_format(tmp_path):
    folder = copy_of("hf-plain-llama", tmp_path)
    before = contents(folder)

    convert(folder, "torch", folder, force=True)

    assert contents(folder).items() > before.items()


@pytest.mark.parametrize(
    ("old", "new"), [({}, {}), ({}, SHARDS), (SHARDS, {}), (SHARDS, SHARDS), ({}, TORCH), ({"with_state": True},) * 2]
)
def test_at_no_moment_do_weights_lie_under_the_config_or_step_of_others(tmp_path, monkeypatch, old, new):
    out = tmp_path / "out"
    convert(OLD, output=out, **old)
    convert(NEW, output=tmp_path / "fresh", dtype="bf16", **new)
    wholes = [contents(out), contents(tmp_path / "fresh")]
    moments = []

    def watched(operation):
        def perform(*arguments, **options):
            operation(*arguments, **options)
            moments.append({name: data for name, data in contents(out).items() if not name.startswith(".")})

        return perform

    monkeypatch.setattr(os, "replace", watched(os.replace))
    monkeypatch.setattr(os, "unlink", watched(os.unlink))
    convert(NEW, output=out, dtype="bf16", force=True, **new)

    assert len(moments) > 5
    for moment in moments:
        labels = {name: moment[name] for name in ("config.json", "trainer_state.json") if name in moment}
        if labels:
            (whole,) = (whole for whole in wholes if labels.items() <= whole.items())
            weights = {name: data for name, data in whole.items() if name.startswith(("model", "pytorch_model"))}
            assert weights.items() <= moment.items()
            assert moment.get("model.safetensors") == whole.get("model.safetensors")
