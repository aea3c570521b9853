"""Whether the ranks' files belong together. No such file records its rank, its step or its run outright."""

import re
from collections import Counter
from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.tensors.sampling import peek, sample_places
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_RANK_IN_NAME = re.compile(r"(?:rank|layer|expert)_([0-9]+)")


def check_inner_names(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A torch zip keeps the name that it was saved under."""
    for file in checkpoint.files:
        saved_as, named = _RANK_IN_NAME.findall(file.inner_name), _RANK_IN_NAME.findall(file.source.name)
        if saved_as and saved_as != named:
            message = f"it was saved as {file.inner_name}, so it is another rank's file"
            yield error(Code.MIXED_SHARDS, file.path, message, SAME_SAVE)


def check_duplicates(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Two ranks' shares of the weights are never equal, unless they are constant."""
    shares: dict[str, dict[Storage, Tensor]] = {}
    for tensor in checkpoint.weights.values():
        if isinstance(tensor, Tensor) and len(tensor.pieces) > 1:
            for piece in tensor.pieces:
                shares.setdefault(piece.storage.source.path, {})[piece.storage] = tensor
    alike: dict[tuple[object, ...], list[str]] = {}
    # DCP writes tied weights once under each name, maybe to two files, so there only shares of one tensor count.
    per_tensor = checkpoint.kind == "dcp"
    for path, storages in shares.items():
        marks = tuple((storage.size, storage.crc, per_tensor and id(tensor)) for storage, tensor in storages.items())
        alike.setdefault(marks, []).append(path)
    for paths in (paths for paths in alike.values() if len(paths) > 1):
        first_with: dict[str, str] = {}
        for path in paths:
            sample = _sample(*max(shares[path].items(), key=lambda share: share[0].size))
            if len(set(sample)) > 2 and (first := first_with.setdefault(repr(sample), path)) != path:
                message = f"it holds the same weights as {first.rpartition('/')[2]}, so one is a copy of the other"
                yield error(Code.MIXED_SHARDS, path, message, SAME_SAVE)


def _sample(storage: Storage, tensor: Tensor) -> list[float]:
    items = storage.size // tensor.stored.size
    whole = Tensor.filling(storage, tensor.stored, (items,))
    return [number for place in sample_places(0, items) for number in peek(whole, *place) or ()]


def check_step_counters(counters: list[Tensor], expected: int | None) -> Iterator[Finding]:
    """Parameters may have been stepped unequally often, but not exactly by the file that holds their counter."""
    steps: dict[str, list[int | None]] = {}
    for counter in counters:
        steps.setdefault(counter.pieces[0].storage.source.path if counter.pieces else "", []).append(as_count(counter))
    if sum(map(len, steps.values())) < 2 * len(steps) or any(len(set(found)) > 1 for found in steps.values()):
        return
    votes = Counter(found[0] or 0 for found in steps.values())
    usual = max(votes, key=lambda step: (votes[step], step == expected, step), default=0)
    for path, found in steps.items():
        if (found[0] or 0) != usual:
            yield error(
                Code.MIXED_SHARDS, path, f"it is from optimizer step {found[0]}, the rest from {usual}", SAME_SAVE
            )
