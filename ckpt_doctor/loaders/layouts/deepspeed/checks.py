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
    return list(_check_steps(checkpoint)) or list(_check_settings(checkpoint)) or list(_check_copies(checkpoint))


def _check_steps(checkpoint: ZeroCheckpoint) -> Iterator[Finding]:
    """Ranks are compared with each other only: an optimizer that was reset lags behind `global_steps` on all."""
    steps = {rank.file.path: step for rank in checkpoint.ranks if (step := rank.step) is not None}
    votes, expected = Counter(steps.values()), checkpoint.optimizer_steps
    # Before 0.13 a healthy counter is one ahead, so the higher of the two is the better guess.
    right = max(
        votes, key=lambda n: (expected is not None and n - expected in (0, 1), n == expected, votes[n]), default=0
    )
    for path, step in steps.items():
        if step != right:
            yield error(
                Code.MIXED_SHARDS, path, f"it is from optimizer step {step}, the checkpoint from {right}", SAME_SAVE
            )


def _check_settings(checkpoint: ZeroCheckpoint) -> Iterator[Finding]:
    stages: dict[str, dict[str, dict[str, str]]] = {}
    for rank in checkpoint.ranks:
        stages.setdefault(rank.file.path.rpartition("mp_rank_")[2], {})[rank.file.path] = rank.settings
    for settings in stages.values():
        usual = dict(Counter(tuple(each.items()) for each in settings.values()).most_common(1)[0][0])
        peer = next(path for path, each in settings.items() if each == usual).rpartition("/")[2]
        for path, each in settings.items():
            if name := next((name for name in usual if each[name] != usual[name]), None):
                yield error(
                    Code.MIXED_SHARDS, path, f"its {name} is {each[name]}, but {usual[name]} in {peer}", SAME_SAVE
                )


def _check_copies(checkpoint: ZeroCheckpoint) -> Iterator[Finding]:
    """Before stage 3, the masters round to the 16-bit copy exactly."""
    by_files: dict[tuple[str, str], list[tuple[Run, Tensor, Tensor]]] = {}
    for master, copy in checkpoint.masters_and_copies:
        for run in master.runs() or ():
            files = run.storage.source.path, copy.pieces[0].storage.source.path
            by_files.setdefault(files, []).append((run, master, copy))
    disagreeing = [files for files, runs in by_files.items() if _disagree(runs)]
    for path, copy_path in disagreeing:
        # The file that disagrees with more of its partners is the odd one.
        agrees = [
            sum(f[side] == each and f not in disagreeing for f in by_files)
            for side, each in enumerate((path, copy_path))
        ]
        blames_copy = agrees[0] > agrees[1] or (not any(agrees) and sum(f[1] == copy_path for f in disagreeing) > 1)
        odd, other = (copy_path, path) if blames_copy else (path, copy_path)
        message = f"its weights are not those of {other.rpartition('/')[2]}, so it is from another step, rank or run"
        yield error(Code.MIXED_SHARDS, odd, message, SAME_SAVE)


def _disagree(runs: list[tuple[Run, Tensor, Tensor]]) -> bool:
    """One tensor among several may differ in a healthy run, such as a scale that is clamped after each step."""
    largest = sorted(runs, key=lambda each: -each[0].length)[:_SAMPLED_TENSORS]
    verdicts = [rounds_to(master, copy, run.start, run.start + run.length) for run, master, copy in largest]
    differing = [run for (run, _, _), verdict in zip(largest, verdicts, strict=True) if verdict is False]
    return len(differing) > 1 or any(run.length > 1 and run is largest[0][0] for run in differing)
