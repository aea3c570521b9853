"""The checks of `--deep`, which read every byte: CRCs, NaN and infinity."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from ckpt_doctor.analyzer.checks.damage import Damage
from ckpt_doctor.analyzer.checks.screening import screen
from ckpt_doctor.analyzer.statistics import statistics
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, warning
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted, listed
from ckpt_doctor.core.values.tree import walk
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.loaders.formats.file import File, size_of
from ckpt_doctor.loaders.layouts.weights import find_aliases


class DeepResult(NamedTuple):
    damage: list[Damage]
    finite: Set[Storage]
    """The storages of floats in which every value is finite."""


def check_deeply(loaded: Loaded, progress: Progress | None) -> DeepResult:
    """Check the CRCs of all files, then the values of all floating-point tensors, the optimizer's among them.

    One pass over the storages does both. Only tensors in a storage where it saw NaN or infinity are then read by name.
    """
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

    damage = deep.check_storages(storages, [named for _, each in tensors for named in each.items()])
    suspects = [(path, deep.suspects_among(floats)) for path, floats in tensors]
    for path, floats in suspects:
        deep.findings += deep.check_finite(path, floats)
    return DeepResult(damage + [Damage(finding) for finding in deep.findings], deep.finite)


class _Deep:
    def __init__(self, progress: Progress | None) -> None:
        self.findings: list[Finding] = []
        self._total = self._done = 0
        self.finite: set[Storage] = set()
        self._progress = progress

    def _advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, self._total)

    def storages_of(self, file: File) -> list[Storage]:
        try:
            storages = [storage for storage in file.get_storages() if not storage.lost]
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

    def check_storages(self, by_file: dict[File, list[Storage]], tensors: list[tuple[str, Tensor]]) -> list[Damage]:
        """Check the CRCs, and note the storages in which every value is finite."""
        holders: dict[Storage, str] = {}
        dtypes: dict[Storage, set[DType]] = {}
        for name, tensor in tensors:
            is_as_stored = _is_as_stored(tensor)
            for piece in tensor.pieces:
                holders[piece.storage] = name
                if is_as_stored:
                    dtypes.setdefault(piece.storage, set()).add(tensor.dtype)
        files = {storage: file for file, each in by_file.items() for storage in each}
        wanted = [storage for storage in files if storage.crc or storage in dtypes]
        self._total += sum(storage.size for storage in wanted)
        damage: list[Damage] = []
        changed: dict[File, list[Storage]] = {}
        for storage, found in screen(wanted, dtypes):
            self._advance(storage.size)
            if found.failure:
                damage.append(Damage(found.failure.finding, [storage]))
                continue
            if found.is_finite and storage in dtypes:
                self.finite.add(storage)
            if found.crc != storage.crc:
                changed.setdefault(files[storage], []).append(storage)
        return damage + [_mismatch(file, storages, holders) for file, storages in changed.items()]

    def suspects_among(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that the pass over the storages has not shown to be finite."""
        suspects = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.dtype.has_numbers
            and not (_is_as_stored(tensor) and all(piece.storage in self.finite for piece in tensor.pieces))
        }
        self._total += sum(tensor.nbytes for tensor in suspects.values())
        return suspects

    def check_finite(self, path: str, tensors: dict[str, Tensor]) -> Iterator[Finding]:
        spoiled = []
        try:
            for (name, tensor), found in zip(tensors.items(), statistics(list(tensors.values())), strict=True):
                self._advance(tensor.nbytes)
                if found.nan or found.infinite:
                    spoiled.append(f"{name} ({found.nan:,} NaN, {found.infinite:,} infinite)")
        except CheckpointError as failure:
            yield failure.finding
        if spoiled:
            message = f"{counted(len(spoiled), 'tensor holds', 'tensors hold')} NaN or infinity: {listed(spoiled, 20)}"
            yield warning(Code.NON_FINITE, path, message, "unless these are masks, go back to an earlier checkpoint")


def _is_as_stored(tensor: Tensor) -> bool:
    """Whether its values are real numbers that can be judged by the bytes of its storages as they are."""
    is_plain = tensor.dtype == tensor.stored and tensor.dtype.has_numbers and not tensor.dtype.is_complex
    return is_plain and not any(piece.storage.big_endian for piece in tensor.pieces)


def _mismatch(file: File, changed: list[Storage], holders: dict[Storage, str]) -> Damage:
    names = (f"{each.name} ({holders[each]})" if each in holders else each.name for each in changed)
    message = f"the bytes of {counted(len(changed), 'storage')} changed after saving: {listed(names)}"
    help = "copy the file again from where it was saved"
    return Damage(error(Code.CHECKSUM_MISMATCH, file.path, message, help), changed)
