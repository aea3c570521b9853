"""Loads a checkpoint and runs the checks that must pass before its weights are believed."""

from ckpt_doctor.analyzer.checks.expansion import require_proportionate
from ckpt_doctor.analyzer.checks.hollow import check_hollow
from ckpt_doctor.analyzer.checks.ranks import check_duplicates, check_inner_names, check_step_counters
from ckpt_doctor.analyzer.checks.trainer import trainer_step
from ckpt_doctor.analyzer.checks.zero import check_zero
from ckpt_doctor.core.findings import CheckpointError, Finding
from ckpt_doctor.core.tensors import Tensor
from ckpt_doctor.core.trees import collector_paused
from ckpt_doctor.loaders.checkpoint import Checkpoint, Request
from ckpt_doctor.loaders.dcp import DistributedCheckpoint
from ckpt_doctor.loaders.deepspeed.checkpoint import ZeroCheckpoint
from ckpt_doctor.loaders.discovery import Candidate
from ckpt_doctor.loaders.formats import Files
from ckpt_doctor.loaders.layouts import load_checkpoint


def load_checked(candidate: Candidate, files: Files, request: Request) -> Checkpoint:
    with collector_paused():
        checkpoint = load_checkpoint(candidate, files, request)
        try:
            if not checkpoint.faults:
                _check(checkpoint, candidate, files)
        except CheckpointError as failure:
            checkpoint.faults.append(failure.finding)
    if checkpoint.step is None and checkpoint.homes:
        checkpoint.step = trainer_step(checkpoint.homes[0])
    return checkpoint


def _check(checkpoint: Checkpoint, candidate: Candidate, files: Files) -> None:
    if candidate.layout in ("file", "hub-shards"):
        checkpoint.faults += check_hollow(checkpoint, files)
    else:
        _check_ranks(checkpoint)
    size = sum(tensor.nbytes for tensor in checkpoint.weights.values() if isinstance(tensor, Tensor))
    require_proportionate(size, checkpoint.files, checkpoint.path)


def _check_ranks(checkpoint: Checkpoint) -> None:
    misnamed = list(check_inner_names(checkpoint))
    used = checkpoint.paths_of_weights() if misnamed else set()
    checkpoint.findings += [finding for finding in misnamed if finding.path not in used]
    faults = [finding for finding in misnamed if finding.path in used] or list(check_duplicates(checkpoint))
    if isinstance(checkpoint, ZeroCheckpoint):
        optimizers = {rank.file.path for rank in checkpoint.ranks}
        faults = [checkpoint.offering_copy(f) if f.path in optimizers else f for f in faults or check_zero(checkpoint)]
    elif isinstance(checkpoint, DistributedCheckpoint) and not faults:
        faults = _check_counters(checkpoint)
    checkpoint.faults += {finding.path: finding for finding in reversed(faults)}.values()


def _check_counters(checkpoint: DistributedCheckpoint) -> list[Finding]:
    try:
        return list(check_step_counters(checkpoint.optimizer_steps, checkpoint.step))
    except CheckpointError as failure:  # Damage in the optimizer's items does not touch the weights.
        checkpoint.findings.append(failure.finding)
        return []
