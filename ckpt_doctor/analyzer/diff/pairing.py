"""Pairs two sets of weights by name, also where a prefix or a wrapper makes their names differ."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, product

from ckpt_doctor.core.tensors.names import PARALLEL_ATTRIBUTE, Renaming, inner_wrappers
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape

NamedTensors = Mapping[str, AnyTensor]
Pairs = dict[str, tuple[AnyTensor, AnyTensor]]
_INNER_PARALLEL = f".{PARALLEL_ATTRIBUTE}."
_DEEPEST_PREFIX = 6


@dataclass(frozen=True)
class Pairing:
    """Every name in it is as the renamings made it."""

    pairs: Pairs
    only_in_a: list[str]
    only_in_b: list[str]
    renaming_a: Renaming
    renaming_b: Renaming


def pair(a: NamedTensors, b: NamedTensors) -> Pairing:
    """Pair the tensors of one name, after taking out what only one side has in its names. Reads no values."""
    renaming_a, renaming_b = _reconcile(a, b)
    left = {renaming_a.apply(name): tensor for name, tensor in a.items()}
    right = {renaming_b.apply(name): tensor for name, tensor in b.items()}
    return Pairing(
        pairs={name: (tensor, right[name]) for name, tensor in left.items() if name in right},
        only_in_a=[name for name in left if name not in right],
        only_in_b=[name for name in right if name not in left],
        renaming_a=renaming_a,
        renaming_b=renaming_b,
    )


def _reconcile(a: NamedTensors, b: NamedTensors) -> tuple[Renaming, Renaming]:
    """The smallest change to either side under which most of the stray names meet, with the same shape."""
    unchanged = Renaming(), Renaming()
    strays = min(len(a.keys() - b.keys()), len(b.keys() - a.keys()))
    if not strays:
        return unchanged
    left, right = _candidates(a), _candidates(b)
    met = {(x, y): len(left[x].items() & right[y].items()) for x, y in product(left, right)}
    best = max(met, key=lambda both: (met[both], -len("".join(both[0].flags + both[1].flags))))
    return best if 2 * (met[best] - met[unchanged]) > strays else unchanged


def _candidates(weights: NamedTensors) -> dict[Renaming, dict[str, Shape]]:
    """Each likely renaming that gives no two tensors one name, with the shapes by their new names."""
    results = {}
    for stripping in (Renaming(), *(Renaming((prefix,)) for prefix in _majority_prefixes(weights))):
        names = [stripping.apply(name) for name in weights]
        wrappers = inner_wrappers(names)
        if any(_INNER_PARALLEL in name for name in names):
            wrappers += ((_INNER_PARALLEL, "."),)
        for renaming in (stripping, Renaming(stripping.prefixes, wrappers)):
            shapes = {renaming.apply(name): tensor.shape for name, tensor in weights.items()}
            if len(shapes) == len(weights):
                results[renaming] = shapes
    return results


def _majority_prefixes(weights: NamedTensors) -> list[str]:
    """The dotted prefixes that more than half of the names have."""
    counts: Counter[str] = Counter()
    for name in weights:
        modules = name.split(".", _DEEPEST_PREFIX)[:-1]
        counts.update(accumulate(f"{module}." for module in modules))
    return [prefix for prefix, count in counts.items() if 2 * count > len(weights)]
