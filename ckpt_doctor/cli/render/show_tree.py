"""Weights and plain values as rich trees. Labels are `Text`, so nothing from a file is taken for markup."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len
from rich.text import Text
from rich.tree import Tree

from ckpt_doctor.analyzer.show.inventory import TensorReport
from ckpt_doctor.analyzer.show.preview import CLASS, Description
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import fold_numbers, human_count, natural_order, printable

_GUIDE_WIDTH = 4
_DEEPEST, _MOST_BRANCHES, _LONGEST_ROW = 12, 60, 60
_LAST_NUMBER = regex(r"[0-9]{1,18}(?=[^0-9]*\Z)")


@dataclass
class _Branch:
    """A part of the dotted names. Once folded it stands for several siblings, and a leaf has a tensor for each."""

    label: str
    tensors: list[TensorReport] = field(default_factory=list)
    branches: list["_Branch"] = field(default_factory=list)
    copies: int = 1

    @property
    def parameters(self) -> int:
        """In one copy."""
        own = sum(tensor.parameters for tensor in self.tensors[:1] if not tensor.tied_to)
        return own + sum(branch.parameters * branch.copies for branch in self.branches)

    @property
    def form(self) -> Hashable:
        """Equal for branches that may be folded. A layer with NaN stays apart from the healthy ones."""
        leaf = [(t.dtype, t.shape, t.trainable, t.tied_to, _is_finite(t)) for t in self.tensors[:1]]
        return *leaf, *((branch.label, branch.form) for branch in self.branches)

    def absorb(self, twin: "_Branch") -> None:
        self.tensors += twin.tensors
        for mine, theirs in zip(self.branches, twin.branches, strict=True):
            mine.absorb(theirs)


def _is_finite(tensor: TensorReport) -> bool:
    return not (tensor.statistics and (tensor.statistics.nan or tensor.statistics.infinite))


def _grow(label: str, named: list[tuple[list[str], TensorReport]], folds: bool) -> _Branch:
    below: dict[str, list[tuple[list[str], TensorReport]]] = {}
    for parts, tensor in named:
        if parts:
            below.setdefault(parts[0], []).append((parts[1:], tensor))
    branches = [_grow(name, rest, folds) for name, rest in below.items()]
    return _Branch(label, [tensor for parts, tensor in named if not parts], _fold(branches) if folds else branches)


def _fold(branches: list[_Branch]) -> list[_Branch]:
    twins: dict[Hashable, list[_Branch]] = {}
    for branch in branches:
        around = _LAST_NUMBER.split(branch.label[-200:])
        twins.setdefault((branch.label[:-200], *around, branch.form) if around[1:] else id(branch), []).append(branch)
    for first, *others in twins.values():
        if others:
            first.label = next(iter(fold_numbers(each.label for each in (first, *others))))
            first.copies += len(others)
        for other in others:
            first.absorb(other)
    folded = [first for first, *_ in twins.values()]
    # safetensors sorts names as text, which puts layer 10 before layer 2.
    are_numbered = all(branch.label[:1] in "{0123456789" for branch in folded)
    return sorted(folded, key=lambda branch: natural_order(branch.label.lstrip("{"))) if are_numbered else folded


def _rows(branch: _Branch, depth: int, most: int | None) -> Iterator[tuple[int, _Branch]]:
    for each in branch.branches[:most]:
        while len(each.branches) == 1 and not each.tensors:  # A chain without forks is one row.
            [only] = each.branches
            each = _Branch(f"{each.label}.{only.label}", only.tensors, only.branches, each.copies * only.copies)
        yield depth, each
        yield from _rows(each, depth + 1, most)
    if most and len(branch.branches) > most:
        yield depth, _Branch(f"and {len(branch.branches) - most:,} more; --all lists them")


def weights_tree(tensors: list[TensorReport], width: int, everything: bool) -> Tree:
    root = _grow("", [(tensor.name.split(".", _DEEPEST), tensor) for tensor in tensors], folds=not everything)
    rows = list(_rows(root, 0, None if everything else _MOST_BRANCHES))
    cells = [_cells(branch) for _, branch in rows]
    widths = [min(max(map(len, column)), 22) for column in zip(*cells, strict=True)]
    is_mixed = len({tensor.trainable for tensor in tensors}) > 1
    longest = max(_GUIDE_WIDTH * depth + cell_len(printable(branch.label)) for depth, branch in rows)
    name_width = min(longest, width - sum(widths) - 6 - (len("  trainable") if is_mixed else 0))

    trees = [Tree("", hide_root=True, guide_style="dim")]
    for (depth, branch), (dtype, shape, count) in zip(rows, cells, strict=True):
        label = Text.assemble((printable(branch.label), "" if branch.tensors else "bold"))
        label.pad_right(max(0, name_width - _GUIDE_WIDTH * depth - label.cell_len))
        label.append(f"  {dtype:{widths[0]}}", "cyan").append(f"  {shape:{widths[1]}}  {count:>{widths[2]}}")
        if branch.tensors:
            _annotate(label, branch.tensors, is_mixed)
        trees[depth + 1 :] = [trees[depth].add(label)]
    return trees[0]


def _cells(branch: _Branch) -> tuple[str, str, str]:
    count = human_count(branch.parameters) if branch.parameters else ""
    if count and branch.copies > 1:
        count = f"{branch.copies:,} x {count}"
    return (branch.tensors[0].dtype, str(list(branch.tensors[0].shape)), count) if branch.tensors else ("", "", count)


def _annotate(label: Text, tensors: list[TensorReport], is_mixed: bool) -> None:
    first = tensors[0]
    if is_mixed:
        label.append(*(("  trainable", "green") if first.trainable else ("  frozen", "dim")))
    if first.tied_to:
        label.append(f"\n  tied to {printable(first.tied_to)}", "magenta")
    found = [tensor.statistics for tensor in tensors if tensor.statistics]
    if finite := [(each.minimum, each.maximum, each.mean) for each in found if each.mean is not None]:
        lows, highs, means = zip(*finite, strict=True)
        mean = sum(each / len(means) for each in means)
        label.append(f"\n  min {_figure(min(lows))}  max {_figure(max(highs))}  mean {_figure(mean)}", "dim")
    if not _is_finite(first):
        nan, infinite = sum(each.nan for each in found), sum(each.infinite for each in found)
        label.append(f"\n  {nan:,} NaN, {infinite:,} infinite", "bold red")


def _figure(number: float) -> str:
    return str(number) if isinstance(number, int) else f"{number:.4g}"


def values_tree(title: str, value: Any) -> Tree:
    """`value` is an outline."""
    label = Text.assemble((printable(title), "bold"))
    if isinstance(value, dict) and isinstance(name := value.get(CLASS), str):
        label.append(f" <{printable(name)}>", "cyan")
        value = {key: member for key, member in value.items() if key != CLASS}
    elif (row := _on_one_row(value)) is not None:
        return Tree(Text.assemble(label, ": ", row))
    tree = Tree(label, guide_style="dim")
    members = value.items() if isinstance(value, dict) else enumerate(value)
    tree.children = [values_tree(str(key), member) for key, member in members]
    return tree


def _on_one_row(value: Any) -> Text | None:
    if isinstance(value, Description):
        return Text.assemble((printable(value), "cyan"))
    if not value or not isinstance(value, (dict, list)):
        return Text(repr(value))
    if isinstance(value, dict) or any(isinstance(member, (dict, list)) for member in value):
        return None
    row = Text.assemble("[", Text(", ").join(filter(None, map(_on_one_row, value))), "]")
    return row if row.cell_len <= _LONGEST_ROW else None
