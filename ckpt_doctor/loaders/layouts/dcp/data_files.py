"""Opens the items in the data files of a distributed checkpoint. Each item is a torch zip."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.io.fetching import NOTHING_FETCHED, REQUEST_BYTES, Fetched, fetching
from ckpt_doctor.core.io.sources import Extent, Reader
from ckpt_doctor.core.io.storages import ZIP_HEADER_MAGIC, Storage
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.geometry import boxes_of
from ckpt_doctor.core.tensors.recipes import Box, Shape, Tensor
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.torch.zip import load_zip
from ckpt_doctor.loaders.layouts.dcp.likeness import Likeness
from ckpt_doctor.loaders.layouts.dcp.metadata import Item

_END_OF_AN_ITEM = 8 << 10
"""Enough for what torch writes before a chunk's values, or after them."""
_WORTH_A_REQUEST = 512 << 10
_OTHER_SAVE = "it is from another save than .metadata: use files from one and the same save"


class Wanted(NamedTuple):
    """An item, and the chunk that the metadata says it is."""

    item: Item
    name: str
    dtype: DType
    shape: Shape


class DataFiles:
    """`path` is the checkpoint's, and `files` its data files by name."""

    def __init__(self, path: str, metadata_path: str, files: Mapping[str, File], cache: FileCache) -> None:
        self._path, self._metadata_path, self.files, self._cache = path, metadata_path, files, cache
        self.is_remote = any(file.source.is_remote for file in files.values())
        self._likenesses: dict[tuple[int, DType, Shape], Likeness | None] = {}
        self._boxes: dict[Wanted, list[Box]] = {}

    def missing(self, name: str) -> Finding:
        if "/" in name:
            return corrupt(self._metadata_path, f"it names {name}, which is not a file in its own folder").finding
        return error(
            Code.MISSING_FILE, f"{self._path}/{name}", ".metadata lists it, but it is missing", FETCH_FROM_NODE
        )

    def values(self, items: Iterable[Item]) -> dict[Item, Value | CheckpointError]:
        """What the items hold, or why it cannot be read."""
        opened = self._open_all(items)
        return {item: inner if isinstance(inner, CheckpointError) else inner.root for item, inner in opened}

    def read_ahead(self, chunks: Iterable[Wanted]) -> None:
        """Read and check many chunks file by file, which is faster than one tensor at a time."""
        unread = sorted((chunk for chunk in chunks if chunk not in self._boxes), key=lambda chunk: chunk.item)
        with closing(self._fetching_ends(unread)) as ready:
            for (_, fetched), pairs in groupby(ready, lambda pair: (pair[0].item.file, pair[1])):
                inside = [chunk for chunk, _ in pairs]
                last = max((chunk.item for chunk in inside), key=lambda item: item.offset + item.length)
                with fetched.open(self._file(last).source) as reader:
                    self._boxes |= {chunk: self._read_chunk(reader, chunk) for chunk in inside}

    def boxes(self, chunks: list[Wanted]) -> list[list[Box]]:
        """The values of each chunk. Raises `CheckpointError` for an item that is not the chunk it should be."""
        self.read_ahead(chunks)
        return [self._boxes[chunk] for chunk in chunks]

    def storages(self, chunks: list[Wanted], others: list[Item]) -> Iterator[Storage]:
        """The storages of some chunks, and of some items that are no tensors."""
        yield from (box.storage for boxes in self.boxes(chunks) for box in boxes)
        for _, inner in self._open_all(others):
            if isinstance(inner, CheckpointError):
                raise inner
            yield from inner.get_storages()

    def _open_all(self, items: Iterable[Item]) -> Iterator[tuple[Item, File | CheckpointError]]:
        for item, fetched in fetching(sorted(set(items)), lambda item: self._extents(item, REQUEST_BYTES)):
            inner: File | CheckpointError
            try:
                with fetched.open(self._file(item).source) as reader:
                    inner = self._open(reader, item)
            except CheckpointError as failure:
                inner = failure
            yield item, inner

    def _fetching_ends(self, chunks: list[Wanted]) -> Generator[tuple[Wanted, Fetched], None, None]:
        """Fetch what lies around the chunks' values. Short ones come whole, if neighbours can share the request."""
        if not (self.is_remote and chunks):
            return ((chunk, NOTHING_FETCHED) for chunk in chunks)
        in_file = Counter(chunk.item.file for chunk in chunks)
        longest = {name: _WORTH_A_REQUEST if count > 1 else 0 for name, count in in_file.items()}
        return fetching(chunks, lambda chunk: self._extents(chunk.item, longest[chunk.item.file]))

    def _extents(self, item: Item, longest: int) -> list[Extent]:
        """All of an item of up to `longest` bytes, and both ends of a longer one."""
        if item.file not in self.files:
            return []
        source = self.files[item.file].source
        if item.length <= max(longest, 2 * _END_OF_AN_ITEM):
            return [Extent(source, item.offset, item.length)]
        starts = item.offset, item.offset + item.length - _END_OF_AN_ITEM
        return [Extent(source, start, _END_OF_AN_ITEM) for start in starts]

    def _read_chunk(self, reader: Reader, chunk: Wanted) -> list[Box]:
        item, name, dtype, shape = chunk
        likeness = self._likenesses.get((item.length, dtype, shape))
        if likeness and (box := likeness.box_of(reader, item)):
            self._record_pickles(item, likeness.file)
            return [box]
        inner = self._open(reader, item)
        part = inner.root
        if not isinstance(part, Tensor) or (part.shape, part.stored) != (shape, dtype):
            message = f"the item at byte {item.offset:,} is not {name}'s {dtype} chunk of {list(shape)}"
            raise refusal(Code.MIXED_SHARDS, inner.path, message, _OTHER_SAVE)
        if (item.length, dtype, shape) not in self._likenesses:
            self._likenesses[item.length, dtype, shape] = Likeness.of(reader, item, inner, part)
        return boxes_of(part)

    def _file(self, item: Item) -> File:
        """The file of an item. Raises `CheckpointError` if it is missing, or ends before the item does."""
        if item.file not in self.files:
            raise CheckpointError(self.missing(item.file))
        file = self.files[item.file]
        if item.offset + item.length > file.source.size:
            file.require_intact()
        return file

    def _open(self, reader: Reader, item: Item) -> File:
        path, end = reader.source.path, item.offset + item.length
        if reader.read(item.offset, min(4, item.length)) != ZIP_HEADER_MAGIC:
            if reader.read(8, 1) == b"{":
                message = "its items are stored as safetensors"
                raise refusal(Code.UNSUPPORTED_LAYOUT, path, message, "load it with torch.distributed.checkpoint")
            raise refusal(Code.MIXED_SHARDS, path, f"no item starts at byte {item.offset:,}", _OTHER_SAVE)
        inner = load_zip(reader, self._cache.pickles, item.offset, end)
        self._record_pickles(item, inner)
        if inner.errors and inner.errors[0].code == Code.TRUNCATED:
            raise refusal(Code.MIXED_SHARDS, path, f"no item ends at byte {end:,}", _OTHER_SAVE)
        inner.require_intact()
        return inner

    def _record_pickles(self, item: Item, inner: File) -> None:
        """Give an item's pickles to its data file, so that a scan judges them."""
        known = self.files[item.file].pickles
        for pickle in inner.pickles:
            if pickle not in known:
                known.append(pickle)
