"""A tree of values cut down for reading: plain JSON, with tensors described and secrets redacted."""

import math
from itertools import islice
from typing import Any

from ckpt_doctor.analyzer.checks.secrets import is_secret
from ckpt_doctor.analyzer.sanitizer import REDACTED, simplified
from ckpt_doctor.analyzer.show.inventory import dtype_label
from ckpt_doctor.core.tensors.recipes import AnyTensor, SpecialTensor, Tensor
from ckpt_doctor.core.tensors.sampling import peek
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.tree import Array, Value, key_text

CLASS = "__class__"
_DEEPEST = 50
_MOST_VALUES, _MOST_VALUES_IN_BRIEF = 1_000_000, 5_000
_NAMED_IN_BRIEF, _NUMBERED_IN_BRIEF, _TEXT_IN_BRIEF = 250, 8, 200
_LARGEST_SPELLED_OUT = 8


class Description(str):
    """Our words in place of a value, as opposed to text from the file."""

    __slots__ = ()


def outline(name: str, root: Value, path: str, depth: int | None) -> Any:
    """Describe a tree. With a depth it is brief: deeper values are counted, and long lists and texts cut."""
    return _Outliner(path, is_brief=depth is not None).visit(name, root, _DEEPEST if depth is None else depth)


class _Outliner:
    def __init__(self, path: str, is_brief: bool) -> None:
        self._path, self._is_brief = path, is_brief
        # Shared references can double at every level, so even a whole outline ends somewhere.
        self._room = _MOST_VALUES_IN_BRIEF if is_brief else _MOST_VALUES
        self._enclosing: set[int] = set()

    def visit(self, name: str, original: Value, depth: int) -> Any:
        self._room -= 1 + len(self._enclosing) + len(name) // 100  # Deep values cost more: they are indented.
        if isinstance(original, (Tensor, SpecialTensor, Array)):
            return self._numbers(original)
        if id(original) in self._enclosing:
            return Description("<cycle>")
        value = simplified(original)
        if not isinstance(value, (dict, list, tuple)):
            return self._scalar(name, value)
        if value and (self._room <= 0 or (depth <= 0 and not _is_short_row(value))):
            return _counted(value)
        self._enclosing.add(id(original))
        members = self._mapping(value, depth) if isinstance(value, dict) else self._sequence(value, depth)
        self._enclosing.remove(id(original))
        return members

    def _most(self, are_numbered: bool) -> int:
        """How many members of one container are shown."""
        if not self._is_brief:
            return self._room
        return min(self._room, _NUMBERED_IN_BRIEF if are_numbered else _NAMED_IN_BRIEF)

    def _mapping(self, value: dict[Value, Value], depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        are_numbered = isinstance(next(iter(value), None), int)
        for key, member in islice(value.items(), self._most(are_numbered)):
            name = key_text(simplified(key))[:1000]
            label = f"{REDACTED} ({len(members)})" if is_secret(None, name) else name
            if label in members:
                label = f"{label} ({len(members)})"
            members[label] = self.visit(name, member, depth - 1)
            if self._room <= 0:
                break
        if len(members) < len(value):
            members["..."] = Description(f"<{len(value) - len(members):,} more>")
        return members

    def _sequence(self, value: list[Value] | tuple[Value, ...], depth: int) -> list[Any]:
        members = []
        for member in value[: self._most(are_numbered=True)]:
            if self._room <= 0:
                break
            members.append(self.visit("", member, depth - 1))
        if len(members) < len(value):
            members.append(Description(f"<{len(value) - len(members):,} more>"))
        return members

    def _numbers(self, value: AnyTensor | Array) -> Any:
        """Describe a tensor. A short one that the key names is spelled out, and so is any single local number."""
        if isinstance(value, Array):
            if (converted := value.as_tensor(self._path)) is None:
                return Description(f"<numpy {value.descr} {list(value.shape)}>")
            value = converted
        if isinstance(value, Tensor) and len(value.shape) <= 1 and 0 < value.numel <= _LARGEST_SPELLED_OUT:
            is_at_hand = value.numel == 1 and not any(piece.storage.source.is_remote for piece in value.pieces)
            if (is_at_hand or not self._enclosing) and (numbers := peek(value, 0, value.numel)):
                return list(map(_number, numbers)) if value.shape else _number(numbers[0])
        return Description(f"<{dtype_label(value)} {list(value.shape)}>")

    def _scalar(self, name: str, value: Value) -> Any:
        if isinstance(value, str):
            self._room -= len(value) // 100
            if is_secret(name, value):
                return Description(REDACTED)
            return f"{value[:_TEXT_IN_BRIEF]}..." if self._is_brief and len(value) > _TEXT_IN_BRIEF else str(value)
        if isinstance(value, int) and value.bit_length() > 256:
            return Description(f"<integer of {value.bit_length():,} bits>")
        return _number(value)


def _number(value: Any) -> Any:
    return Description(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_short_row(value: Any) -> bool:
    is_short = not isinstance(value, dict) and len(value) <= _LARGEST_SPELLED_OUT
    return is_short and all(isinstance(member, (int, float)) for member in value)


def _counted(value: Any) -> Description:
    if isinstance(value, dict) and isinstance(name := value.get(CLASS), str):
        return Description(f"<{name[:_TEXT_IN_BRIEF]}>")
    return Description(f"<{counted(len(value), 'key' if isinstance(value, dict) else 'item')}>")
