"""`scan`."""

import os
from collections.abc import Mapping, Sequence

from ckpt_doctor.analyzer.report import ScanReport
from ckpt_doctor.analyzer.scanning import scan_paths
from ckpt_doctor.analyzer.waivers import Waivers
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.text import Strings, as_strings
from ckpt_doctor.loaders.discovery.survey import PathLike, as_paths


def scan(
    paths: PathLike | Sequence[PathLike] = ".",
    *,
    deep: bool = False,
    trust: Strings = (),
    torch: str | None = None,
    verify: bool = False,
    python: PathLike | None = None,
    exclude: Strings = (),
    strict: bool = False,
    ignore: Strings = (),
    baseline: PathLike | None = None,
    allow_empty: bool = False,
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> ScanReport:
    """Say what is wrong with the checkpoints under `paths`, and what `torch.load` would do with each file.

    Damage is reported in `findings`, not raised. With `verify`, the transformers of `python`, by default that of the
    active environment, builds each model in a subprocess and compares every name and shape.

    Every file is in `files` or in `skipped`, as are those that match a glob in `exclude`. With `strict`, only `.git` is
    passed over, and it is an error if something that could run code cannot be examined.

    A finding is `waived`, and left out of `errors`, if its code is in `ignore`, if the earlier JSON report `baseline`
    has it too, or if it says that a path has no checkpoint and `allow_empty` is set.

    >>> [finding.code for finding in scan("out/checkpoint-500").errors]
    []
    """
    waivers = Waivers.of(as_strings(ignore), None if baseline is None else os.fspath(baseline), allow_empty)
    with applying(limits):
        scanned = scan_paths(
            as_paths(paths),
            deep=deep,
            trust=as_strings(trust),
            torch=torch,
            progress=progress,
            verify=verify,
            exclude=as_strings(exclude),
            strict=strict,
            python=os.fspath(python) if python else None,
        )
    return waivers.applied_to(scanned).report
