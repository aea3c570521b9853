"""Tells whether a file is a pickle. Protocols 0 and 1 have no magic number, so its opcodes are followed.

Strings are jumped over and not read: to a parser, any text that starts with a T announces a gigabyte.
"""

import pickle as op
from collections.abc import Callable
from enum import IntEnum

from ckpt_doctor.core.patterns import regex


class Likeness(IntEnum):
    NO = 0
    MAYBE = 1
    """A parse will tell. A list of words can get this far."""
    SURE = 2
    """It names a global and reaches its end, or has more opcodes than chance gives."""


def _each(value: int, *opcodes: bytes) -> dict[int, int]:
    return dict.fromkeys(b"".join(opcodes), value)


_PLAIN_VALUES = b"".join(
    (op.MARK, op.NONE, op.NEWTRUE, op.NEWFALSE, op.EMPTY_TUPLE, op.EMPTY_LIST, op.EMPTY_DICT, op.EMPTY_SET)
)
_CALLS = op.REDUCE + op.NEWOBJ + op.NEWOBJ_EX + op.OBJ + op.INST
_IMPORTS = op.GLOBAL + op.INST + op.STACK_GLOBAL
_VALUE_SIZES = {
    **_each(0, _PLAIN_VALUES),
    **_each(1, op.PROTO, op.BININT1, op.EXT1),
    **_each(2, op.BININT2, op.EXT2),
    **_each(4, op.BININT, op.EXT4),
    **_each(8, op.BINFLOAT, op.FRAME),
}
ARGUMENT_SIZES = {
    **_VALUE_SIZES,
    **_each(0, op.STOP, op.POP, op.POP_MARK, op.DUP, op.MEMOIZE, op.NEXT_BUFFER, op.READONLY_BUFFER, op.BINPERSID),
    **_each(0, op.TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3, op.LIST, op.DICT, op.FROZENSET, op.STACK_GLOBAL),
    **_each(0, op.APPEND, op.APPENDS, op.ADDITEMS, op.SETITEM, op.SETITEMS, op.BUILD),
    **_each(0, op.REDUCE, op.NEWOBJ, op.NEWOBJ_EX, op.OBJ),
    **_each(1, op.BINPUT, op.BINGET),
    **_each(4, op.LONG_BINPUT, op.LONG_BINGET),
}
LENGTH_SIZES = {
    **_each(1, op.LONG1, op.SHORT_BINSTRING, op.SHORT_BINUNICODE, op.SHORT_BINBYTES),
    **_each(4, op.LONG4, op.BINSTRING, op.BINUNICODE, op.BINBYTES),
    **_each(8, op.BINUNICODE8, op.BINBYTES8, op.BYTEARRAY8),
}
_TEXT_VALUES = op.INT + op.LONG + op.FLOAT + op.STRING + op.UNICODE + op.PERSID
LINE_COUNTS = {**_each(1, _TEXT_VALUES, op.PUT, op.GET), **_each(2, op.GLOBAL, op.INST)}

FIRST_OPCODES = frozenset([*_VALUE_SIZES, *LENGTH_SIZES, *_TEXT_VALUES, *op.GLOBAL])
"""Those that need nothing on the stack."""
_NO_ARGUMENT = regex(
    rb"[ILpg](?![^\S\n]*[-+0-9\0])|F(?![^\S\n]*(?i:[-+.0-9\0]|inf|nan))|S[^'\"]"
    rb"|[ci][^\n]*[ ,;:][^\n]*\n[^\n]*[ ,;:]"
)
"""How prose starts that has the letter of an opcode first."""
_CAPTION = regex(rb"[ -~]{4,}\r?\n?")
"""One line of ASCII. It cannot name a global, which takes two lines or a byte above 127."""
_MOST_OPCODES = 200
_LONGEST_HEADER = 9
_WINDOW = 1 << 12


def is_surely_no_pickle(head: bytes, *, is_whole: bool) -> bool:
    """Whether the first bytes of a file show that, with no further read. `is_whole` if they are all of it."""
    if not head or head[0] not in FIRST_OPCODES:
        return True
    if is_whole and _CAPTION.fullmatch(head):
        return True

    def peek(offset: int, length: int) -> bytes:
        if not is_whole:
            raise EOFError
        return head[offset : offset + length]

    try:
        return not skim(peek, head)
    except EOFError:
        return False


def skim(peek: Callable[[int, int], bytes], head: bytes, start: int = 0) -> Likeness:
    """How much the bytes from `start` on are like a pickle. `head` is the first of them, `peek` gives more."""
    if not head or head[0] not in FIRST_OPCODES:
        return Likeness.NO
    held, held_from, position = head, start, start
    imports = calls = False
    for _ in range(_MOST_OPCODES):
        if position + _LONGEST_HEADER > held_from + len(held):
            held, held_from = peek(position, _WINDOW), position
        at = position - held_from
        if at >= len(held) or _NO_ARGUMENT.match(held, at):
            break
        opcode = held[at]
        position += 1
        if opcode in ARGUMENT_SIZES:
            position += ARGUMENT_SIZES[opcode]
        elif opcode in LENGTH_SIZES:
            size = LENGTH_SIZES[opcode]
            position += size + int.from_bytes(held[at + 1 : at + 1 + size], "little")
        elif opcode in LINE_COUNTS:
            for _ in range(LINE_COUNTS[opcode]):
                while (end := held.find(b"\n", position - held_from)) < 0:
                    position = held_from = held_from + len(held)
                    if not (held := peek(position, 16 * _WINDOW)):
                        return Likeness.MAYBE if imports else Likeness.NO
                position = held_from + end + 1
        else:
            break
        imports, calls = imports or opcode in _IMPORTS, calls or opcode in _CALLS
        if opcode == op.STOP[0]:
            is_last = not peek(position, 1)
            if imports and (calls or is_last):
                return Likeness.SURE
            if is_last:
                return Likeness.MAYBE
    else:
        return Likeness.SURE
    return Likeness.MAYBE if imports else Likeness.NO
