"""A table-driven opcode machine for pickle protocols 0 to 5. It imports and calls nothing."""

import codecs
import pickle as op
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, error
from ckpt_doctor.core.help import COPY_AGAIN
from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.pickles.nodes import Call, Global, Mapping, Node, PersistentId, Pickle, Python2Text, Set, Tampering

_MEMOIZE = op.MEMOIZE[0]


def read_pickle(data: bytes, path: str, start: int = 0, dialect: "dict[bytes, _Handler] | None" = None) -> Pickle:
    """Parse one pickle. Bad input never raises: the result has a `fault`, and all that happened before it.

    A `dialect` has handlers that replace the usual ones.
    """
    machine = Machine(data, path, start)
    result = machine.result
    try:
        with collector_paused():
            machine.run(_by_byte(HANDLERS | dialect) if dialect else _HANDLER_BY_BYTE)
    except _Stop:
        pass
    except CheckpointError as failure:
        result.fault = failure.finding
    except (_RanOut, struct.error):
        message = f"the pickle breaks off after {len(data) - start:,} bytes"
        result.fault = error(Code.TRUNCATED, path, message, COPY_AGAIN)
    except (IndexError, KeyError, ValueError, OverflowError) as failure:
        reasons: dict[type, str] = dict.fromkeys((IndexError, KeyError), "it refers to a value that it does not have")
        reason = reasons.get(type(failure), str(failure)[:200])
        result.fault = corrupt(path, f"the pickle is malformed near its byte {machine.position:,}: {reason}").finding
        is_no_opcode = any(_HANDLER_BY_BYTE[byte] is _unknown for byte in result.opcodes)
        result.may_go_on = type(failure) not in reasons and not is_no_opcode
    result.end = machine.position
    return result


class _Stop(Exception):
    pass


class _RanOut(Exception):
    pass


class _SparseMemo(dict[int, Node]):
    """A memo whose numbers have gaps. Nearly every other is a list, which takes a tenth of the memory."""

    def append(self, node: Node) -> None:
        self[len(self)] = node


class Machine:
    __slots__ = (
        "data",
        "deepest",
        "earned_opcodes",
        "is_memo_irregular",
        "marked",
        "memo",
        "nodes_left",
        "path",
        "position",
        "result",
        "stack",
    )

    def __init__(self, data: bytes, path: str, start: int) -> None:
        self.data, self.path, self.position = data, path, start
        self.stack: list[Node] = []
        self.marked: list[list[Node]] = []
        self.memo: list[Node] | _SparseMemo = []
        self.is_memo_irregular = False
        """Whether anything was put into it but at its end."""
        self.earned_opcodes = 0
        """How many a dialect allows beyond the limit."""
        self.nodes_left, self.deepest = limit("nodes"), limit("depth")
        self.result = Pickle()

    def run(self, handlers: "list[_Handler]") -> None:
        data, size, saw = self.data, len(self.data), self.result.opcodes.add
        allowed = limit("opcodes")
        while allowed:
            for _ in repeat(None, min(allowed, sys.maxsize)):
                position = self.position
                if position >= size:
                    raise _RanOut
                opcode = data[position]
                self.position = position + 1
                saw(opcode)
                if opcode == _MEMOIZE:  # A third of all opcodes from protocol 4 on.
                    self.memo.append(self.stack[-1])
                else:
                    handlers[opcode](self)
            allowed, self.earned_opcodes = self.earned_opcodes, 0
        raise over_limit("opcodes", self.path, "the pickle has too many opcodes")

    def read_nested(self) -> Node:
        """Parse a whole pickle that interrupts this one, and give its root. What it does counts as done by this one."""
        outer, start = (self.stack, self.marked, self.memo), self.position
        self.stack, self.marked, self.memo = [], [], []
        with suppress(_Stop):
            self.run(_HANDLER_BY_BYTE)
        self.stack, self.marked, self.memo = outer
        self.nodes_left -= (self.position - start) // 4  # Or many of them would multiply the limit on opcodes.
        root, self.result.root = self.result.root, None
        return root

    def take(self, length: int) -> bytes:
        start = self.position
        if length < 0:
            raise ValueError("a negative length")
        if start + length > len(self.data):
            raise _RanOut
        self.position = start + length
        return self.data[start : start + length]

    def line(self) -> bytes:
        end = self.data.find(b"\n", self.position)
        if end < 0:
            raise _RanOut
        return self.take(end + 1 - self.position)[:-1]

    def push_node(self, node: Node) -> None:
        self.nodes_left -= 1
        if self.nodes_left < 0:
            raise over_limit("nodes", self.path, "the pickle builds too many objects")
        self.stack.append(node)

    def remember(self, index: int) -> None:
        """Put the top of the stack into the memo."""
        self.is_memo_irregular |= index != len(self.memo)
        if type(self.memo) is list and index > len(self.memo):
            self.memo = _SparseMemo(enumerate(self.memo))
        if index == len(self.memo):
            self.memo.append(self.stack[-1])
        else:
            self.memo[index] = self.stack[-1]

    def pop_marked(self) -> list[Node]:
        values, self.stack = self.stack, self.marked.pop()
        return values

    def pop_last(self, count: int) -> list[Node]:
        values = self.stack[-count:]
        if len(values) < count:
            raise IndexError
        del self.stack[-count:]
        return values


_Handler = Callable[[Machine], object]


def _number(layout: str) -> Callable[[Machine], Node]:
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def read(machine: Machine) -> Node:
        (number,) = unpack(machine.data, machine.position)
        machine.position += size
        return number

    return read


_u1, _u2, _u4, _u8, _i4 = map(_number, ("B", "<H", "<I", "<Q", "<i"))


def _push(layout: str) -> _Handler:
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def push(m: Machine) -> None:
        m.stack.append(unpack(m.data, m.position)[0])
        m.position += size

    return push


def _sized(length: Callable[[Machine], int], decode: Callable[[bytes], Node]) -> _Handler:
    return lambda m: m.stack.append(decode(m.take(length(m))))


def _utf8(data: bytes) -> str:
    return str(data, "utf-8", "surrogatepass")


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _decimal(text: bytes) -> int:
    if len(text) > 4300:  # Python's own bound: parsing takes quadratic time.
        raise ValueError("a number of more than 4,300 digits")
    return int(text, 0)


def _int(m: Machine) -> None:
    text = m.line()
    m.stack.append(text == b"01" if text in (b"00", b"01") else _decimal(text))


def _python2_text(m: Machine, data: bytes) -> None:
    try:
        m.stack.append(Python2Text(data, "utf-8"))
    except UnicodeDecodeError:
        m.result.has_binary_python2_text = True
        m.stack.append(data)


def _string(m: Machine) -> None:
    text = m.line()
    if len(text) < 2 or text[0] != text[-1] or text[0] not in b"'\"":
        raise ValueError("a string without quotes")
    _python2_text(m, codecs.escape_decode(text[1:-1])[0])


def _proto(m: Machine) -> None:
    m.result.protocol = _u1(m)


def _stop(m: Machine) -> None:
    m.result.root = m.stack.pop()
    raise _Stop


def _mark(m: Machine) -> None:
    m.marked.append(m.stack)
    m.stack = []
    if len(m.marked) > m.deepest:
        raise over_limit("depth", m.path, "values are nested too deeply")


def _put(layout: str) -> _Handler:
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def put(m: Machine) -> None:
        (index,) = unpack(m.data, m.position)
        if index == len(m.memo):
            m.memo.append(m.stack[-1])
        else:
            m.remember(index)
        m.position += size

    return put


def _get(layout: str) -> _Handler:
    unpack, size = struct.Struct(layout).unpack_from, struct.calcsize(layout)

    def get(m: Machine) -> None:
        m.stack.append(m.memo[unpack(m.data, m.position)[0]])
        m.position += size

    return get


def _text_index(m: Machine) -> int:
    index = _decimal(m.line())
    if not 0 <= index < 1 << 32:
        raise ValueError("a memo index out of range")
    return index


def _find(m: Machine, module: Node, name: Node) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("the name of a global is computed")
    key = str(module), str(name)
    return m.result.globals.get(key) or m.result.globals.setdefault(key, Global(*key))


def _named(m: Machine) -> Global:
    return _find(m, m.line().decode(), m.line().decode())


def _call(m: Machine, opcode: str, callee: Node, args: Node, kwargs: Node = None) -> None:
    call = Call(opcode, callee, args, kwargs)
    m.result.calls.append(call)
    m.push_node(call)


def _reduce(m: Machine) -> None:
    args = m.stack.pop()
    _call(m, "REDUCE", m.stack.pop(), args)


def _obj(m: Machine) -> None:
    values = m.pop_marked()
    _call(m, "OBJ", values[0], tuple(values[1:]))


def _persistent(m: Machine, value: Node) -> None:
    node = PersistentId(value)
    m.result.persistent_ids.append(node)
    m.push_node(node)


def _paired(entries: list[Node]) -> list[Node]:
    if len(entries) % 2:
        raise ValueError("a key without a value")
    return entries


def _fill(m: Machine, opcode: str, part: str, values: list[Node]) -> None:
    target = m.stack[-1]
    if type(target) is Call:
        if getattr(target, part) is None:
            setattr(target, part, [])
        getattr(target, part).extend(values)
    elif opcode == "APPEND" and type(target) is list:
        target.extend(values)
    elif opcode == "SETITEM" and type(target) is Mapping:
        target.entries.extend(values)
    elif opcode == "ADDITEMS" and type(target) is Set and not target.frozen:
        target.elements.extend(values)
    else:
        m.result.tamperings.append(Tampering(opcode, target, values))


def _unknown(m: Machine) -> None:
    raise ValueError(f"{m.data[m.position - 1]} is no opcode")


def _out_of_band(m: Machine) -> None:
    raise ValueError("it needs a buffer that is not in the file")


HANDLERS: dict[bytes, _Handler] = {
    op.PROTO: _proto,
    op.FRAME: _u8,
    op.STOP: _stop,
    op.MARK: _mark,
    op.POP: lambda m: m.stack.pop() if m.stack else m.pop_marked(),
    op.POP_MARK: Machine.pop_marked,
    op.DUP: lambda m: m.stack.append(m.stack[-1]),
    op.NONE: lambda m: m.stack.append(None),
    op.NEWTRUE: lambda m: m.stack.append(True),
    op.NEWFALSE: lambda m: m.stack.append(False),
    op.INT: _int,
    op.BININT: _push("<i"),
    op.BININT1: _push("B"),
    op.BININT2: _push("<H"),
    op.LONG: lambda m: m.stack.append(_decimal(m.line().removesuffix(b"L"))),
    op.LONG1: _sized(_u1, _long),
    op.LONG4: _sized(_i4, _long),
    op.FLOAT: lambda m: m.stack.append(float(m.line())),
    op.BINFLOAT: _push(">d"),
    op.STRING: _string,
    op.BINSTRING: lambda m: _python2_text(m, m.take(_i4(m))),
    op.SHORT_BINSTRING: lambda m: _python2_text(m, m.take(_u1(m))),
    op.UNICODE: lambda m: m.stack.append(m.line().decode("raw-unicode-escape")),
    op.SHORT_BINUNICODE: _sized(_u1, _utf8),
    op.BINUNICODE: _sized(_u4, _utf8),
    op.BINUNICODE8: _sized(_u8, _utf8),
    op.SHORT_BINBYTES: _sized(_u1, bytes),
    op.BINBYTES: _sized(_u4, bytes),
    op.BINBYTES8: _sized(_u8, bytes),
    op.BYTEARRAY8: _sized(_u8, bytearray),
    op.NEXT_BUFFER: _out_of_band,
    op.READONLY_BUFFER: lambda m: m.stack[-1],
    op.EMPTY_TUPLE: lambda m: m.stack.append(()),
    op.TUPLE: lambda m: m.push_node(tuple(m.pop_marked())),
    op.TUPLE1: lambda m: m.push_node((m.stack.pop(),)),
    op.TUPLE2: lambda m: m.push_node((m.stack.pop(-2), m.stack.pop())),
    op.TUPLE3: lambda m: m.push_node(tuple(m.pop_last(3))),
    op.EMPTY_LIST: lambda m: m.push_node([]),
    op.LIST: lambda m: m.push_node(m.pop_marked()),
    op.EMPTY_DICT: lambda m: m.push_node(Mapping([])),
    op.DICT: lambda m: m.push_node(Mapping(_paired(m.pop_marked()))),
    op.EMPTY_SET: lambda m: m.push_node(Set([])),
    op.FROZENSET: lambda m: m.push_node(Set(m.pop_marked(), frozen=True)),
    op.APPEND: lambda m: _fill(m, "APPEND", "elements", m.pop_last(1)),
    op.APPENDS: lambda m: _fill(m, "APPEND", "elements", m.pop_marked()),
    op.ADDITEMS: lambda m: _fill(m, "ADDITEMS", "elements", m.pop_marked()),
    op.SETITEM: lambda m: _fill(m, "SETITEM", "entries", m.pop_last(2)),
    op.SETITEMS: lambda m: _fill(m, "SETITEM", "entries", _paired(m.pop_marked())),
    op.BUILD: lambda m: _fill(m, "BUILD", "states", m.pop_last(1)),
    op.PUT: lambda m: m.remember(_text_index(m)),
    op.BINPUT: _put("B"),
    op.LONG_BINPUT: _put("<I"),
    op.MEMOIZE: lambda m: m.memo.append(m.stack[-1]),
    op.GET: lambda m: m.stack.append(m.memo[_text_index(m)]),
    op.BINGET: _get("B"),
    op.LONG_BINGET: _get("<I"),
    op.GLOBAL: lambda m: m.stack.append(_named(m)),
    op.STACK_GLOBAL: lambda m: m.stack.append(_find(m, *m.pop_last(2))),
    # Only the writer's copyreg knows which global an extension code stands for.
    op.EXT1: lambda m: m.stack.append(_find(m, "<extension>", str(_u1(m)))),
    op.EXT2: lambda m: m.stack.append(_find(m, "<extension>", str(_u2(m)))),
    op.EXT4: lambda m: m.stack.append(_find(m, "<extension>", str(_i4(m)))),
    op.REDUCE: _reduce,
    op.NEWOBJ: lambda m: _call(m, "NEWOBJ", *m.pop_last(2)),
    op.NEWOBJ_EX: lambda m: _call(m, "NEWOBJ_EX", *m.pop_last(3)),
    op.INST: lambda m: _call(m, "INST", _named(m), tuple(m.pop_marked())),
    op.OBJ: _obj,
    op.PERSID: lambda m: _persistent(m, m.line().decode("ascii")),
    op.BINPERSID: lambda m: _persistent(m, m.stack.pop()),
}


def _by_byte(handlers: dict[bytes, _Handler]) -> list[_Handler]:
    return [handlers.get(bytes([byte]), _unknown) for byte in range(256)]


_HANDLER_BY_BYTE = _by_byte(HANDLERS)
