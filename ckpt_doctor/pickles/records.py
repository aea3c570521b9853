"""A dialect for pickles that hold millions of small objects of a few classes, such as a DCP's metadata.

Such an object becomes a `Record`: a leaf that holds only numbers and text, so that nothing has to judge or walk it.
Records have a limit of their own. Whatever else the pickle does is read as usual, and within the usual limits.
"""

import pickle as op
from collections.abc import Callable, Iterable

from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, Pickle, Record
from ckpt_doctor.pickles.reader import HANDLERS, Machine, read_pickle

_SCALARS = frozenset({type(None), bool, int, str})
_MOST_MEMBERS = 32
_OPCODES_OF_A_RECORD = 40


def read_with_records(
    data: bytes, path: str, classes: Iterable[Global], sequence: Global, count: Callable[[], None]
) -> Pickle:
    """Parse a pickle in which the objects of `classes` may be records.

    `sequence` is an immutable class that is made from a tuple of integers, and that a record may hold.
    `count` is called for each record, and may raise `CheckpointError`.
    """
    dialect = _Dialect(classes, sequence, count)
    pickle = read_pickle(data, path, 0, {op.REDUCE: dialect.reduce, op.BUILD: dialect.build})
    return read_pickle(data, path) if dialect.is_misused(pickle) else pickle


class _Dialect:
    def __init__(self, classes: Iterable[Global], sequence: Global, count: Callable[[], None]) -> None:
        self._classes = {(each.module, each.name) for each in classes}
        self._sequence, self._count = (sequence.module, sequence.name), count
        self._sequences: dict[tuple[int, ...], Call] = {}
        self._made_sequences: set[Call] = set()
        self._judged: set[tuple[str, str]] = set()
        """The classes of which one object has stayed an ordinary call, so that their use is judged."""

    def reduce(self, machine: Machine) -> None:
        """Make each sequence once. Equal ones share a call, since nothing can tell them apart."""
        stack = machine.stack
        callee, args = stack[-2], stack[-1]
        is_sequence = type(callee) is Global and (callee.module, callee.name) == self._sequence
        if not (is_sequence and type(args) is tuple and len(args) == 1 and _is_short_row(args[0])):
            HANDLERS[op.REDUCE](machine)
            return
        made = self._sequences.get(args[0])
        if made is None:
            HANDLERS[op.REDUCE](machine)
            self._sequences[args[0]] = stack[-1]
            self._made_sequences.add(stack[-1])
            return
        stack[-2:] = (made,)
        memo = machine.memo
        if type(memo) is list and len(memo) > 1 and memo[-1] is args and memo[-2] is args[0]:
            memo[-2:] = made.args[0], made.args  # This frees the two tuples.
            machine.nodes_left += 2

    def build(self, machine: Machine) -> None:
        made, state, calls = machine.stack[-2], machine.stack[-1], machine.result.calls
        if not (calls and calls[-1] is made and self._is_record(made, state)):
            HANDLERS[op.BUILD](machine)
            return
        self._count()
        del machine.stack[-1], calls[-1]
        # The memo may hold the call, so it is changed in place. Any later filling of it is a tampering.
        made.__class__, made.entries = Record, state.entries
        machine.nodes_left += 2
        machine.earned_opcodes += _OPCODES_OF_A_RECORD

    def is_misused(self, pickle: Pickle) -> bool:
        """Whether a record or a shared sequence is called or filled later, which takes ordinary objects to judge."""
        return (
            any(type(each.target) is Record for each in pickle.tamperings)
            or any(Record in (type(call.callee), type(call.args), type(call.kwargs)) for call in pickle.calls)
            or any(sequence.is_filled for sequence in self._made_sequences)
        )

    def _is_record(self, call: Call, state: Node) -> bool:
        if call.opcode != "NEWOBJ" or type(call.callee) is not Global or type(call.args) is not tuple or call.args:
            return False
        name = call.callee.module, call.callee.name
        if name not in self._classes or call.is_filled or type(state) is not Mapping:
            return False
        if len(state.entries) > _MOST_MEMBERS:
            return False
        for member in state.entries:
            if type(member) not in _SCALARS and not (type(member) is Call and member in self._made_sequences):
                return False
        if name not in self._judged:
            self._judged.add(name)
            return False
        return True


def _is_short_row(node: Node) -> bool:
    if type(node) is not tuple or len(node) > _MOST_MEMBERS:
        return False
    for member in node:  # noqa: SIM110  A generator would double the time.
        if type(member) is not int or not 0 <= member < 1 << 63:  # Hashing a longer one takes time without limit.
            return False
    return True
