"""Turns placed tensors into tasks that read each file in order, in large requests."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, zip_longest
from math import prod
from operator import attrgetter

from ckpt_doctor.converters.stream.tasks import ComputedTile, Copy, Stretch, Sweep, Task, Tile
from ckpt_doctor.converters.writers.base import Placement
from ckpt_doctor.core.io.fetching import REQUEST_BYTES
from ckpt_doctor.core.io.sources import Zeros
from ckpt_doctor.core.io.spool import checked_copy, needs_spool
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.geometry import as_runs, boxes_of, count_runs
from ckpt_doctor.core.tensors.operations import crop
from ckpt_doctor.core.tensors.recipes import Run, Tensor
from ckpt_doctor.core.tensors.tiling import regions, tile_shape

_TASK_BYTES = 16 << 20
_COMPUTED_ITEMS = 1 << 21
_STRETCHES_PER_TASK = 4096
_GAP_WORTH_READING = 1 << 16
_WIDEST_ITEM = 16
_ROW_WORTH_COPYING = 1 << 18


class Schedule:
    """The work of filling the output files, sorted into plain copies by storage and tensors to rearrange or compute."""

    def __init__(self, placements: Iterable[tuple[str, Placement]]) -> None:
        """Each placement comes with the path of its output file."""
        self.total = 0
        self.unchecked = 0
        """Bytes that no CRC vouches for. Known once all tasks have been drawn."""
        self._copies: dict[Storage, list[Copy]] = {}
        self._tiled: list[tuple[str, Placement, list[Tensor]]] = []
        self._formula_inputs: set[Tensor] = set()
        self._tiled_bytes: dict[Storage, int] = {}
        self._tiled_names: dict[Storage, str] = {}
        self._checked_to: dict[Storage, int] = {}
        """How far the tasks so far have read a storage of tiles for its CRC."""
        self._checked_copies: dict[Storage, Storage] = {}
        for target, placement in placements:
            self._add(target, placement)

    def _add(self, target: str, placement: Placement) -> None:
        name, tensor, offset = placement
        self.total += tensor.nbytes
        if isinstance(tensor, Computed) or (runs := _plain_copies(tensor)) is None:
            self._add_tiled(target, placement)
            return
        stored, dtype = tensor.stored, tensor.dtype
        for storage, first, length, start in runs:
            begin = first * stored.size
            copy = Copy(begin, begin + length * stored.size, target, offset + start * dtype.size, stored, dtype, name)
            self._copies.setdefault(storage, []).append(copy)

    def _add_tiled(self, target: str, placement: Placement) -> None:
        if isinstance(placement.tensor, Computed):
            # Each input counts once, though all the experts that are cut from one fused weight read it.
            inputs = [each for each in placement.tensor.formula.inputs if each not in self._formula_inputs]
            self._formula_inputs.update(inputs)
        else:
            inputs = [placement.tensor]
        self._tiled.append((target, placement, inputs))
        for tensor in inputs:
            for box in boxes_of(tensor):
                wanted = min(box.span, prod(box.shape)) * tensor.stored.size
                self._tiled_bytes[box.storage] = self._tiled_bytes.get(box.storage, 0) + wanted
                self._tiled_names[box.storage] = placement.name

    @property
    def is_remote(self) -> bool:
        return any(storage.source.is_remote for storage in (*self._copies, *self._tiled_bytes))

    @property
    def computes_from_remote(self) -> bool:
        computed = (inputs for _, placement, inputs in self._tiled if isinstance(placement.tensor, Computed))
        return any(piece.storage.source.is_remote for each in chain.from_iterable(computed) for piece in each.pieces)

    def holder(self, storage: Storage) -> str:
        """The name of a tensor that lies in the storage."""
        return self._copies[storage][0].name if storage in self._copies else self._tiled_names[storage]

    def tasks(self, files_at_once: int) -> Iterator[Task]:
        """Give the sweeps, taking turns among `files_at_once` inputs, and then the tiles."""
        by_source: dict[object, list[Storage]] = {}
        for source, storages in groupby(self._copies, attrgetter("source")):
            by_source.setdefault(source, []).extend(storages)
        sweeps = [self._sweeps(storages) for storages in by_source.values()]
        for first in range(0, len(sweeps), files_at_once):
            for round_ in zip_longest(*sweeps[first : first + files_at_once]):
                yield from (task for task in round_ if task is not None)
        for target, (name, tensor, offset), inputs in self._tiled:
            if isinstance(tensor, Computed):
                for box in chain.from_iterable(map(boxes_of, inputs)):
                    yield from self._sweep_rest(box.storage)
                yield from _computed_tiles(tensor, target, offset, name)
                continue
            for region in regions(tensor.shape, tile_shape([tensor], is_written=True)):
                part = self._with_checked_copies(crop(tensor, region), name)
                yield from self._checked(Tile(part, region, tensor.shape, target, offset, name))
        for storage in self._tiled_bytes:
            yield from self._sweep_rest(storage)

    def _with_checked_copies(self, part: Tensor, name: str) -> Tensor:
        """Let each remote storage that passes through a temporary file anyway have its CRC taken there."""
        copies = self._checked_copies
        for piece in part.pieces:
            storage = piece.storage
            if not storage.source.is_remote or storage in copies or not piece.span:
                continue
            is_spooled = needs_spool(storage, scattered=piece.is_scattered(part.stored.size))
            if is_spooled and self._is_checked(storage, self._tiled_bytes[storage]):
                copies[storage] = checked_copy(storage, name)
                self._checked_to.setdefault(storage, storage.size)  # It needs no sweep, unless tiles have begun one.
        if not any(piece.storage in copies for piece in part.pieces):
            return part
        pieces = [piece._replace(storage=copies.get(piece.storage, piece.storage)) for piece in part.pieces]
        return replace(part, pieces=pieces)

    def _checked(self, tile: Tile) -> Iterator[Task]:
        """Give a tile, and see to the CRCs of its storages.

        Where it reads just the next bytes of a storage, as with shards of columns, it takes their CRC itself. Any other
        storage is swept first, which also brings it into the page cache.
        """
        own: dict[Storage, Stretch] = {}
        out_of_order = []
        for piece in tile.part.pieces:
            storage, start = piece.storage, piece.offset * tile.part.stored.size
            is_checked_copy = storage not in self._tiled_bytes
            if is_checked_copy or storage in self._copies or not piece.span:
                continue
            is_next = piece.is_dense and start == self._checked_to.get(storage, 0)
            if is_next and storage.deflated_size is None and self._is_checked(storage, self._tiled_bytes[storage]):
                stop = self._checked_to[storage] = start + piece.span * tile.part.stored.size
                own[storage] = Stretch(storage, own[storage].start if storage in own else start, stop, [], True)
            else:
                out_of_order.append(storage)
        for storage in out_of_order:
            if storage not in own:  # Or the sweep would come before the bytes that it goes on from.
                yield from self._sweep_rest(storage)
        tile.stretches = list(own.values())
        yield tile

    def _sweep_rest(self, storage: Storage) -> Iterator[Sweep]:
        """Read, for its CRC alone, what no task has checked of a storage of tiles."""
        if storage not in self._copies and self._checked_to.get(storage, 0) < storage.size:
            yield from self._sweeps([storage])
            self._checked_to[storage] = storage.size

    @staticmethod
    def _is_checked(storage: Storage, wanted: int) -> bool:
        """A CRC covers the whole storage, so the gaps are read too when most of it is wanted anyway."""
        is_cheap = 2 * wanted >= storage.size or storage.size <= _GAP_WORTH_READING
        return bool(storage.crc) and not storage.lost and is_cheap

    def _sweeps(self, storages: list[Storage]) -> Iterator[Sweep]:
        """Batch the stretches of one source's storages."""
        batch: list[Stretch] = []
        size = end = 0
        most = REQUEST_BYTES if storages[0].source.is_remote else _TASK_BYTES
        for storage in sorted(storages, key=attrgetter("offset")):
            for stretch in self._stretches(storage, most):
                _, start, stop, _, _ = stretch
                is_far = storage.offset + start > end + _GAP_WORTH_READING
                if batch and (is_far or size + stop - start > most or len(batch) == _STRETCHES_PER_TASK):
                    yield Sweep(batch)
                    batch, size = [], 0
                batch.append(stretch)
                size += stop - start
                end = storage.offset + (stop if storage.deflated_size is None else min(stop, storage.deflated_size))
        if batch:
            yield Sweep(batch)

    def _stretches(self, storage: Storage, most: int) -> Iterable[Stretch]:
        """Cut what has to be read of a storage into stretches of at most `most` bytes."""
        copies = self._copies.get(storage, [])
        is_one_tensor = len(copies) == 1 and copies[0].stop - copies[0].start == storage.size
        if is_one_tensor and storage.size <= most and storage.crc and not storage.lost:
            return (Stretch(storage, 0, storage.size, copies, True),)  # Of many small tensors, nearly all end here.
        return self._cut(storage, sorted(copies, key=attrgetter("start")), most)

    def _cut(self, storage: Storage, copies: list[Copy], most: int) -> Iterator[Stretch]:
        spans = _spans(copies)
        wanted = sum(stop - start for start, stop in spans) + self._tiled_bytes.get(storage, 0)
        is_checked = self._is_checked(storage, wanted)
        if is_checked:
            spans = [(self._checked_to.get(storage, 0), storage.size)]
        elif not isinstance(storage.source, Zeros):
            self.unchecked += wanted
        if storage.deflated_size is not None and spans:
            yield Stretch(storage, spans[0][0], spans[-1][1], copies, is_checked)  # It inflates only from its start.
            return
        waiting = copies[::-1]
        active: list[Copy] = []
        for begin, end in spans:
            for start in range(begin, end, most):
                stop = min(start + most, end)
                active = [copy for copy in active if copy.stop > start]
                while waiting and waiting[-1].start < stop:
                    active.append(waiting.pop())
                yield Stretch(storage, start, stop, active, is_checked)


def _plain_copies(tensor: Tensor) -> list[Run] | None:
    """Give a tensor as runs, or None if it takes tiles.

    Boxes with long rows, such as the halves of fused experts, are copied row by row, which reads them only once.
    """
    runs = tensor.runs()
    if runs is not None:
        return runs
    boxes = boxes_of(tensor)
    if any(box.conj or box.neg for box in boxes):
        return None
    rows = sum(count_runs(box, tensor.shape) for box in boxes)
    if tensor.numel * tensor.stored.size < rows * _ROW_WORTH_COPYING:
        return None
    return [run for box in boxes for run in as_runs(box, tensor.shape)]


def _spans(copies: list[Copy]) -> list[tuple[int, int]]:
    """The ranges to read. Each starts on a boundary of every dtype, so that no block splits an item."""
    spans: list[tuple[int, int]] = []
    for copy in copies:
        if spans and copy.start <= spans[-1][1] + _GAP_WORTH_READING:
            spans[-1] = spans[-1][0], max(spans[-1][1], copy.stop)
        else:
            spans.append((copy.start - copy.start % _WIDEST_ITEM, copy.stop))
    return spans


def _computed_tiles(tensor: Computed, target: str, offset: int, name: str) -> Iterator[ComputedTile]:
    if not tensor.numel:
        return
    rows = range(tensor.numel // tensor.formula.row_length)
    step = max(1, _COMPUTED_ITEMS // tensor.formula.row_length)
    for first in rows[::step]:
        yield ComputedTile(tensor, rows[first : first + step], target, offset, name)
