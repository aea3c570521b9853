"""Finds a ZeRO rank file from another step or run."""

from collections import Counter
from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.recipes import Run, Tensor
from ckpt_doctor.core.tensors.sampling import rounds_to
from ckpt_doctor.loaders.layouts.deepspeed.records import ZeroCheckpoint

_SAMPLED_TENSORS = 4


def check_zero(checkpoint: ZeroCheckpoint) -> list[Finding]:
    """The files that do not belong with the rest, by the first check that finds any."""
    for check in (_check_steps, _check_settings, _check_copies):
        if findings := list(check(checkpoint)):
            return findings
    return []


def _check_steps(checkpoint: ZeroCheckpoint) -> Iterator[Finding]:
    """Find the ranks whose optimizer has stepped more or less often than the others'.

    Ranks are compared with each other only: an optimizer that was reset lags behind `global_steps` on all.
    """
    steps = {rank.file.path: step for rank in checkpoint.ranks if (step := rank.step) is not None}
    votes, expected = Counter(steps.values()), checkpoint.optimizer_steps

    def plausibility(step: int) -> tuple[bool, bool, int]:
        is_near = expected is not None and step - expected in (0, 1)  # Before 0.13 a healthy counter is one ahead.
        return is_near, step == expected, votes[step]

    right = max(votes, key=plausibility, default=0)
    for path, step in steps.items():
        if step != right:
            yield error(
                Code.MIXED_SHARDS, path, f"it is from optimizer step {step}, the checkpoint from {right}", SAME_SAVE
            )


def _check_settings(checkpoint: ZeroCheckpoint) -> Iterator[Finding]:
    """Find the ranks whose settings differ from those of most ranks of their pipeline stage."""
    for ranks in filter(None, checkpoint.ranks_by_stage):
        settings = {rank.file: rank.settings for rank in ranks}
        votes = Counter(tuple(each.items()) for each in settings.values())
        usual = dict(max(votes, key=votes.__getitem__))
        peer = next(file for file, each in settings.items() if each == usual)
        for file, each in settings.items():
            differing = [name for name in usual if each[name] != usual[name]]
            if differing:
                name = differing[0]
                message = f"its {name} is {each[name]}, but {usual[name]} in {peer.source.name}"
                yield error(Code.MIXED_SHARDS, file.path, message, SAME_SAVE)


def _check_copies(checkpoint: ZeroCheckpoint) -> Iterator[Finding]:
    """Find the files whose masters do not round to the 16-bit copy, as before stage 3 they must."""
    by_files: dict[tuple[str, str], list[tuple[Run, Tensor, Tensor]]] = {}
    for master, copy in checkpoint.masters_and_copies:
        for run in master.runs() or ():
            files = run.storage.source.path, copy.pieces[0].storage.source.path
            by_files.setdefault(files, []).append((run, master, copy))
    disagreeing = [files for files, runs in by_files.items() if _disagree(runs)]
    agreeing = [files for files in by_files if files not in disagreeing]
    for path, copy_path in disagreeing:
        if _is_copy_at_fault(path, copy_path, agreeing, disagreeing):
            odd, other = copy_path, path
        else:
            odd, other = path, copy_path
        message = f"its weights are not those of {other.rpartition('/')[2]}, so it is from another step, rank or run"
        yield error(Code.MIXED_SHARDS, odd, message, SAME_SAVE)


def _is_copy_at_fault(
    path: str, copy_path: str, agreeing: list[tuple[str, str]], disagreeing: list[tuple[str, str]]
) -> bool:
    """Whether the file of the copy is the odd one, and not that of the masters: it agrees with fewer other files."""
    partners_of_masters = sum(masters == path for masters, _ in agreeing)
    partners_of_copy = sum(copy == copy_path for _, copy in agreeing)
    if partners_of_masters or partners_of_copy:
        return partners_of_masters > partners_of_copy
    return sum(copy == copy_path for _, copy in disagreeing) > 1


def _disagree(runs: list[tuple[Run, Tensor, Tensor]]) -> bool:
    """Whether the largest of these runs of masters, or two of the next largest, differ from their copies.

    One tensor among several may differ in a healthy run, such as a scale that is clamped after each step.
    """
    largest = sorted(runs, key=lambda each: -each[0].length)[:_SAMPLED_TENSORS]
    verdicts = [rounds_to(master, copy, run.start, run.start + run.length) for run, master, copy in largest]
    differing = [run for (run, _, _), verdict in zip(largest, verdicts, strict=True) if verdict is False]
    return len(differing) > 1 or any(run.length > 1 and run is largest[0][0] for run in differing)
