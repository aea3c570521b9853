"""`diff`."""

import math
from collections.abc import Mapping

from ckpt_doctor.analyzer.diff.compare import DiffReport, compare, explain_rounding
from ckpt_doctor.analyzer.diff.distance import Tolerance
from ckpt_doctor.analyzer.diff.pairing import pair
from ckpt_doctor.analyzer.diff.sides import in_common_names, load_side
from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.io.spool import release_spools
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery.survey import PathLike
from ckpt_doctor.loaders.layouts.checkpoint import WeightChoice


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
        left = load_side("A", a, WeightChoice(key_a or key, weights=weights))
        right = load_side("B", b, WeightChoice(key_b or key, weights=weights))
        left, right = in_common_names(left, right)
        left = left.nearest_to(right)
        right = right.nearest_to(left)
        pairing = pair(left.weights, right.weights)
        tolerance = None if names_only else Tolerance(atol, rtol)
        try:
            changes, not_compared = compare(pairing.pairs, tolerance, ignore_dtype, progress)
        finally:
            release_spools()
    remarks = [f"{side.label}: {remark}" for side in (left, right) for remark in side.remarks]
    fixes = left.fixes(pairing.renaming_a) + right.fixes(pairing.renaming_b)
    have_same_names = not (pairing.only_in_a or pairing.only_in_b or fixes)
    return DiffReport(
        SCHEMA_VERSION,
        a=left.checkpoint.path,
        b=right.checkpoint.path,
        same=have_same_names and not not_compared and not any(change.differs for change in changes),
        common=len(pairing.pairs),
        only_in_a=pairing.only_in_a,
        only_in_b=pairing.only_in_b,
        changes=changes,
        not_compared=not_compared,
        prefixes_a=pairing.renaming_a.parts,
        prefixes_b=pairing.renaming_b.parts,
        fixes=fixes,
        remarks=remarks + explain_rounding(changes),
    )
