"""Strict JSON from live objects, and from the same objects once torch has saved them."""

import argparse
import enum
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TrainerState

from ckpt_doctor import CheckpointError, sanitize
from ckpt_doctor.converters.trainer_files import sanitized_file, trainer_files
from ckpt_doctor.core.io.folders import LocalFolder
from ckpt_doctor.core.io.sources import LocalFile
from ckpt_doctor.loaders.formats.detection import FileCache
from tests.support.cases import FIXTURES


class Colour(enum.Enum):
    RED = "red"


def cyclic():
    inside = []
    inside.append(inside)
    return inside


VALUES = {
    "tensor": (torch.tensor(0.5, requires_grad=True), 0.5),
    "bf16": (torch.tensor([[1.5], [float("nan")]], dtype=torch.bfloat16), [[1.5], [None]]),
    "numpy": ([np.float32(0.5), np.int64(3), np.bool_(True), np.arange(2), np.str_("a")], [0.5, 3, True, [0, 1], "a"]),
    "spelled": (
        ["tensor(0.99, device='cuda:0')", "tensor([1, 2])", "tensor(of doom"],
        [0.99, [1, 2], "tensor(of doom"],
    ),
    "non-finite": ((float("inf"), float("nan")), [None, None]),
    "tokens": ({"num_input_tokens_seen": torch.tensor([5, 7])}, {"num_input_tokens_seen": 12}),
    "plain": ([Colour.RED, Path("/a/b"), {3}, b"x", torch.float16], ["red", "/a/b", [3], "x", "torch.float16"]),
    "device": (torch.device("cuda:1"), "cuda:1"),
    "keys": ({1: "a", None: "b"}, {"1": "a", "None": "b"}),
    "object": (argparse.Namespace(lr=1), {"__class__": "argparse.Namespace", "lr": 1}),
    "secret": ({"hub_token": "abc", "eos_token": "endoftext"}, {"hub_token": "<redacted>", "eos_token": "endoftext"}),
    "cycle": (cyclic(), ["<cycle>"]),
}


@pytest.mark.parametrize("name", VALUES)
def test_live_and_saved_values_become_the_same_json(tmp_path, name):
    value, plain = VALUES[name]
    torch.save({"value": value}, tmp_path / "saved.pt")

    saved = sanitized_file(FileCache().load(LocalFile.at(str(tmp_path / "saved.pt"))), "saved.json")

    assert json.loads(json.dumps(sanitize(value), allow_nan=False)) == plain
    assert json.loads(saved.data) == {"value": plain}


@pytest.fixture
def state():
    computed = torch.ones(1, requires_grad=True).sum()
    return TrainerState(global_step=3, log_history=[{"grad_norm": computed, "loss": float("nan"), "step": 3}])


def test_the_copy_of_a_state_is_a_file_that_trainer_loads(tmp_path, state):
    (tmp_path / "state.json").write_text(json.dumps(sanitize(state), allow_nan=False))

    loaded = TrainerState.load_from_json(tmp_path / "state.json")

    assert (loaded.global_step, loaded.log_history) == (3, [{"grad_norm": 1.0, "loss": None, "step": 3}])
    assert isinstance(state.log_history[0]["grad_norm"], torch.Tensor)


def test_in_place_makes_trainers_own_save_work(tmp_path, state):
    sanitize(state, in_place=True).save_to_json(tmp_path / "state.json")

    [entry] = TrainerState.load_from_json(tmp_path / "state.json").log_history
    assert entry["grad_norm"] == 1.0 and np.isnan(entry["loss"])


def test_shared_values_cannot_expand_without_end(monkeypatch):
    monkeypatch.setitem(sys.modules["ckpt_doctor.core.limits"].DEFAULTS, "values", 1000)
    value = []
    for _ in range(60):
        value = [value, value]

    with pytest.raises(CheckpointError, match="too many values"):
        sanitize(value)


def test_sanitize_imports_no_torch():
    code = "import sys, ckpt_doctor; ckpt_doctor.sanitize({'a': [1.0]}); sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_arguments_are_those_that_transformers_would_write():
    folder = FIXTURES / "hf-plain-llama/input/checkpoint-4"
    true = json.loads(torch.load(folder / "training_args.bin", weights_only=False).to_json_string())

    written, findings = trainer_files(LocalFolder(str(folder)), FileCache())

    state, arguments = (json.loads(file.data) for file in written)
    assert (state, findings) == (json.loads((folder / "trainer_state.json").read_text()), [])
    assert {name for name in true if arguments[name] != true[name]} == {"hub_token", "accelerator_config"}
