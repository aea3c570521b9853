"""Loads a checkpoint and runs the checks that must pass before its weights are believed."""

from ckpt_doctor.analyzer.checks.hollow import check_hollow
from ckpt_doctor.analyzer.checks.trainer import trainer_step
from ckpt_doctor.core.findings import CheckpointError, Finding
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import size_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.dcp.load import DistributedCheckpoint
from ckpt_doctor.loaders.layouts.deepspeed.checks import check_zero
from ckpt_doctor.loaders.layouts.deepspeed.records import ZeroCheckpoint
from ckpt_doctor.loaders.layouts.rank_checks import check_duplicates, check_inner_names, check_step_counters
from ckpt_doctor.loaders.layouts.registry import load_checkpoint


def load_checked(candidate: Candidate, files: FileCache, choice: WeightChoice) -> Checkpoint:
    with collector_paused():
        checkpoint = load_checkpoint(candidate, files, choice)
        try:
            if not checkpoint.faults:
                _check(checkpoint, candidate, files)
        except CheckpointError as failure:
            checkpoint.faults.append(failure.finding)
    if checkpoint.step is None and checkpoint.model_folders:
        checkpoint.step = trainer_step(checkpoint.model_folders[0])
    return checkpoint


def _check(checkpoint: Checkpoint, candidate: Candidate, files: FileCache) -> None:
    if candidate.layout in ("file", "hub-shards"):
        checkpoint.faults += check_hollow(checkpoint, files)
    else:
        _check_ranks(checkpoint)
    size = sum(tensor.nbytes for tensor in checkpoint.weights.values() if isinstance(tensor, Tensor))
    require_proportionate(size, size_of(checkpoint.files), checkpoint.path)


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
