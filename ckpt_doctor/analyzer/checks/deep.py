"""The checks of `--deep`, which read every byte: CRCs, NaN and infinity."""

from collections.abc import Iterator, Sequence, Set

from ckpt_doctor.analyzer.checks.damage import Damage
from ckpt_doctor.analyzer.statistics import statistics
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.parallel import DEFAULT_JOBS, Progress, in_threads
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.core.values.tree import walk
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.loaders.formats.file import File, size_of
from ckpt_doctor.loaders.layouts.weights import find_aliases


def check_deeply(loaded: Loaded, progress: Progress | None) -> list[Damage]:
    """Check the CRCs of all files, then the values of all floating-point tensors, the optimizer's among them."""
    deep = _Deep(progress)
    storages = {file: deep.storages_of(file) for file in loaded.files}
    joined = [*loaded.checkpoints, *loaded.states]
    # Of sharded tensors only the merged values count: the padding between them may hold anything.
    trees = [
        (c.path, c.files, {**c.weights, **c.moments()} if c.state is None else c.state) for c in joined if not c.faults
    ]
    members = {file for each in joined for file in each.files if each.weights or each.faults or each.state is not None}
    trees += [(file.path, [file], file.root) for file in loaded.files if file.pickles and file not in members]
    padded = {tensor for each in joined for tensor in each.padded}
    tensors = [(path, deep.floats_in(tree, inside, path, padded)) for path, inside, tree in trees]

    deep.total = sum(storage.size for each in storages.values() for storage in each)
    deep.total += sum(tensor.nbytes for _, each in tensors for tensor in each.values())
    holders = {p.storage: name for _, each in tensors for name, tensor in each.items() for p in tensor.pieces}
    damage = [found for file, each in storages.items() for found in deep.check_crcs(file, each, holders)]
    for path, floats in tensors:
        deep.findings += deep.check_finite(path, floats)
    return damage + [Damage(finding) for finding in deep.findings]


class _Deep:
    def __init__(self, progress: Progress | None) -> None:
        self.findings: list[Finding] = []
        self.total = self._done = 0
        self._progress = progress

    def _advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, self.total)

    def storages_of(self, file: File) -> list[Storage]:
        try:
            storages = [storage for storage in file.get_storages() if storage.crc and not storage.lost]
            require_proportionate(sum(storage.size for storage in storages), file.source.size, file.path)
        except CheckpointError as failure:
            self.findings.append(failure.finding)
            return []
        return sorted(storages, key=lambda storage: storage.offset)

    def floats_in(self, tree: object, files: Sequence[File], path: str, padded: Set[Tensor]) -> dict[str, Tensor]:
        try:
            found = {
                name or "tensor": value
                for name, value in walk(tree)
                if isinstance(value, Tensor) and (value.dtype.is_float or value.dtype.is_complex) and value.is_whole
            }
            aliases = find_aliases(found)
            found = {name: tensor for name, tensor in found.items() if name not in aliases and tensor not in padded}
            require_proportionate(sum(tensor.nbytes for tensor in found.values()), size_of(files), path)
        except CheckpointError as failure:
            self.findings.append(failure.finding)
            return {}
        return found

    def check_crcs(self, file: File, storages: list[Storage], holders: dict[Storage, str]) -> Iterator[Damage]:
        changed, checked = [], 0
        try:
            for storage, crc in zip(storages, in_threads(Storage.computed_crc, storages, DEFAULT_JOBS), strict=True):
                self._advance(storage.size)
                checked += 1
                if crc != storage.crc:
                    changed.append(storage)
        except CheckpointError as failure:
            yield Damage(failure.finding, storages[checked : checked + 1])
        if changed:
            names = (f"{each.name} ({holders[each]})" if each in holders else each.name for each in changed)
            message = f"the bytes of {counted(len(changed), 'storage')} changed after saving: {listed(names)}"
            help = "copy the file again from where it was saved"
            yield Damage(error(Code.CHECKSUM_MISMATCH, file.path, message, help), changed)

    def check_finite(self, path: str, tensors: dict[str, Tensor]) -> Iterator[Finding]:
        spoiled = []
        try:
            results = in_threads(statistics, tensors.values(), DEFAULT_JOBS)
            for (name, tensor), found in zip(tensors.items(), results, strict=True):
                self._advance(tensor.nbytes)
                if found.nan or found.infinite:
                    spoiled.append(f"{name} ({found.nan:,} NaN, {found.infinite:,} infinite)")
        except CheckpointError as failure:
            yield failure.finding
        if spoiled:
            message = f"{counted(len(spoiled), 'tensor holds', 'tensors hold')} NaN or infinity: {listed(spoiled, 20)}"
            yield warning(Code.NON_FINITE, path, message, "unless these are masks, go back to an earlier checkpoint")
