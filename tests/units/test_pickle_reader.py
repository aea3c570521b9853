import pickle
import pickletools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.values.tree import Members
from ckpt_doctor.loaders.formats.torch.rebuild import Rebuilder
from ckpt_doctor.pickles.reader import HANDLERS, read_pickle

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
KEYS = SCALARS | st.tuples(SCALARS, SCALARS)
TREES = st.recursive(
    SCALARS | st.frozensets(KEYS) | st.binary().map(bytearray) | st.complex_numbers(allow_nan=False),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=20,
)
quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def values(data):
    return Rebuilder("p", resolve=None).root(read_pickle(data, "p"))


def plain(value):
    if isinstance(value, Members):
        return frozenset(value.items)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, (list, tuple)) else value


def test_the_table_has_every_opcode_that_python_has():
    assert set(HANDLERS) == {opcode.code.encode("latin-1") for opcode in pickletools.opcodes}


@quick
@given(TREES, st.integers(0, 5))
def test_plain_data_reads_as_python_wrote_it(tree, protocol):
    assert plain(values(pickle.dumps(tree, protocol))) == tree


@quick
@given(TREES, st.integers(0, 5), st.floats(0, 1, exclude_max=True))
def test_a_pickle_cut_anywhere_is_truncated(tree, protocol, share):
    data = pickle.dumps(tree, protocol)

    assert read_pickle(data[: int(share * len(data))], "p").fault.code == "truncated"


@pytest.mark.parametrize("protocol", range(6))
def test_a_cycle_through_a_tuple_stays_a_cycle(protocol):
    cycle = ([],)
    cycle[0].append(cycle)

    read = values(pickle.dumps(cycle, protocol))

    assert read[0][0] is read


def test_python2_strings_are_text_if_they_can_be_and_bytes_otherwise():
    assert values(b"(S'caf\\xc3\\xa9'\nU\x02\xff\xfeT\x01\x00\x00\x00at.") == ("café", b"\xff\xfe", "a")


def test_a_key_that_doubles_at_every_level_is_never_hashed():
    doubling = b")" + b"2\x86" * 200

    assert len(values(b"}" + doubling + b"Ns.")) == 1


@pytest.mark.parametrize(
    ("name", "data"), [("opcodes", b"N0" * 20 + b"N."), ("nodes", b"]" * 20 + b"."), ("depth", b"(" * 20)]
)
def test_a_limit_stops_the_machine(name, data):
    with applying({name: 10}):
        fault = read_pickle(data, "p").fault

    assert fault.code == "over-limit"
    assert f"--limit {name}=" in fault.help
