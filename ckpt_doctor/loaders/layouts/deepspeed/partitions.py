"""ZeRO's arithmetic: from each rank's flat partition back to named, shaped tensors."""

from collections.abc import Sequence
from math import prod

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, refusal
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.tensors.recipes import Run, Shape, Tensor


def merge_flat_group(shapes: dict[str, Shape], parts: Sequence[Tensor], paddings: Sequence[int]) -> dict[str, Tensor]:
    """Stages 1 and 2: the parameters lie end to end, and that buffer is cut into equal, even shares."""
    starts: dict[str, int] = {}
    end = padded_end = 0
    for index, (name, shape) in enumerate(shapes.items()):
        starts[name], end = padded_end, padded_end + prod(shape)
        padded_end = end + (paddings[index] if index < len(paddings) else 0)
    share = flat_share(padded_end, len(parts))
    for rank, part in enumerate(parts):
        # Releases differ in how much of the tail's padding they trim.
        least = min(max(end - rank * share, 0), share)
        if not least <= part.numel <= share:
            raise _misfit(part, least)
    firsts = _first_items(parts)
    merged = {}
    for name, shape in shapes.items():
        start, stop = starts[name], starts[name] + prod(shape)
        runs = []
        holders = range(start // share, ceil_div(stop, share)) if stop > start else range(0)
        for rank in holders:
            begin, first = max(start, rank * share), firsts[rank]
            length = min(stop, (rank + 1) * share) - begin
            runs.append(Run(first.storage, first.offset + begin - rank * share, length, begin - start))
        merged[name] = Tensor(parts[0].dtype, shape, runs, parts[0].stored)
    return merged


def merge_split_parameters(shapes: dict[str, Shape], parts: Sequence[Tensor]) -> dict[str, Tensor]:
    """Stage 3: each parameter is cut into equal shares by itself, and a rank's shares lie end to end."""
    length = sum(ceil_div(prod(shape), len(parts)) for shape in shapes.values())
    for part in parts:
        if part.numel != length:
            raise _misfit(part, length)
    firsts = _first_items(parts)
    merged, offset = {}, 0
    for name, shape in shapes.items():
        numel = prod(shape)
        share = ceil_div(numel, len(parts))
        runs = [
            Run(first.storage, first.offset + offset, min(share, numel - start), start)
            for first, start in zip(firsts, range(0, numel, share or 1), strict=False)
        ]
        merged[name] = Tensor(parts[0].dtype, shape, runs, parts[0].stored)
        offset += share
    return merged


def flat_share(length: int, partitions: int) -> int:
    """Stages 1 and 2: how many items of a flat buffer each rank owns."""
    return 2 * ceil_div(length, 2 * partitions)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _path(part: Tensor) -> str:
    return part.pieces[0].storage.source.path


def _first_items(parts: Sequence[Tensor]) -> list[Run]:
    """Where each partition starts in its storage."""
    firsts = []
    for part in parts:
        runs = part.runs()
        if runs is None:
            raise corrupt(_path(part), "a flat partition is not contiguous")
        if (part.dtype, part.stored) != (parts[0].dtype, parts[0].stored):
            raise _foreign(part, f"it holds {part.dtype} where {_path(parts[0])} holds {parts[0].dtype}")
        firsts.append(runs[0] if runs else Run(part.pieces[0].storage, 0, 0, 0))
    return firsts


def _misfit(part: Tensor, expected: int) -> CheckpointError:
    return _foreign(part, f"a partition has {part.numel:,} items, but the parameter shapes give it {expected:,}")


def _foreign(part: Tensor, message: str) -> CheckpointError:
    return refusal(Code.MIXED_SHARDS, _path(part), message, SAME_SAVE)
