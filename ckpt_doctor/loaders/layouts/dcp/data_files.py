"""Opens the items in the data files of a distributed checkpoint. Each item is a torch zip."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt, error, refusal
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.io.sources import Reader
from ckpt_doctor.core.io.storages import ZIP_HEADER_MAGIC, Storage
from ckpt_doctor.core.parallel import REQUESTS_AT_ONCE, reading_each
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.geometry import boxes_of
from ckpt_doctor.core.tensors.recipes import Box, Shape, Tensor
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.formats.torch.zip import load_zip
from ckpt_doctor.loaders.layouts.dcp.likeness import Likeness
from ckpt_doctor.loaders.layouts.dcp.metadata import Item

T = TypeVar("T")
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
        self._read_ahead: dict[Wanted, list[Box]] = {}

    def missing(self, name: str) -> Finding:
        if "/" in name:
            return corrupt(self._metadata_path, f"it names {name}, which is not a file in its own folder").finding
        return error(
            Code.MISSING_FILE, f"{self._path}/{name}", ".metadata lists it, but it is missing", FETCH_FROM_NODE
        )

    def values(self, items: Iterable[Item]) -> dict[Item, Value | CheckpointError]:
        """What the items hold, or why it cannot be read."""

        def read(item: Item) -> Value | CheckpointError:
            try:
                with self._file(item).source.open() as reader:
                    return self._open(reader, item).root
            except CheckpointError as failure:
                return failure

        # Neighbouring items share a request, so each file's are read in turn.
        by_file = _by_file(sorted(set(items)), lambda item: item)
        done = reading_each(lambda inside: [(item, read(item)) for item in inside], by_file, self.is_remote)
        return {item: value for pairs in done for item, value in pairs}

    def read_ahead(self, chunks: Iterable[Wanted]) -> None:
        """Read and check many chunks file by file, which is faster than one tensor at a time."""
        unread = [chunk for chunk in chunks if chunk not in self._read_ahead]
        batches = _by_file(unread, lambda chunk: chunk.item)
        if self.is_remote and len(batches) < REQUESTS_AT_ONCE:
            batches = [[chunk] for chunk in unread]
        for read in reading_each(self._read_chunks, batches, self.is_remote):
            self._read_ahead |= read

    def boxes(self, chunks: list[Wanted]) -> list[list[Box]]:
        """The values of each chunk. Raises `CheckpointError` for an item that is not the chunk it should be."""
        self.read_ahead(chunks)
        boxes = [self._read_ahead[chunk] for chunk in chunks]
        for chunk in chunks:
            self._read_ahead.pop(chunk, None)
        return boxes

    def storages(self, items: list[Item]) -> Iterator[Storage]:
        """The storages of items that lie in one file."""
        for item in items:
            with self._file(item).source.open() as reader:
                inner = self._open(reader, item)
            yield from inner.get_storages()

    def _read_chunks(self, chunks: list[Wanted]) -> dict[Wanted, list[Box]]:
        """Read chunks that lie in one file."""
        last = max((chunk.item for chunk in chunks), key=lambda item: item.offset + item.length)
        with self._file(last).source.open() as reader:
            return {chunk: self._read_chunk(reader, chunk) for chunk in chunks}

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


def _by_file(members: Iterable[T], item_of: Callable[[T], Item]) -> list[list[T]]:
    by_file: dict[str, list[T]] = {}
    for member in members:
        by_file.setdefault(item_of(member).file, []).append(member)
    return list(by_file.values())
