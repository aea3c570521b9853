"""Finds the prefix or wrapper by which the names of two sets of weights differ."""

import os
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, product

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.analyzer.show.inventory import other_tensors
from ckpt_doctor.core.help import command
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.names import Renaming
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape, Tensor
from ckpt_doctor.core.values.tree import walk
from ckpt_doctor.loaders.discovery.survey import PathLike
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import size_of
from ckpt_doctor.loaders.layouts.checkpoint import WeightChoice
from ckpt_doctor.loaders.layouts.peft import adapter_weights

Weights = Mapping[str, AnyTensor]
_WRAPPERS = (("_orig_mod.", ""), ("_checkpoint_wrapped_module.", ""), ("_fsdp_wrapped_module.", ""), (".module.", "."))
_DEEPEST_PREFIX = 6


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
        for renaming in (Renaming((prefix,) if prefix else ()), Renaming((prefix,) if prefix else (), wrappers)):
            shapes = {renaming.apply(name): tensor.shape for name, tensor in weights.items()}
            if len(shapes) == len(weights):
                results[renaming] = shapes
    return results


class Side:
    def __init__(self, label: str, path: PathLike, key: str | None, weights: str) -> None:
        chosen = choose([os.fspath(path)], FileCache(), WeightChoice(key, weights=weights))
        self.checkpoint = (key is None and other_tensors(chosen)) or chosen
        self.checkpoint.require_weights()
        # Loading weighed the dense tensors only, not the parts of sparse ones.
        size = sum(part.nbytes for _, part in walk(self.checkpoint.weights) if isinstance(part, Tensor))
        require_proportionate(size, size_of(self.checkpoint.files), self.checkpoint.path)
        self.label = label
        self.weights: Weights = self.checkpoint.weights
        self._flags = [*(("--key", key) if key else ()), *(("--weights", weights) if weights != "auto" else ())]

    def take_adapter_if_nearer(self, other: "Side") -> None:
        """`convert` writes only the adapter of a PEFT run, and under other names than the live model's."""
        adapter, theirs = adapter_weights(self.checkpoint), other.weights.keys()
        if adapter and len(adapter.keys() ^ theirs) < len(self.weights.keys() ^ theirs):
            self.weights = adapter
            self.checkpoint.remarks.append("only its adapter is compared, under the names that PEFT saves")

    def rename(self, renaming: Renaming) -> list[str]:
        """Returns the command that does the same, if anything changed."""
        self.weights = {renaming.apply(name): tensor for name, tensor in self.weights.items()}
        flags = ["--to", "safetensors", *self._flags, *renaming.flags, "-o", f"renamed-{self.label.lower()}"]
        return [command("convert", self.checkpoint.path, *flags)] if renaming.flags else []
