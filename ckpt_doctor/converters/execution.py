"""Carries out any plan: checks the destination, streams the files into a stage, and commits them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckpt_doctor.converters.commit_order import rivals_of
from ckpt_doctor.converters.plan import Plan, Stale
from ckpt_doctor.converters.stream.run import write_outputs
from ckpt_doctor.converters.writers.base import CopiedFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, os_failure, refusal, warning
from ckpt_doctor.core.io.staging import staged
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.text import fold_numbers, listed

_ELSEWHERE = "choose another output with -o"


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    remarks: list[str]
    """Both begin with the plan's own."""
    unchecked_bytes: int | None = None
    """Bytes of tensors that no CRC vouched for. None in a dry run."""


def execute(
    plan: Plan,
    *,
    dry_run: bool = False,
    force: bool = False,
    allow_lossy: bool = False,
    jobs: int | None = None,
    dask: str | None = None,
    progress: Progress | None = None,
) -> Outcome:
    """Write the output, or in a dry run only check that it may be written. A failure leaves nothing behind."""
    path = plan.destination.path
    try:
        stale = _require_free(plan, force)
        if dry_run:
            return _outcome(plan, stale, force)
        with staged(path, size=plan.size) as stage:
            stale = _require_free(plan, force)  # Another run may have finished since.
            streamed = write_outputs(
                plan.outputs, stage.folder, jobs=jobs, progress=progress, allow_lossy=allow_lossy, dask=dask
            )
            if plan.destination.is_file:
                stage.commit_file()
            else:
                before = [*stale.before, *_removed_rivals(plan, stale, force)]
                stage.commit_folder(before=before, last=plan.order.last, after=stale.after)
    except OSError as failure:  # Even asking whether the output exists can fail.
        raise os_failure(str(failure.filename or path), failure) from failure
    outcome = _outcome(plan, stale, force)
    findings = list(outcome.findings)
    if streamed.overflowed:
        message = f"values too large for the new dtype became infinite in {listed(streamed.overflowed)}"
        findings.append(warning(Code.NON_FINITE, str(path), message, "convert with --dtype bf16 or fp32"))
    copied = sum(output.size for output in plan.outputs if isinstance(output, CopiedFile))
    return replace(outcome, findings=findings, unchecked_bytes=max(0, streamed.unchecked_bytes - copied))


def _require_free(plan: Plan, force: bool) -> Stale:
    """Refuse to touch an input at all, and an earlier output without `force`. Returns what is to be removed."""
    path, is_file = plan.destination.path, plan.destination.is_file
    if path.exists() and path.is_dir() == is_file:
        message = f"it is a {'folder' if is_file else 'file'}, and the output is not"
        raise refusal(Code.OUTPUT_EXISTS, str(path), message, _ELSEWHERE)
    if is_file:
        stale = Stale(rivals=rivals_of(path))
    else:
        stale = plan.order.find_stale(path) if path.is_dir() else Stale()
    existing = [target for target in _targets(plan, stale) if os.path.lexists(target)]
    inputs = set(map(os.path.realpath, _local_inputs(plan)))
    for target in existing:
        if os.path.realpath(target) in inputs:
            raise refusal(Code.OUTPUT_EXISTS, str(target), "it is one of the inputs", _ELSEWHERE)
    if existing and not force:
        message = "it is there already" if is_file else f"it already has {listed(each.name for each in existing)}"
        raise refusal(Code.OUTPUT_EXISTS, str(path), message, f"{_ELSEWHERE}, or replace it with --force")

    def others(names: Sequence[str]) -> list[str]:
        return [name for name in names if os.path.realpath(path / name) not in inputs]

    return replace(
        stale, older_weights=others(stale.older_weights), older_descriptions=others(stale.older_descriptions)
    )


def _local_inputs(plan: Plan) -> list[str]:
    """The paths of the inputs on a disk. For a member, that of its archive."""
    on_disk = (source.outermost if source.enclosure else source for source in plan.inputs)
    return [source.path for source in on_disk if not source.is_remote]


def _removed_rivals(plan: Plan, stale: Stale, force: bool) -> Sequence[str]:
    """Only a folder of outputs is cleared. One that holds an input is the user's own, as is that of a lone file."""
    if not force or plan.destination.is_file:
        return []
    local = _local_inputs(plan)
    homes = {os.path.realpath(os.path.dirname(path) or ".") for path in local}
    homes |= {os.path.dirname(os.path.realpath(path)) for path in local}
    return [name for name in stale.rivals if os.path.realpath((plan.destination.path / name).parent) not in homes]


def _targets(plan: Plan, stale: Stale) -> list[Path]:
    """All that has to be replaced or removed."""
    if plan.destination.is_file:
        return [plan.destination.path]
    touched = [*(output.name for output in plan.outputs), *stale.before, *stale.after]
    return [plan.destination.path / name for name in dict.fromkeys(touched)]


def _outcome(plan: Plan, stale: Stale, force: bool) -> Outcome:
    """What the plan has to tell, and what becomes of other weights in the output folder."""
    findings, remarks = list(dict.fromkeys(plan.findings)), list(dict.fromkeys(plan.remarks))
    removed = _removed_rivals(plan, stale, force)
    if removed:
        remarks.append(f"--force removes the older {_listed(removed)}, which from_pretrained would load instead")

    def warn(names: Sequence[str], consequence: str, help: str) -> None:
        folder = plan.destination.path.parent if plan.destination.is_file else plan.destination.path
        if names:
            findings.append(
                warning(Code.OUTPUT_EXISTS, str(folder), f"it also has {_listed(names)}, {consequence}", help)
            )

    rivals = [name for name in stale.rivals if name not in removed]
    help = "move them away" + (", or have --force remove them" if _removed_rivals(plan, stale, True) else "")
    warn(rivals, "which from_pretrained would load instead of the new weights, or on top of them", help)
    warn(stale.older_weights, "which stay as they were", "if they are of an earlier output, delete them")
    help = "check that they suit the new weights, or delete them"
    warn(stale.older_descriptions, "from the weights that were here before", help)
    return Outcome(findings, remarks)


def _listed(names: Sequence[str]) -> str:
    return listed(fold_numbers(names), 12)
