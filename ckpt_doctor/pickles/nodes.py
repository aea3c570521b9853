"""What a pickle would build, inert.

None, bool, int, float, str, bytes, bytearray, list and tuple stand for themselves. Nodes can be shared, cyclic and
deep, so never hash, compare or print a list or tuple of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt_doctor.core.findings import Finding

Node = Any


@dataclass(frozen=True, slots=True)
class Global:
    """A name that a pickle refers to, spelled as in the file and never imported."""

    # Kept apart: ("a.b", "c") and ("a", "b.c") print alike but are different lookups.
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


PLAIN_TENSOR = Global("torch._utils", "_rebuild_tensor_v2")
PLAIN_HOOKS = Global("collections", "OrderedDict")


class Python2Text(str):
    """A Python 2 byte string that is valid UTF-8. One that is not becomes bytes."""

    __slots__ = ()


class Call:
    """The result of calling `callee`, or its `__new__`, and all that was then put into it."""

    __slots__ = ("args", "callee", "elements", "entries", "kwargs", "opcode", "states")

    def __init__(self, opcode: str, callee: Node, args: Node, kwargs: Node = None) -> None:
        self.opcode = opcode  # REDUCE, NEWOBJ, NEWOBJ_EX, INST or OBJ
        self.callee = callee
        self.args = args  # A tuple, unless the pickle is forged.
        self.kwargs = kwargs
        # None until an opcode touches them, be it with nothing.
        self.states: list[Node] | None = None  # BUILD
        self.entries: list[Node] | None = None  # SETITEM(S), as key, value, key, value
        self.elements: list[Node] | None = None  # APPEND(S), ADDITEMS

    @property
    def is_filled(self) -> bool:
        return not (self.states is None and self.entries is None and self.elements is None)


class Record(Call):
    """An object whose state, in `entries`, is only numbers, text and sequences of integers. See `records.py`."""

    __slots__ = ()


class Mapping:
    """A dict, as key, value, key, value: hashing a deep tuple would crash the interpreter."""

    __slots__ = ("entries",)

    def __init__(self, entries: list[Node]) -> None:
        self.entries = entries


class Set:
    __slots__ = ("elements", "frozen")

    def __init__(self, elements: list[Node], frozen: bool = False) -> None:
        self.elements = elements
        self.frozen = frozen


class PersistentId:
    __slots__ = ("value",)

    def __init__(self, value: Node) -> None:
        self.value = value


class LikeTensor:
    """A dict's value that is made as the plain tensor `model` was, but from another storage. See `like_tensors.py`."""

    __slots__ = ("key", "model")

    def __init__(self, model: Call, key: str) -> None:
        self.model, self.key = model, key

    @property
    def storage_id(self) -> PersistentId:
        word, storage_class, _, device, length = self.model.args[0].value
        return PersistentId((word, storage_class, self.key, device, length))

    def as_call(self) -> Call:
        """The ordinary nodes that it stands for."""
        _, *view, hooks = self.model.args
        return Call("REDUCE", self.model.callee, (self.storage_id, *view, Call("REDUCE", hooks.callee, ())))


class Tampering(NamedTuple):
    """A BUILD, SETITEM, APPEND or ADDITEMS on something that no pickler fills that way, such as a class."""

    opcode: str
    target: Node
    values: list[Node]


@dataclass(eq=False, repr=False)
class Pickle:
    """One pickle and all that it did, also to values that it dropped, up to its end or to the fault."""

    root: Node = None
    end: int = 0
    protocol: int | None = None
    """As the last PROTO opcode declared it."""
    opcodes: set[int] = field(default_factory=set)
    globals: dict[tuple[str, str], Global] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    persistent_ids: list[PersistentId] = field(default_factory=list)
    like_tensors: list[LikeTensor] = field(default_factory=list)
    """Their calls and persistent ids are not among the others."""
    tamperings: list[Tampering] = field(default_factory=list)
    has_binary_python2_text: bool = False
    fault: Finding | None = None
    """Why it has no root: truncated, corrupt or over-limit."""
    may_go_on: bool = False
    """It is corrupt at an argument, which one of Python's unpicklers might read more leniently."""


def pairs(entries: list[Node]) -> Iterator[tuple[Node, Node]]:
    return zip(entries[::2], entries[1::2], strict=True)
