"""From the tensors of a saved file back to the live ones, by reversing the steps of saving."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt_doctor.core.tensors.operations import concatenate, stack
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import natural_order
from ckpt_doctor.frameworks.translation.architecture import Architecture
from ckpt_doctor.frameworks.translation.rules import Rule, rename, rule_with_steps
from ckpt_doctor.frameworks.translation.steps import STEPS, Columns, Config, Context, in_halves


class LiveGroup(NamedTuple):
    """Live tensors, and the names of the saved ones that they are made of. Most groups have one of each."""

    tensors: dict[str, Tensor]
    saved_names: list[str]
    is_rearranged: bool = False


@dataclass
class _Matched:
    rule: Rule
    live_names: list[str]
    columns: dict[int, list[str]] = field(default_factory=dict)
    """The saved names by the place of their pattern. A place has several if there is one for each expert."""


def to_live(saved: Mapping[str, Tensor], architecture: Architecture) -> Iterator[LiveGroup]:
    """Give the tensors as loading would. Those that match a rule only in part, or one with no reverse, are left out."""
    matched: dict[str, _Matched] = {}
    for saved_name, tensor in saved.items():
        name = rename(saved_name, architecture.loading)
        if found := rule_with_steps(name, architecture.loading):
            rule, match = found
            group = matched.setdefault(match.names[0], _Matched(rule, match.names))
            group.columns.setdefault(match.place, []).append(saved_name)
        else:
            yield LiveGroup({name: tensor}, [saved_name])
    for group in matched.values():
        try:
            tensors = _loaded(group, saved, architecture.config)
        except ValueError:
            continue
        yield LiveGroup(tensors, [name for names in group.columns.values() for name in names], is_rearranged=True)


def _loaded(group: _Matched, saved: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    if len(group.columns) != len(group.rule.patterns):
        raise ValueError("some of the rule's tensors are missing")
    columns = []
    for place in sorted(group.columns):
        columns.append([saved[name] for name in sorted(group.columns[place], key=natural_order)])
    context = Context(group.live_names, len(group.live_names), config)
    for step in reversed(group.rule.steps):
        columns = _undone(columns, step, context)
    return {name: tensor for name, [tensor] in zip(group.live_names, columns, strict=True)}


def _undone(columns: Columns, step: Mapping[str, Any], context: Context) -> Columns:
    """Reverse one step of saving. Raises `ValueError` if the shapes do not fit, or if the step has no reverse."""
    match step:
        case {"step": "keep"}:
            return columns
        case {"step": "split", "axis": axis}:
            return [[concatenate(parts, axis) for parts in zip(*columns, strict=True)]]
        case {"step": "join", "axis": axis}:
            return STEPS["split"](columns, context, axis)
        case {"step": "shard", "axis": axis}:
            return [[concatenate(column, axis)] for column in columns]
        case {"step": "unstack", "axis": axis}:
            return [[stack(column, axis)] for column in columns]
        case {"step": "transpose", "axes": axes}:
            return STEPS["transpose"](columns, context, axes)
        case {"step": "interleave", "axis": axis}:
            return [[in_halves(tensor, axis, 1) for tensor in column] for column in columns]
        case {"step": "interleave_heads", "part": part, "only": only}:
            heads = context.size("num_attention_heads", part)
            return [
                [in_halves(tensor, 0, heads) if only is None or any(word in name for word in only) else tensor]
                for name, [tensor] in zip(context.names, columns, strict=True)
            ]
    raise ValueError(f"{step['step']} cannot be reversed")
