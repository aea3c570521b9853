import argparse
import io
import pickle
import pickletools

import pytest
from hypothesis import given, settings

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.pickles.nodes import Call, Global, Mapping
from ckpt_doctor.pickles.reader import read_pickle
from ckpt_doctor.pickles.writer import write_pickle
from tests.support.trees import PLAIN_TREES, assert_same_tree


def rewritten(data):
    return write_pickle(read_pickle(data, "in").root, "in")


def opcodes(data):
    return {opcode.name for opcode, _, _ in pickletools.genops(data)}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(PLAIN_TREES)
def test_python_reads_back_what_it_pickled(tree):
    for protocol in (2, 5):
        data = rewritten(pickle.dumps(tree, protocol))
        assert_same_tree(pickle.loads(data), pickle.loads(pickle.dumps(tree, protocol)))
        assert not opcodes(data) & {"LONG4", "POP", "POP_MARK"}


@pytest.mark.parametrize("bits", [7, 8, 31, 32, 63, 2039, 2040])
def test_ints_at_the_edges_take_long4_only_when_python_does(bits):
    for number in (2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1):
        data = write_pickle(number, "in")
        assert pickle.loads(data) == number
        assert ("LONG4" in opcodes(data)) == ("LONG4" in opcodes(pickle.dumps(number, 2)))


def test_a_cycle_through_a_tuple_needs_no_pop():
    outer = ([],)
    outer[0].append(outer)

    data = rewritten(pickle.dumps(outer, 2))

    loaded = pickle.loads(data)
    assert loaded[0][0][0] is loaded[0]
    assert "POP" not in opcodes(data)


def test_objects_keep_their_state_and_a_set_its_identity_in_a_cycle():
    member = Exception()
    member.owner = {member}

    owner, args = pickle.loads(rewritten(pickle.dumps([member.owner, argparse.Namespace(lr=0.1)], 2)))

    assert next(iter(owner)).owner is owner
    assert args == argparse.Namespace(lr=0.1)


def test_persistent_ids_and_more_than_256_shared_values():
    class Saver(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", 7) if value is Ellipsis else None

    class Loader(pickle.Unpickler):
        def persistent_load(self, value):
            return value

    rows, buffer = [[number] for number in range(300)], io.BytesIO()
    Saver(buffer, 2).dump([..., rows, rows[::-1]])

    outside, first, second = Loader(io.BytesIO(rewritten(buffer.getvalue()))).load()

    assert (outside, first) == (("storage", 7), rows)
    assert first[299] is second[0]


@pytest.mark.parametrize("node", [Global("os\nx", "y"), Call("NEWOBJ_EX", Global("a", "B"), (), Mapping([]))])
def test_what_protocol_2_cannot_spell_is_refused(node):
    with pytest.raises(CheckpointError, match="protocol 2 cannot spell"):
        write_pickle(node, "in")
