"""`diff`."""

import math
from collections.abc import Mapping

from ckpt_doctor.analyzer.diff.compare import DiffReport, compare
from ckpt_doctor.analyzer.diff.distance import Tolerance
from ckpt_doctor.analyzer.diff.pairing import Side, reconcile
from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.io.spool import release_spools
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery.survey import PathLike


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
        left, right = Side("A", a, key_a or key, weights), Side("B", b, key_b or key, weights)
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
