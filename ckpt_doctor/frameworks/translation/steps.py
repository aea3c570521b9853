"""What a rule can do to the tensors that it matches. Each step works on recipes, and reads no data.

A step takes columns and gives columns. There is a column for each pattern of the rule at the start, and one for each
of its new names at the end. A column holds one tensor, or several if its name has a `*` for their numbers.
Shapes that do not fit raise `ValueError`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_doctor.core.tensors.operations import concatenate, narrow, permute, reshape, unbind, zeros
from ckpt_doctor.core.tensors.recipes import Tensor

Columns = list[list[Tensor]]
Config = Mapping[str, Any]
_MOST_PARTS = 1 << 16


@dataclass(frozen=True)
class Context:
    """What a step may ask about the rule and the model."""

    names: Sequence[str]
    """Those of the tensors that the rule matched."""
    outputs: int
    """How many new names the rule has."""
    config: Config

    def size(self, field: str, part: str | None = "text_config") -> int:
        """A number from the config of one part of the model, or from the whole config if it has no such part."""
        inner = self.config.get(part) if part else None
        size = (inner if isinstance(inner, dict) else self.config).get(field)
        if type(size) is not int or size < 1:
            raise ValueError(f"the config does not give {field}")
        return size


def _keep(columns: Columns, context: Context) -> Columns:
    return columns


def _split(columns: Columns, context: Context, axis: int) -> Columns:
    """Cut each tensor into equal parts, one for each new name."""
    tensors = [tensor for column in columns for tensor in column]
    lengths = [_share(tensor, axis, context.outputs) for tensor in tensors]
    return [
        [narrow(tensor, axis, index * length, length) for tensor, length in zip(tensors, lengths, strict=True)]
        for index in range(context.outputs)
    ]


def _shard(columns: Columns, context: Context, axis: int, count: str) -> Columns:
    """Cut a tensor into as many numbered parts as the config's field `count` says. The last may be shorter."""
    [[tensor]] = columns
    size = _size(tensor, axis)
    length = max(1, -(-size // min(context.size(count), _MOST_PARTS)))
    return [[narrow(tensor, axis, start, min(length, size - start)) for start in range(0, size, length)]]


def _join(columns: Columns, context: Context, axis: int) -> Columns:
    return [[concatenate([tensor for column in columns for tensor in column], axis)]]


def _unstack(columns: Columns, context: Context, axis: int) -> Columns:
    """Make a numbered tensor of each index of an axis, such as that of the experts."""
    return [[part for tensor in column for part in _unstacked(tensor, axis)] for column in columns]


def _unstacked(tensor: Tensor, axis: int) -> list[Tensor]:
    count = _size(tensor, axis)
    if not 0 < count <= _MOST_PARTS or len(tensor.shape) < 2:
        raise ValueError(f"{list(tensor.shape)} is no stack of tensors")
    return unbind(tensor, axis)


def _transpose(columns: Columns, context: Context, axes: Sequence[int]) -> Columns:
    return [[_swapped(tensor, *axes) for tensor in column] for column in columns]


def _interleave(columns: Columns, context: Context, axis: int) -> Columns:
    """Alternate the indices of an axis's first half with those of its second."""
    return [[_interleaved(tensor, axis, 1) for tensor in column] for column in columns]


def _interleave_heads(columns: Columns, context: Context, part: str | None, only: Sequence[str] | None) -> Columns:
    """Bring each attention head's rows from transformers' rotary order into pairs. `only` has parts of names."""
    heads = context.size("num_attention_heads", part)
    result = []
    for name, [tensor] in zip(context.names, columns, strict=True):
        is_rotated = only is None or any(word in name for word in only)
        result.append([_interleaved(tensor, 0, heads) if is_rotated else tensor])
    return result


def _interleaved(tensor: Tensor, axis: int, blocks: int) -> Tensor:
    half = _share(tensor, axis, 2 * blocks)
    halves = reshape(tensor, (*tensor.shape[:axis], blocks, 2, half, *tensor.shape[axis + 1 :]))
    return reshape(_swapped(halves, axis + 1, axis + 2), tensor.shape)


def _halve_heads(columns: Columns, context: Context, heads: str) -> Columns:
    """Bring each head's rows from pairs into transformers' rotary order. The config's field `heads` counts them."""
    return [[in_halves(tensor, 0, context.size(heads)) for tensor in column] for column in columns]


def in_halves(tensor: Tensor, axis: int, blocks: int) -> Tensor:
    """In each block of an axis, put the even indices before the odd ones."""
    half = _share(tensor, axis, 2 * blocks)
    pairs = reshape(tensor, (*tensor.shape[:axis], blocks, half, 2, *tensor.shape[axis + 1 :]))
    return reshape(_swapped(pairs, axis + 1, axis + 2), tensor.shape)


def _split_qkv(columns: Columns, context: Context) -> Columns:
    """Give the queries, keys and values. The rows lie in blocks: each key-value head's queries, key and value."""
    [[tensor]] = columns
    heads, groups, head = (context.size(field) for field in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    queries = heads // groups * head
    block = queries + 2 * head
    if _size(tensor, 0) != groups * block:
        sizes = f"{heads} heads and {groups} key-value heads of size {head}"
        raise ValueError(f"it has {tensor.shape[0]:,} rows, but the config's {sizes} take {groups * block:,}")
    return [
        [concatenate([narrow(tensor, 0, group * block + start, length) for group in range(groups)])]
        for start, length in ((0, queries), (queries, head), (queries + head, head))
    ]


def _unbind(columns: Columns, context: Context, axis: int) -> Columns:
    """Give each new name one index of an axis, and drop that axis."""
    [[tensor]] = columns
    if _size(tensor, axis) != context.outputs:
        raise ValueError(f"axis {axis} of {list(tensor.shape)} does not have the size {context.outputs}")
    return [[part] for part in _unstacked(tensor, axis)]


def _trim(columns: Columns, context: Context, rows: str) -> Columns:
    """Drop the rows of padding past the number in the config's field `rows`."""
    [[tensor]] = columns
    if _size(tensor, 0) < context.size(rows):
        raise ValueError(f"it has {tensor.shape[0]:,} rows, but the config's {rows} is {context.size(rows):,}")
    return [[narrow(tensor, 0, 0, context.size(rows))]]


def _pad(columns: Columns, context: Context, rows: str) -> Columns:
    """Add rows of zeros, up to the number in the config's field `rows`."""
    [[tensor]] = columns
    missing = context.size(rows) - _size(tensor, 0)
    if not 0 <= missing <= tensor.shape[0]:
        raise ValueError(f"its {tensor.shape[0]:,} rows do not fit the config's {rows}")
    return [[concatenate([tensor, zeros(tensor.dtype, (missing, *tensor.shape[1:]))])]]


def _pick(tensors: Columns, context: Context, columns: Sequence[Sequence[int]]) -> Columns:
    """Give each new name some indices of the second axis, and merge that axis with the first."""
    [[tensor]] = tensors
    if _size(tensor, 1) != sum(map(len, columns)):
        raise ValueError(f"{list(tensor.shape)} has another number of columns than the rule")
    picked = (concatenate([narrow(tensor, 1, index, 1) for index in indices], 1) for indices in columns)
    return [[reshape(each, (-1, *tensor.shape[2:]))] for each in picked]


def _swapped(tensor: Tensor, first: int, second: int) -> Tensor:
    swaps = {first: second, second: first}
    _size(tensor, max(first, second))
    return permute(tensor, [swaps.get(axis, axis) for axis in range(len(tensor.shape))])


def _size(tensor: Tensor, axis: int) -> int:
    if axis >= len(tensor.shape):
        raise ValueError(f"{list(tensor.shape)} has no axis {axis}")
    return tensor.shape[axis]


def _share(tensor: Tensor, axis: int, parts: int) -> int:
    length, rest = divmod(_size(tensor, axis), parts)
    if rest:
        raise ValueError(f"axis {axis} of {list(tensor.shape)} does not divide into {parts} parts")
    return length


STEPS: dict[str, Callable[..., Columns]] = {
    "keep": _keep,
    "split": _split,
    "shard": _shard,
    "join": _join,
    "unstack": _unstack,
    "transpose": _transpose,
    "interleave": _interleave,
    "interleave_heads": _interleave_heads,
    "halve_heads": _halve_heads,
    "split_qkv": _split_qkv,
    "unbind": _unbind,
    "trim": _trim,
    "pad": _pad,
    "pick": _pick,
}
"""A rule names a step as `{"step": "split", "axis": 0}`. The other keys are the function's arguments."""
