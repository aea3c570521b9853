"""Finds the prefix or wrapper by which the names of two sets of weights differ."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, product
from typing import NamedTuple

from ckpt_doctor.core.tensors import AnyTensor, Shape

Weights = Mapping[str, AnyTensor]
_WRAPPERS = (("_orig_mod.", ""), ("_checkpoint_wrapped_module.", ""), ("_fsdp_wrapped_module.", ""), (".module.", "."))
_DEEPEST_PREFIX = 6


class Renaming(NamedTuple):
    """What `convert` does under `flags`."""

    prefix: str = ""
    replacements: tuple[tuple[str, str], ...] = ()

    def apply(self, name: str) -> str:
        name = name.removeprefix(self.prefix)
        for old, new in self.replacements:
            name = name.replace(old, new)
        return name

    @property
    def parts(self) -> list[str]:
        return [part for part in (self.prefix, *(old for old, _ in self.replacements)) if part]

    @property
    def flags(self) -> list[str]:
        renames = (word for old, new in self.replacements for word in ("--rename", f"{old}={new}"))
        return [*(("--strip-prefix", self.prefix) if self.prefix else ()), *renames]


def reconcile(a: Weights, b: Weights) -> tuple[Renaming, Renaming]:
    """The smallest change to either side under which most of the stray names meet, with the same shape."""
    strays = min(len(a.keys() - b.keys()), len(b.keys() - a.keys()))
    if not strays:
        return Renaming(), Renaming()
    left, right = _candidates(a), _candidates(b)
    met = {(x, y): len(left[x].items() & right[y].items()) for x, y in product(left, right)}
    best = max(met, key=lambda pair: (met[pair], -len("".join(pair[0].flags + pair[1].flags))))
    unchanged = Renaming(), Renaming()
    return best if 2 * (met[best] - met[unchanged]) > strays else unchanged


def _candidates(weights: Weights) -> dict[Renaming, dict[str, Shape]]:
    """Each renaming that gives no two tensors one name, with its result."""
    counts = Counter(
        prefix
        for name in weights
        for prefix in accumulate(f"{part}." for part in name.split(".", _DEEPEST_PREFIX)[:-1])
    )
    results = {}
    for prefix in ["", *(prefix for prefix, count in counts.items() if 2 * count > len(weights))]:
        wrappers = tuple(each for each in _WRAPPERS if any(each[0] in name.removeprefix(prefix) for name in weights))
        for renaming in (Renaming(prefix), Renaming(prefix, wrappers)):
            shapes = {renaming.apply(name): tensor.shape for name, tensor in weights.items()}
            if len(shapes) == len(weights):
                results[renaming] = shapes
    return results
