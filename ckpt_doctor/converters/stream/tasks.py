"""The units of streaming work, and doing one. Tasks are picklable, and doing one twice is harmless."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ckpt_doctor.core.io.sources import ReadAhead, Reader
from ckpt_doctor.core.io.storages import BLOCK, Storage
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import Tensor, row_major

if TYPE_CHECKING:
    from ckpt_doctor.core.tensors.recipes import Region

ZIP_HEADER_ROOM = 1024
_SMALL_WRITE = 1 << 16
_WORTH_SENDING = 1 << 18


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


class Sweep(NamedTuple):
    """Neighbouring stretches of one source, in ascending order."""

    stretches: list[Stretch]


class Tile(NamedTuple):
    """A region of a tensor whose items have to be rearranged. `offset` is that of the whole tensor."""

    tensor: Tensor
    region: "Region"
    target: str
    offset: int
    name: str


Task = Sweep | Tile


@dataclass
class Done:
    written: int = 0
    crcs: list[int] = field(default_factory=list)
    """One for each stretch."""
    overflowed: list[str] = field(default_factory=list)


def perform(task: Task) -> Done:
    done = Done()
    with _writing(done) as writer:
        if isinstance(task, Sweep):
            _sweep(task, writer, done)
        else:
            _tile(task, writer, done)
    return done


def _sweep(task: Sweep, writer: "_Writer", done: Done) -> None:
    last = task.stretches[-1]
    with last.storage.source.open() as opened:
        reader: Reader = opened
        if len(task.stretches) > 1:
            start = task.stretches[0].storage.offset
            end = min(last.storage.offset + ZIP_HEADER_ROOM + last.stop, opened.source.size)
            if not task.stretches[0].start:
                opened.expect(start, end - start)
            reader = ReadAhead(opened, BLOCK, end)
        for stretch in task.stretches:
            done.crcs.append(_copy_stretch(stretch, reader, writer, done))


def _copy_stretch(stretch: Stretch, reader: Reader, writer: "_Writer", done: Done) -> int:
    storage, position, crc = stretch.storage, stretch.start, 0
    waiting = stretch.copies[::-1]
    active: list[Copy] = []
    for block in storage.blocks(reader, stretch.start, stretch.stop):
        end = position + len(block)
        if stretch.is_checked:
            crc = crc32(block, crc)
        while waiting and waiting[-1].start < end:
            active.append(waiting.pop())
        for copy in active:
            begin = max(copy.start, position)
            data = block[begin - position : copy.stop - position]
            if copy.dtype != copy.stored or storage.big_endian:
                data = _converted(data, copy, storage.big_endian, done)
            writer.write(copy.target, copy.offset + (begin - copy.start) // copy.stored.size * copy.dtype.size, data)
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


def _tile(task: Tile, writer: "_Writer", done: Done) -> None:
    from ckpt_doctor.core.tensors.reading import read_stored

    tensor, region = task.tensor, task.region
    data = _cast_bytes(read_stored(tensor, region).reshape(-1), tensor.stored, tensor.dtype, task.name, done)
    # The axes from the last partial one on are contiguous in the output.
    partial = max((axis for axis, size in enumerate(tensor.shape) if len(region[axis]) < size), default=0)
    offsets = [task.offset]
    for axis, (indices, stride) in enumerate(zip(region, row_major(tensor.shape), strict=True)):
        steps = [index * stride * tensor.dtype.size for index in (indices if axis < partial else indices[:1])]
        offsets = [offset + step for offset in offsets for step in steps]
    length = len(data) // len(offsets)
    for row, offset in enumerate(offsets):
        writer.write(task.target, offset, data[row * length : (row + 1) * length])


class _Writer:
    """Joins small neighbouring writes into one request."""

    def __init__(self, done: Done) -> None:
        self._done = done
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
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)
        if written >= _WORTH_SENDING and sys.platform == "linux":
            # This starts the write-back, so the disk works while we read instead of during the closing sync.
            os.posix_fadvise(self._descriptor, offset, written, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


@contextmanager
def _writing(done: Done) -> Iterator[_Writer]:
    writer = _Writer(done)
    try:
        yield writer
        writer.flush()
    finally:
        writer.close()
