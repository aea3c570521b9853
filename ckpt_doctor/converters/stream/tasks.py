"""The units of streaming work, and doing one. Tasks are picklable, and doing one twice is harmless."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from math import prod
from operator import methodcaller
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ckpt_doctor.core.io.fetching import NOTHING_FETCHED, Fetched, fetching
from ckpt_doctor.core.io.sources import Extent, ReadAhead, Reader, Zeros
from ckpt_doctor.core.io.storages import BLOCK, Storage
from ckpt_doctor.core.parallel import in_threads
from ckpt_doctor.core.tensors.computed import Computed
from ckpt_doctor.core.tensors.dtypes import DTYPES, FLOAT32, DType
from ckpt_doctor.core.tensors.recipes import Region, Shape, Tensor, row_major
from ckpt_doctor.core.tensors.tiling import remote_extents

_SMALL_WRITE = 1 << 16
_WORTH_SENDING = 1 << 18
_WORTH_A_REQUEST = 1 << 17


class Copy(NamedTuple):
    """Bytes `start` to `stop` of a storage go to `offset` of the file `target`."""

    start: int
    stop: int
    target: str
    offset: int
    stored: DType
    dtype: DType
    name: str


class Stretch(NamedTuple):
    """Bytes `start` to `stop` of a storage, read once for all its copies, which are sorted by start."""

    storage: Storage
    start: int
    stop: int
    copies: list[Copy]
    is_checked: bool


class OutputCrc(NamedTuple):
    """The CRC of one write."""

    target: str
    offset: int
    length: int
    crc: int


@dataclass
class Done:
    """What performing a task gave."""

    written: int = 0
    crcs: list[int] = field(default_factory=list)
    """One for each stretch."""
    overflowed: list[str] = field(default_factory=list)
    output_crcs: list[OutputCrc] = field(default_factory=list)


class Task(ABC):
    stretches: list[Stretch]
    """What it reads in ascending order, and gives the CRCs of."""

    @property
    @abstractmethod
    def targets(self) -> list[str]:
        """The output files that it writes to."""

    @property
    @abstractmethod
    def input_path(self) -> str:
        """A file that it reads, for messages."""

    @abstractmethod
    def only_for(self, target: str) -> "Task":
        """The same task, but writing to just this one of its targets."""

    @abstractmethod
    def extents(self) -> Iterable[Extent]:
        """What to fetch for it, if its inputs are remote."""

    @abstractmethod
    def _write(self, fetched: Fetched, writer: "_Writer", done: Done) -> None: ...

    def perform(self, fetched: Fetched = NOTHING_FETCHED, with_output_crcs: bool = False) -> Done:
        done = Done()
        with closing(_Writer(done, with_output_crcs)) as writer:
            self._write(fetched, writer, done)
            writer.flush()
        return done


@dataclass
class Sweep(Task):
    """Copies neighbouring stretches of one source, in ascending order."""

    stretches: list[Stretch]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(copy.target for stretch in self.stretches for copy in stretch.copies))

    @property
    def input_path(self) -> str:
        return self.stretches[0].storage.source.path

    def only_for(self, target: str) -> "Sweep":
        stretches = []
        for stretch in self.stretches:
            stretches.append(stretch._replace(copies=[copy for copy in stretch.copies if copy.target == target]))
        return Sweep(stretches)

    def extents(self) -> Iterable[Extent]:
        if self.stretches[0].storage.source.is_remote:
            for storage, start, stop, _, _ in self.stretches:
                yield from storage.extents(start, stop)

    def _write(self, fetched: Fetched, writer: "_Writer", done: Done) -> None:
        last = self.stretches[-1]
        with fetched.open(last.storage.source) as reader:
            # Reading ahead saves calls and costs copies, which for large stretches is a bad trade.
            size = sum(stretch.stop - stretch.start for stretch in self.stretches)
            is_worth_it = len(self.stretches) > 1 and size < len(self.stretches) * _WORTH_A_REQUEST
            if is_worth_it and not reader.source.is_remote:
                reader = ReadAhead(reader, BLOCK, last.storage.end_of(last.stop))
            for stretch in self.stretches:
                done.crcs.append(_copy_stretch(stretch, reader, writer, done))


@dataclass
class Tile(Task):
    """Rearranges the items of one region of a tensor. `shape` and `offset` are those of the whole tensor."""

    part: Tensor
    region: Region
    shape: Shape
    target: str
    offset: int
    name: str
    stretches: list[Stretch] = field(default_factory=list)
    """At most one for each storage."""

    @property
    def targets(self) -> list[str]:
        return [self.target]

    @property
    def input_path(self) -> str:
        return _path_of(self.part)

    def only_for(self, target: str) -> "Tile":
        return self

    def extents(self) -> Iterable[Extent]:
        return remote_extents(self.part)

    def _write(self, fetched: Fetched, writer: "_Writer", done: Done) -> None:
        from ckpt_doctor.core.tensors.reading import read_tile

        part, crcs = self.part, _Crcs(self.stretches)
        items = read_tile(part, fetched, crcs.add).reshape(-1)
        done.crcs += crcs.found.values()
        data = _cast_bytes(items, part.stored, part.dtype, self.name, done)
        offsets = self._row_offsets()
        length = len(data) // len(offsets)
        for row, offset in enumerate(offsets):
            writer.write(self.target, offset, data[row * length : (row + 1) * length])
        is_last = all(axis.stop == size for axis, size in zip(self.region, self.shape, strict=True))
        if is_last and len(offsets) > 1:
            writer.send(self.offset, prod(self.shape) * part.dtype.size)

    def _row_offsets(self) -> list[int]:
        """Where each contiguous row of the region starts in the output. A row spans the axes from the last cut one."""
        last_cut = max((axis for axis, size in enumerate(self.shape) if len(self.region[axis]) < size), default=0)
        offsets = [self.offset]
        for axis, stride in enumerate(row_major(self.shape)):
            indices = self.region[axis] if axis < last_cut else self.region[axis][:1]
            steps = [index * stride * self.part.dtype.size for index in indices]
            offsets = [offset + step for offset in offsets for step in steps]
        return offsets


class _Crcs:
    """The CRCs of some stretches, from the bytes that are read for a tile anyway."""

    def __init__(self, stretches: list[Stretch]) -> None:
        self._unseen = {stretch.storage: range(stretch.start, stretch.stop) for stretch in stretches}
        self.found = dict.fromkeys(self._unseen, 0)

    def add(self, storage: Storage, start: int, data: memoryview) -> None:
        unseen = self._unseen.get(storage)
        if unseen and start <= unseen.start:
            new = data[unseen.start - start : unseen.stop - start]
            self.found[storage] = crc32(new, self.found[storage])
            self._unseen[storage] = unseen[len(new) :]


@dataclass
class ComputedTile(Task):
    """Computes some rows of a tensor, and rounds them. `offset` is that of the whole tensor."""

    tensor: Computed
    rows: range
    target: str
    offset: int
    name: str
    stretches: list[Stretch] = field(default_factory=list)
    """None: a sweep checks the storages of its inputs."""

    @property
    def targets(self) -> list[str]:
        return [self.target]

    @property
    def input_path(self) -> str:
        return _path_of(self.tensor.formula.inputs[0])

    def only_for(self, target: str) -> "ComputedTile":
        return self

    def extents(self) -> Iterable[Extent]:
        return ()  # Only the formula knows what it reads.

    def _write(self, fetched: Fetched, writer: "_Writer", done: Done) -> None:
        formula, dtype = self.tensor.formula, self.tensor.dtype
        offset = self.offset + self.rows.start * formula.row_length * dtype.size
        for block in formula.blocks(self.rows):
            exact = FLOAT32 if block.itemsize == FLOAT32.size else DTYPES["float64"]
            data = _cast_bytes(block.reshape(-1).view(exact.opaque), exact, dtype, self.name, done)
            writer.write(self.target, offset, data)
            offset += len(data)


def perform_all(
    tasks: Iterable[Task], jobs: int, connections: int, with_output_crcs: bool
) -> Generator[tuple[Task, Done], None, None]:
    """Perform tasks in threads, with their remote bytes fetched ahead, and give each with its result, in order."""

    def perform(ready: tuple[Task, Fetched]) -> tuple[Task, Done]:
        task, fetched = ready
        return task, task.perform(fetched, with_output_crcs)

    with closing(fetching(tasks, methodcaller("extents"), connections)) as ready:
        yield from in_threads(perform, ready, jobs)


def _path_of(tensor: Tensor) -> str:
    sources = (piece.storage.source for piece in tensor.pieces)
    return next((source.path for source in sources if not isinstance(source, Zeros)), Zeros.path)


def _copy_stretch(stretch: Stretch, reader: Reader, writer: "_Writer", done: Done) -> int:
    """Read a stretch once, write each of its copies, and give its CRC."""
    storage, position, stop, copies, is_checked = stretch
    crc, waiting = 0, copies[::-1]
    active: list[Copy] = []
    for block in storage.blocks(reader, position, stop):
        end = position + len(block)
        if is_checked:
            crc = crc32(block, crc)
        while waiting and waiting[-1].start < end:
            active.append(waiting.pop())
        for copy in active:
            start, copy_stop, target, offset, stored, dtype, _ = copy
            data = block[max(start - position, 0) : copy_stop - position]
            if storage.big_endian or dtype != stored:
                data = _converted(data, copy, storage.big_endian, done)
            if start < position:
                offset += (position - start) // stored.size * dtype.size
            writer.write(target, offset, data)
        if end < stop:
            active = [copy for copy in active if copy.stop > end]
        position = end
    return crc


def _converted(data: memoryview, copy: Copy, big_endian: bool, done: Done) -> memoryview:
    import numpy as np

    from ckpt_doctor.core.tensors.casting import swap_bytes

    raw = np.frombuffer(data, np.uint8)
    items = (swap_bytes(raw, copy.stored) if big_endian else raw).view(copy.stored.opaque)
    return _cast_bytes(items, copy.stored, copy.dtype, copy.name, done)


def _cast_bytes(items: Any, stored: DType, dtype: DType, name: str, done: Done) -> memoryview:
    from ckpt_doctor.core.tensors.casting import cast, overflowed

    result = cast(items, stored, dtype)
    if overflowed(items, result, stored, dtype):
        done.overflowed.append(name)
    return memoryview(result.view("u1").data)


class _Writer:
    """Joins small neighbouring writes into one request."""

    def __init__(self, done: Done, with_crcs: bool) -> None:
        self._done, self._with_crcs = done, with_crcs
        self._target, self._descriptor = "", -1
        self._held, self._held_at = bytearray(), 0

    def write(self, target: str, offset: int, data: memoryview) -> None:
        if target != self._target:
            self.flush()
            self.close()
            self._target, self._descriptor = target, os.open(target, os.O_WRONLY)
        if offset != self._held_at + len(self._held) or len(self._held) >= BLOCK:
            self.flush()
            self._held_at = offset
        if len(data) < _SMALL_WRITE:
            self._held += data
        else:
            self._write(offset, data)
        self._done.written += len(data)

    def flush(self) -> None:
        if self._held:
            held, self._held = self._held, bytearray()
            self._write(self._held_at, memoryview(held))

    def _write(self, offset: int, data: memoryview) -> None:
        if self._with_crcs:
            self._done.output_crcs.append(OutputCrc(self._target, offset, len(data), crc32(data)))
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)
        self.send(offset, written)

    def send(self, offset: int, length: int) -> None:
        """Start the write-back of a long range, so the disk works while we read instead of during the closing sync."""
        if length >= _WORTH_SENDING and sys.platform == "linux":
            os.posix_fadvise(self._descriptor, offset, length, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
