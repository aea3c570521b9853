"""A dialect for state dicts of very many tensors, which torch.save writes with the same few opcodes again and again.

A dict's value that differs from an earlier plain tensor only in its storage's key becomes a `LikeTensor`, in one step.
If a pickle does anything else with such a value, it is read again without the dialect.
"""

import pickle as op
import re
import struct
from operator import itemgetter

from ckpt_doctor.pickles.nodes import PLAIN_HOOKS, PLAIN_TENSOR, Call, Global, LikeTensor, Pickle
from ckpt_doctor.pickles.reader import HANDLERS, Machine, read_pickle

_TUPLE = rb"(?: INT \x85 | INT{2} \x86 | INT{3} \x87 | \( INT{4,8} t )"
_INT = rb"(?: K. | M.. | J.... )"
_GET = rb"(?: h. | j.... )"
_PATTERN = rb"""
    r(....)
    (GET \( \( GET GET)                    # The function, and the start of the persistent id.
    X(.)\0\0\0 ([0-9]{1,20}) r(....)       # The storage's key.
    (?: (GET) | (X\x06\0\0\0cuda:[0-9]) r(....) )
    (INT) t r(....) Q                      # The storage's length.
    (INT TUPLE) r(....) (TUPLE) r(....)    # The offset, the sizes and the strides.
    ([\x88\x89] GET) \) R r(....)          # requires_grad, and the hooks.
    t r(....) R r(....)
    (?=[Xu])                               # The next name, or the SETITEMS that takes the entries.
"""
"""What follows the text of a tensor's name. Each `r` puts a node into the memo."""
_key, _kind = itemgetter(2, 3), itemgetter(1, 5, 6, 8, 10, 12, 14)
_memo_indices = itemgetter(0, 4, 7, 9, 11, 13, 15, 16, 17)
_PACKERS = {count: struct.Struct(f"<{count}I").pack for count in (8, 9)}
_LENGTH = struct.Struct("<I")
_NODES_OF_A_TENSOR, _MARKS_OF_A_TENSOR = 7, 3
_LEAST_BYTES = 1 << 14
_MOST_KINDS = 1 << 14


def read_with_like_tensors(data: bytes, path: str) -> Pickle:
    """Parse a pickle in which plain tensors may be `LikeTensor`s."""
    if len(data) < _LEAST_BYTES:
        return read_pickle(data, path)
    dialect = _Dialect()
    handlers = {op.BINUNICODE: dialect.text, op.SETITEMS: dialect.set_items}
    pickle = read_pickle(data, path, 0, handlers | dict.fromkeys((op.GET, op.BINGET, op.LONG_BINGET), dialect.get))
    return read_pickle(data, path) if dialect.is_misused(pickle) else pickle


class _Dialect:
    def __init__(self) -> None:
        pattern = _PATTERN.replace(b"TUPLE", _TUPLE).replace(b"INT", _INT).replace(b"GET", _GET)
        self._entry = re.compile(pattern, re.DOTALL | re.VERBOSE)  # Not on import, which is most of a small scan.
        self._first_calls: dict[tuple[bytes, ...], int] = {}
        """Which of the pickle's calls made the first tensor of each kind."""
        self._models: dict[tuple[bytes, ...], Call] = {}
        self._stored, self._is_fetched = 0, False

    def text(self, machine: Machine) -> None:
        if len(machine.stack) % 2 or not self._read_entry(machine):
            HANDLERS[op.BINUNICODE](machine)

    def set_items(self, machine: Machine) -> None:
        self._stored += list(map(type, machine.stack[1::2])).count(LikeTensor)
        HANDLERS[op.SETITEMS](machine)

    def get(self, machine: Machine) -> None:
        opcode = machine.data[machine.position - 1 : machine.position]
        HANDLERS[opcode](machine)
        self._is_fetched |= type(machine.stack[-1]) is LikeTensor

    def is_misused(self, pickle: Pickle) -> bool:
        """Whether a like tensor may be anything but the value of one entry, which takes ordinary nodes to judge."""
        is_irregular = self._is_fetched or op.DUP[0] in pickle.opcodes or pickle.tamperings or pickle.fault
        return bool(pickle.like_tensors) and (bool(is_irregular) or self._stored != len(pickle.like_tensors))

    def _read_entry(self, machine: Machine) -> bool:
        """Read a name and a like tensor. False if what follows is left to the usual handlers."""
        data, memo, start = machine.data, machine.memo, machine.position + _LENGTH.size
        stop = start + _LENGTH.unpack_from(data, machine.position)[0]
        match = self._entry.match(data, stop)
        # In a memo that is only appended to, the same opcodes get the same nodes.
        if match is None or machine.is_memo_irregular:
            return False
        groups = match.groups(b"")
        key_length, digits = _key(groups)
        indices = b"".join(_memo_indices(groups))
        count = len(indices) // _LENGTH.size
        if key_length[0] != len(digits) or indices != _PACKERS[count](*range(len(memo), len(memo) + count)):
            return False
        kind = _kind(groups)
        model = self._models.get(kind) or self._new_model(kind, machine.result.calls)
        is_near_a_limit = (
            machine.nodes_left < _NODES_OF_A_TENSOR or len(machine.marked) + _MARKS_OF_A_TENSOR > machine.deepest
        )
        if model is None or is_near_a_limit:
            return False
        name, tensor = str(data[start:stop], "utf-8", "surrogatepass"), LikeTensor(model, digits.decode())
        machine.stack += name, tensor
        machine.result.like_tensors.append(tensor)
        assert type(memo) is list
        memo += name, tensor.key
        memo += (tensor,) * (count - 2)  # It stands in for its parts, so that fetching one is noticed.
        machine.nodes_left -= _NODES_OF_A_TENSOR
        machine.position = match.end()
        return True

    def _new_model(self, kind: tuple[bytes, ...], calls: list[Call]) -> Call | None:
        """The call that made the first tensor of a kind. None if this is the first, or that was no plain tensor."""
        if kind not in self._first_calls:
            if len(self._first_calls) < _MOST_KINDS:
                self._first_calls[kind] = len(calls) + 1  # The usual handlers will now call the hooks, and then it.
            return None
        call = calls[self._first_calls[kind]]
        callees = call.callee, call.args[5].callee
        if any(type(callee) is not Global for callee in callees) or callees != (PLAIN_TENSOR, PLAIN_HOOKS):
            return None
        if call.args[0].value[0] != "storage":
            return None
        self._models[kind] = call
        return call
