"""Finds a data file from another step, by Adam's counters."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.parallel import reading_each
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.values.numbers import as_count


def check_step_counters(counters: Sequence[Tensor], expected: int | None, is_remote: bool) -> Iterator[Finding]:
    """Find files whose counters all differ from the rest.

    Parameters may have been stepped unequally often, but not exactly by the file that holds their counter.
    """
    steps: dict[str, list[int | None]] = {}
    for counter, count in zip(counters, reading_each(as_count, counters, is_remote), strict=True):
        steps.setdefault(counter.pieces[0].storage.source.path if counter.pieces else "", []).append(count)
    if sum(map(len, steps.values())) < 2 * len(steps) or any(len(set(found)) > 1 for found in steps.values()):
        return
    votes = Counter(found[0] or 0 for found in steps.values())
    usual = max(votes, key=lambda step: (votes[step], step == expected, step), default=0)
    for path, found in steps.items():
        if (found[0] or 0) != usual:
            yield error(
                Code.MIXED_SHARDS, path, f"it is from optimizer step {found[0]}, the rest from {usual}", SAME_SAVE
            )
