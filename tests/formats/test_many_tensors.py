"""State dicts of so many tensors that most are read by their likeness to an earlier one."""

import pickle
import random
import zipfile
from collections import OrderedDict

import pytest
import torch

from ckpt_doctor import load, repair
from ckpt_doctor.pickles.like_tensors import read_with_like_tensors
from ckpt_doctor.pickles.reader import read_pickle
from tests.support.conversions import assert_identical, converted, error_codes, saved

KINDS = [
    lambda: torch.rand(3),
    lambda: torch.rand(2, 3).bfloat16(),
    lambda: torch.rand(3, 2).T,
    lambda: torch.rand(300)[290:],
    lambda: torch.randint(9, (2, 1, 2, 2)),
    lambda: torch.rand(3, requires_grad=True),
    lambda: torch.nn.Parameter(torch.rand(3)),
    lambda: torch.rand(()),
]


def many_tensors(count=1100):
    return OrderedDict((f"layers.{n}.wéight", KINDS[n % len(KINDS)]()) for n in range(count))


def pickle_in(path):
    return zipfile.ZipFile(path).read("in/data.pkl")


def with_a_tie(state):
    return state | {"tied": state["layers.800.wéight"]}


def with_a_view(state):
    return state | {"view": state["layers.800.wéight"][1:]}


@pytest.mark.parametrize("change", [dict, with_a_tie, with_a_view])
def test_the_tensors_equal_those_that_were_saved(tmp_path, change):
    state = change(many_tensors())
    path = saved(tmp_path, state)

    loaded = load(path)

    assert bool(read_with_like_tensors(pickle_in(path), "").like_tensors) == (change is not with_a_tie)
    assert_identical(converted(path), state)
    assert_identical(loaded, state)
    assert [(type(t), t.requires_grad) for t in loaded.values()] == [(type(t), t.requires_grad) for t in state.values()]
    assert error_codes(path) == []


def test_names_and_tensors_in_a_list_are_no_entries(tmp_path):
    flat = [part for entry in many_tensors(300).items() for part in entry]

    loaded = load(saved(tmp_path, flat))

    assert_identical(dict(zip(loaded[::2], loaded[1::2], strict=True)), dict(zip(flat[::2], flat[1::2], strict=True)))


def test_a_file_that_is_written_again_without_its_secret_keeps_every_tensor(tmp_path):
    state = many_tensors()
    path = saved(tmp_path, {"model": state, "hub_token": "hf_" + "x" * 34})

    repair(path, in_place=True)

    repaired = torch.load(path, weights_only=True)
    assert repaired["hub_token"] is None
    assert_identical(repaired["model"], state)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_pickle_with_any_byte_changed_reads_as_it_does_opcode_by_opcode(tmp_path, monkeypatch, device):
    # torch makes a GPU's tag anew for each storage, and so does not fetch it from the memo.
    monkeypatch.setattr(
        torch.serialization, "location_tag", lambda _: device if device == "cpu" else ":".join(device.split(":"))
    )
    data = pickle_in(saved(tmp_path, many_tensors(200)))
    chance = random.Random(0)
    likely = pickle.DUP + pickle.POP + pickle.TUPLE + pickle.SETITEMS + pickle.BINGET + pickle.BUILD + bytes(range(12))

    def spelled(found):
        return found.fault or repr(_tree(found.root))

    assert len(read_with_like_tensors(data, "").like_tensors) > 100
    for _ in range(80):
        changed = bytearray(data)
        changed[chance.randrange(len(data) // 3, len(data))] = chance.choice(likely)
        fast, plain = read_with_like_tensors(bytes(changed), ""), read_pickle(bytes(changed), "")
        assert (spelled(fast), fast.opcodes, len(fast.tamperings)) == (
            spelled(plain),
            plain.opcodes,
            len(plain.tamperings),
        )


def _tree(node, depth=8):
    """The nodes as nested lists, which can be compared."""
    node = node.as_call() if hasattr(node, "as_call") else node
    if isinstance(node, (list, tuple)):
        return [_tree(each, depth - 1) for each in node] if depth else ...
    if slots := getattr(type(node), "__slots__", None):
        return [type(node).__name__, _tree([getattr(node, slot) for slot in slots], depth)]
    return node
