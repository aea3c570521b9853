"""Printed values and console logs. What is printed comes from the real repr of torch and numpy."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_doctor.core.io.sources import InMemory
from ckpt_doctor.loaders.trainer.literals import parse_printed
from ckpt_doctor.loaders.trainer.log import read_training_log
from tests.support.cases import FIXTURES

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters(max_codepoint=900))
)
TREES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("ab'\""), inner))
SEEDED = settings(derandomize=True, deadline=None, max_examples=100)
LOG = (FIXTURES / "hf4.38-crash-zero2-w2/train.log").read_bytes().decode()


def entries(text):
    data = text if isinstance(text, bytes) else text.encode()
    return [entry.values for entry in read_training_log(InMemory("log", data)).entries]


@SEEDED
@given(TREES, st.sampled_from([repr, json.dumps]))
def test_what_python_prints_is_read_back(tree, spell):
    parsed = parse_printed(spell(tree))

    assert (parsed.value, parsed.is_whole) == (tree, True)


@SEEDED
@given(st.dictionaries(st.text("abc"), st.integers() | st.lists(st.integers())), st.integers(0, 200))
def test_a_cut_text_gives_every_complete_member_and_only_true_values(tree, length):
    parsed = parse_printed(json.dumps(tree)[: length + 1])

    # A member counts once the comma or brace after it is there.
    members = list(tree.items())
    complete = dict(m for i, m in enumerate(members, 1) if len(json.dumps(dict(members[:i]))) <= length + 1)
    assert {key: value for key, value in parsed.value.items() if key != parsed.broken_key} == complete
    if parsed.broken_key is not None:
        start = parsed.value[parsed.broken_key]
        assert start == tree[parsed.broken_key][: len(start)]


PRINTED = [
    torch.tensor(0.994),
    torch.tensor(1e-5),
    torch.tensor(0.5, dtype=torch.bfloat16),
    torch.ones(1, requires_grad=True).sum(),
    torch.tensor(-math.inf),
    torch.arange(100),
    np.float32(0.5),
    np.int64(7),
    np.array([1.5, 2], np.float32),
]


@pytest.mark.parametrize("value", PRINTED, ids=lambda value: repr(value)[:20])
def test_tensors_and_numpy_values_become_numbers(value):
    [entry] = entries(f"{ {'loss': 1.5, 'grad_norm': value, 'epoch': 1.0} }\n")

    assert entry["grad_norm"] == pytest.approx(value.tolist())


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "rank prefix": lambda text: text.replace("{'loss", "[rank0]: {'loss"),
    "logger": lambda text: text.replace("{'loss", "[INFO|2024-03-01 10:00:00] trainer.py:12 >> {'loss"),
    "colour": lambda text: text.replace("{'loss'", "\x1b[32m{\x1b[1m'loss'\x1b[0m"),
    "two nodes": lambda text: "".join(f"node1: {line}\nnode2: {line}\n" for line in text.splitlines()),
    "powershell": lambda text: text.encode("utf-16"),
    "printed config": lambda text: "{'loss': 'mse', 'learning_rate': 0.1, 'eval_steps': 5}\n" + text,
    "cuda": lambda text: text.replace("tensor(1.6100)", "tensor(1.6100, device='cuda:0')"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_as_people_keep_it_gives_the_true_losses(form):
    true = json.loads((FIXTURES / "hf4.38-crash-zero2-w2/truth_trainer_state.json").read_text())["log_history"]

    found = entries(FORMS[form](LOG))

    assert [(e["loss"], e["grad_norm"]) for e in found] == [(e["loss"], round(e["grad_norm"], 4)) for e in true]


def test_nothing_in_a_log_is_evaluated(tmp_path):
    call = f"open({str(tmp_path / 'made')!r}, 'w')"

    assert entries(f"{{'loss': 1.0, 'note': {call}, 'epoch': 1.0}}") == [{"loss": 1.0, "note": call, "epoch": 1.0}]
    assert not (tmp_path / "made").exists()


def test_deep_nesting_is_no_entry():
    assert entries("{'loss': " + "[" * 50_000) == []
