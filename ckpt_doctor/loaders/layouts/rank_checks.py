"""Whether the ranks' files belong together. No such file records its rank, its step or its run outright."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import SAME_SAVE
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.tensors.sampling import peek, sample_places
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_RANK_IN_NAME = regex(r"(?:rank|layer|expert)_([0-9]+)")


def check_ranks(checkpoint: Checkpoint, *, repeats_ties: bool = False) -> Checkpoint:
    """Add a fault for each file of the weights that is another rank's, be it by its inner name or by its values.

    `repeats_ties` is for a layout that writes tied weights once under each name, maybe to two files.
    """
    misnamed = list(check_inner_names(checkpoint))
    used = {storage.source.path for storage in checkpoint.storages_of_weights()} if misnamed else set()
    faults = [finding for finding in misnamed if finding.path in used]
    if not faults:
        faults = list(_check_duplicates(checkpoint, repeats_ties))
    return checkpoint.adding(faults=faults, findings=[finding for finding in misnamed if finding.path not in used])


def check_inner_names(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Find files that were renamed to another rank. A torch zip keeps the name that it was saved under."""
    for file in checkpoint.files:
        saved_as, named = _RANK_IN_NAME.findall(file.inner_name), _RANK_IN_NAME.findall(file.source.name)
        if saved_as and saved_as != named:
            message = f"it was saved as {file.inner_name}, so it is another rank's file"
            yield error(Code.MIXED_SHARDS, file.path, message, SAME_SAVE)


def _check_duplicates(checkpoint: Checkpoint, repeats_ties: bool) -> Iterator[Finding]:
    """Find a rank file that is a copy of another. Two shares of the weights are never equal, unless constant."""
    shares: dict[str, dict[Storage, Tensor]] = {}
    for tensor in checkpoint.weights.values():
        if isinstance(tensor, Tensor) and len(tensor.pieces) > 1:
            for piece in tensor.pieces:
                shares.setdefault(piece.storage.source.path, {})[piece.storage] = tensor
    alike: dict[tuple[object, ...], list[str]] = {}
    for path, storages in shares.items():
        # Where ties are repeated, only the shares of one and the same tensor count as copies.
        marks = tuple((storage.size, storage.crc, repeats_ties and id(tensor)) for storage, tensor in storages.items())
        alike.setdefault(marks, []).append(path)
    for paths in alike.values():
        if len(paths) == 1:
            continue
        first_with: dict[str, str] = {}
        for path in paths:
            sample = _sample(*max(shares[path].items(), key=lambda share: share[0].size))
            first = first_with.setdefault(repr(sample), path)
            if first != path and len(set(sample)) > 2:
                message = f"it holds the same weights as {first.rpartition('/')[2]}, so one is a copy of the other"
                yield error(Code.MIXED_SHARDS, path, message, SAME_SAVE)


def _sample(storage: Storage, tensor: Tensor) -> list[float]:
    items = storage.size // tensor.stored.size
    whole = Tensor.filling(storage, tensor.stored, (items,))
    return [number for place in sample_places(0, items) for number in peek(whole, *place) or ()]
