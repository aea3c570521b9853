"""Nodes to protocol 2 bytes.

Only opcodes that torch's restricted unpickler accepts are used, with two exceptions that have no other spelling:
LONG4 for an int of more than 255 bytes, and POP for a call that its own arguments refer to.
"""

import pickle as op
import struct
from collections.abc import Hashable, Iterable

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.values.descent import Descent, descend
from ckpt_doctor.pickles.nodes import Call, Global, LikeTensor, Mapping, Node, PersistentId, Set

_SMALL_TUPLES = (op.EMPTY_TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3)
_ENCODE = Global("_codecs", "encode")


def write_pickle(root: Node, path: str) -> bytes:
    """Pickle the nodes, with what is shared or cyclic staying so. `path` is for messages."""
    writer = _PickleWriter(path)
    descend(writer.each([root]), path)
    return bytes(writer.data + op.STOP)


def fits_long1(number: int) -> bool:
    return _long_size(number) < 256


def _long_size(number: int) -> int:
    return (~number if number < 0 else number).bit_length() // 8 + 1


class _PickleWriter:
    def __init__(self, path: str) -> None:
        self.data = bytearray(op.PROTO + b"\2")
        self._path = path
        # Each node is kept with its index, or the id of a short-lived one would be used again.
        self._memo: dict[Hashable, tuple[int, Node]] = {}
        self._begun: set[int] = set()

    def each(self, nodes: Iterable[Node]) -> Descent[None]:
        for node in nodes:
            if not self._at_once(node):
                yield self._visit(node)

    def _at_once(self, node: Node) -> bool:
        """Write a node if that takes no descent, and say whether it did."""
        kind = type(node)
        if node is None:
            self.data += op.NONE
        elif kind is bool:
            self.data += op.NEWTRUE if node else op.NEWFALSE
        elif kind is float:
            self.data += op.BINFLOAT + struct.pack(">d", node)
        elif kind is int and -(1 << 31) <= node < 1 << 31:
            self.data += op.BININT1 + bytes([node]) if 0 <= node < 256 else op.BININT + struct.pack("<i", node)
        elif _key(node) in self._memo:
            self._get(node)
        elif kind is int:
            size = _long_size(node)
            self.data += op.LONG1 + bytes([size]) if size < 256 else op.LONG4 + struct.pack("<i", size)
            self._put(node, node.to_bytes(size, "little", signed=True))
        elif isinstance(node, str):
            text = node.encode("utf-8", "surrogatepass")
            self._put(node, op.BINUNICODE + struct.pack("<I", len(text)) + text)
        elif kind is Global:
            if "\n" in str(node):
                raise self._unwritable("a name with a line break")
            self._put(node, op.GLOBAL + f"{node.module}\n{node.name}\n".encode("utf-8", "surrogatepass"))
        else:
            return False
        return True

    def _get(self, node: Node) -> None:
        index = self._memo[_key(node)][0]
        self.data += op.BINGET + bytes([index]) if index < 256 else op.LONG_BINGET + struct.pack("<I", index)

    def _put(self, node: Node, opcodes: bytes) -> None:
        """Finish making `node`, and remember it."""
        self.data += opcodes
        index = len(self._memo)
        if self._memo.setdefault(_key(node), (index, node))[0] == index:
            self.data += op.BINPUT + bytes([index]) if index < 256 else op.LONG_BINPUT + struct.pack("<I", index)

    def _visit(self, node: Node) -> Descent[None]:
        kind = type(node)
        if kind is list:
            self._put(node, op.EMPTY_LIST)
            yield from self._fill(node, op.APPENDS)
        elif kind is Mapping:
            self._put(node, op.EMPTY_DICT)
            yield from self._fill(node.entries, op.SETITEMS)
        elif kind is tuple:
            # One that is reached again from inside is written twice. The copies are equal, and need no POP.
            if len(node) > 3:
                self.data += op.MARK
            yield from self.each(node)
            self._put(node, op.TUPLE if len(node) > 3 else _SMALL_TUPLES[len(node)])
        elif kind is PersistentId:
            yield from self.each([node.value])
            self._put(node, op.BINPERSID)
        else:
            yield from self._call(node, node if kind is Call else _as_call(node))

    def _fill(self, nodes: list[Node] | None, opcode: bytes) -> Descent[None]:
        if nodes:
            self.data += op.MARK
            yield from self.each(nodes)
            self.data += opcode

    def _call(self, node: Node, call: Call) -> Descent[None]:
        if call.kwargs is not None:
            raise self._unwritable("an object made with keyword arguments")
        args = call.args
        if id(node) in self._begun and type(args) is tuple:
            # Reached from its own arguments, as a set is from a member: the list of members is still unfilled.
            args = tuple(list(arg) if type(arg) is list else arg for arg in args)
        self._begun.add(id(node))
        yield from self.each((call.callee, args))
        opcode = op.NEWOBJ if call.opcode == "NEWOBJ" else op.REDUCE
        if _key(node) in self._memo:
            self.data += opcode + op.POP
            self._get(node)
            return
        self._put(node, opcode)
        yield from self._fill(call.elements, op.APPENDS)
        yield from self._fill(call.entries, op.SETITEMS)
        for state in call.states or ():
            yield from self.each([state])
            self.data += op.BUILD

    def _unwritable(self, what: str) -> Exception:
        message = f"the pickle holds {what}, which protocol 2 cannot spell"
        return refusal(Code.UNSUPPORTED_LAYOUT, self._path, message, "save the file again with torch.save")


def _key(node: Node) -> Hashable:
    # Text goes by value, so that the bytes do not depend on which strings Python happened to intern.
    return node if isinstance(node, (str, Global)) else id(node)


def _as_call(node: bytes | bytearray | Set | LikeTensor) -> Call:
    """Spell as a call what later protocols have opcodes for, and what was read as less than a call."""
    if isinstance(node, LikeTensor):
        return node.as_call()
    if isinstance(node, Set):
        return Call("REDUCE", Global("builtins", "frozenset" if node.frozen else "set"), (node.elements,))
    if isinstance(node, bytearray):
        return Call("REDUCE", Global("builtins", "bytearray"), (bytes(node),))
    return Call("REDUCE", _ENCODE, (node.decode("latin-1"), "latin1"))
