"""`diff`."""

import math
import os
from collections.abc import Mapping

from ckpt_doctor.analyzer.checks.expansion import require_proportionate
from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.analyzer.diff import DiffReport, compare
from ckpt_doctor.analyzer.distance import Tolerance
from ckpt_doctor.analyzer.inventory import other_tensors
from ckpt_doctor.analyzer.renaming import Renaming, Weights, reconcile
from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.converters.peft_names import adapter_weights
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.spool import release_spools
from ckpt_doctor.core.tensors import Tensor
from ckpt_doctor.core.text import command
from ckpt_doctor.core.values import walk
from ckpt_doctor.loaders.checkpoint import Request
from ckpt_doctor.loaders.discovery import PathLike
from ckpt_doctor.loaders.formats import Files


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    names_only: bool = False,
    ignore_dtype: bool = False,
    key: str | None = None,
    key_a: str | None = None,
    key_b: str | None = None,
    weights: str = "auto",
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare the weights of two checkpoints, of any two formats, in constant memory.

    Raises `CheckpointError` if the weights of either are damaged or cannot be found.

    >>> diff("out/checkpoint-500", "safetensors-checkpoint-500").same
    True
    """
    for flag, value in (("--atol", atol), ("--rtol", rtol)):
        if not 0 <= value < math.inf:
            raise misuse(flag, f"the tolerance is {value}", "give a finite number of 0 or more")
    with applying(limits):
        left, right = _Side("A", a, key_a or key, weights), _Side("B", b, key_b or key, weights)
        left.take_adapter_if_nearer(right)
        right.take_adapter_if_nearer(left)
        renaming_a, renaming_b = reconcile(left.weights, right.weights)
        fixes = left.rename(renaming_a) + right.rename(renaming_b)
        pairs = {name: (tensor, right.weights[name]) for name, tensor in left.weights.items() if name in right.weights}
        try:
            changes, not_compared = compare(
                pairs, None if names_only else Tolerance(atol, rtol), ignore_dtype, progress
            )
        finally:
            release_spools()
    only_in_a, only_in_b = ([name for name in side.weights if name not in pairs] for side in (left, right))
    return DiffReport(
        SCHEMA_VERSION,
        a=left.checkpoint.path,
        b=right.checkpoint.path,
        same=not (only_in_a or only_in_b or fixes or not_compared or any(change.differs for change in changes)),
        common=len(pairs),
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        changes=changes,
        not_compared=not_compared,
        prefixes_a=renaming_a.parts,
        prefixes_b=renaming_b.parts,
        fixes=fixes,
        remarks=[f"{side.label}: {remark}" for side in (left, right) for remark in side.checkpoint.remarks],
    )


class _Side:
    def __init__(self, label: str, path: PathLike, key: str | None, weights: str) -> None:
        chosen = choose([os.fspath(path)], Files(), Request(key, weights=weights))
        self.checkpoint = (key is None and other_tensors(chosen)) or chosen
        self.checkpoint.require_weights()
        # Loading weighed the dense tensors only, not the parts of sparse ones.
        size = sum(part.nbytes for _, part in walk(self.checkpoint.weights) if isinstance(part, Tensor))
        require_proportionate(size, self.checkpoint.files, self.checkpoint.path)
        self.label = label
        self.weights: Weights = self.checkpoint.weights
        self._flags = [*(("--key", key) if key else ()), *(("--weights", weights) if weights != "auto" else ())]

    def take_adapter_if_nearer(self, other: "_Side") -> None:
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
