"""The values of a pickled OmegaConf config, with plain references such as `${model.width}` followed.

A resolver such as `${oc.env:HOME}` is code, and is never run.
"""

import re

from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.values.descent import Allowance
from ckpt_doctor.core.values.tree import Instance, Value

_REFERENCE = regex(r"\$\{ *(?P<dots>\.*)(?P<path>[^\s\\{}():'\"$]+) *\}")
"""One with no other inside it."""
_KEY = regex(r"[^.\[\]]+")
_DEEPEST = 50
_TYPED_NODES: dict[str, type] = {"StringNode": str, "IntegerNode": int, "FloatNode": float}


class UnresolvedError(Exception):
    """The text needs a resolver, or refers to nothing, or to itself."""


def is_node(value: Value) -> bool:
    if not isinstance(value, Instance) or not value.name.startswith("omegaconf."):
        return False
    return "_content" in value.fields or "_val" in value.fields


def content_of(node: Instance) -> Value:
    """What a node holds as it was written: a dict or list of nodes, or one value."""
    return node.fields.get("_content", node.fields.get("_val"))


def is_interpolation(node: Instance) -> bool:
    content = content_of(node)
    return isinstance(content, str) and "${" in content


def resolve(node: Instance, allowance: Allowance, depth: int = 0) -> Value:
    """The value that a node stands for, or the node of the dict or list that it refers to."""
    text = content_of(node)
    if not is_interpolation(node):
        return node if isinstance(text, (dict, list)) else text
    allowance.spend()
    if depth == _DEEPEST or "\\$" in text:
        raise UnresolvedError
    for _ in range(_DEEPEST):  # Each round resolves the innermost references, as in ${sizes.${name}}.
        if whole := _REFERENCE.fullmatch(text):
            return _as_typed(node, _follow(node, whole, allowance, depth))
        text, count = _REFERENCE.subn(lambda match: _as_text(_follow(node, match, allowance, depth), allowance), text)
        if "${" not in text:
            return _as_typed(node, text)
        if not count:
            break
    raise UnresolvedError


def _follow(node: Instance, reference: re.Match[str], allowance: Allowance, depth: int) -> Value:
    """The value of a reference. It starts at the root, or as many levels above the node as it has leading dots."""
    above = _ancestors(node)
    levels = len(reference["dots"]) or len(above)
    if not 0 < levels <= len(above):
        raise UnresolvedError
    value = above[levels - 1]
    for key in _KEY.findall(reference["path"]):
        value = resolve(_child(value, key), allowance, depth + 1)
    if any(value is each for each in above) or (isinstance(value, str) and (value == "???" or "${" in value)):
        raise UnresolvedError
    return value


def _ancestors(node: Value) -> list[Value]:
    above: list[Value] = []
    while is_node(parent := node.fields.get("_parent")):
        if len(above) == _DEEPEST:
            raise UnresolvedError
        above.append(parent)
        node = parent
    return above


def _child(container: Value, key: str) -> Instance:
    content = content_of(container) if is_node(container) else None
    index = int(key) if re.fullmatch("-?[0-9]{1,18}", key) else None
    child = None
    if isinstance(content, dict):
        child = content.get(key)
    elif isinstance(content, list) and index is not None and -len(content) <= index < len(content):
        child = content[index]
    if not (isinstance(child, Instance) and is_node(child)):
        raise UnresolvedError
    return child


def _as_text(value: Value, allowance: Allowance) -> str:
    if not (value is None or isinstance(value, (str, float)) or (isinstance(value, int) and value.bit_length() < 256)):
        raise UnresolvedError
    text = str(value)
    allowance.spend(len(text))
    return text


def _as_typed(node: Instance, value: Value) -> Value:
    """Convert a value as a field of a structured config does."""
    kind = _TYPED_NODES.get(node.name.rpartition(".")[2])
    if kind is None or value is None or type(value) is kind:
        return value
    if type(value) not in (str, int, float) or (kind is int and type(value) is float):
        raise UnresolvedError
    try:
        return kind(value)
    except (ValueError, OverflowError):
        raise UnresolvedError from None
