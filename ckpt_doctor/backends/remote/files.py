"""Remote files and folders. Small reads share cached blocks; long ones are streamed."""

import threading
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing

from ckpt_doctor.backends.remote.errors import translating
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Reader, Source, changed
from ckpt_doctor.core.parallel import stop_if_abandoned

Chunks = Generator[bytes, None, None]
_BLOCK = 1 << 16
_LONGEST_CACHED_READ = 4 * _BLOCK
_BLOCKS_KEPT = 256


class RemoteFile(Source):
    is_remote = True

    @abstractmethod
    def fetch(self, start: int, stop: int) -> Chunks:
        """Exactly these bytes, as they arrive. Raises `input-changed` rather than mix two versions of the file."""

    def open(self) -> AbstractContextManager[Reader]:
        return closing(_RemoteReader(self))


class _Download:
    """One range on its way, taken in order."""

    def __init__(self, file: RemoteFile, start: int, stop: int) -> None:
        self.position, self.stop = start, stop
        self._path, self._chunks, self._held = file.path, file.fetch(start, stop), memoryview(b"")

    def fill(self, buffer: memoryview) -> None:
        with translating(self._path):
            while buffer:
                stop_if_abandoned()
                self._held = self._held or memoryview(next(self._chunks, b""))
                count = min(len(buffer), len(self._held))
                if not count:
                    raise changed(self._path)
                buffer[:count] = self._held[:count]
                buffer, self._held = buffer[count:], self._held[count:]
                self.position += count
            if self.position == self.stop:
                next(self._chunks, None)  # A response that is read to its end leaves the connection open for reuse.

    def close(self) -> None:
        self._chunks.close()


class _BlockCache:
    """The blocks last used, of all files together."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[RemoteFile, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        wanted = range(start - start % _BLOCK, stop, _BLOCK)
        with self._lock:
            blocks = {at: self._blocks[file, at] for at in wanted if (file, at) in self._blocks}
        if missing := [at for at in wanted if at not in blocks]:
            # A small file comes whole, and a short last block with its neighbour: a zip's directory lies there.
            first = 0 if file.size <= _LONGEST_CACHED_READ else min(missing[0], (file.size // _BLOCK - 1) * _BLOCK)
            last = file.size if file.size - missing[-1] < _LONGEST_CACHED_READ else missing[-1] + _BLOCK
            data = memoryview(bytearray(last - first))
            _Download(file, first, last).fill(data)
            blocks |= {first + at: bytes(data[at : at + _BLOCK]) for at in range(0, len(data), _BLOCK)}
        with self._lock:
            for at, block in blocks.items():
                self._blocks[file, at] = block
                self._blocks.move_to_end((file, at))
            while len(self._blocks) > _BLOCKS_KEPT:
                self._blocks.popitem(last=False)
        return b"".join(blocks[at][max(start - at, 0) : stop - at] for at in wanted)


_cache = _BlockCache()


class _RemoteReader(Reader):
    source: RemoteFile

    def __init__(self, source: RemoteFile) -> None:
        self.source = source
        self._download: _Download | None = None

    def expect(self, offset: int, length: int) -> None:
        if length > _LONGEST_CACHED_READ:
            self.close()
            self._download = _Download(self.source, offset, min(offset + length, self.source.size))

    def fill(self, buffer: memoryview, offset: int) -> None:
        self.source.require(offset, len(buffer))
        stop = offset + len(buffer)
        if self._download and self._download.position == offset and stop <= self._download.stop:
            self._download.fill(buffer)
        elif len(buffer) > _LONGEST_CACHED_READ:
            _Download(self.source, offset, stop).fill(buffer)
        elif buffer:
            buffer[:] = _cache.read(self.source, offset, stop)

    def close(self) -> None:
        if self._download:
            self._download.close()


Lister = Callable[[str], dict[str, RemoteFile | None]]
"""From a folder's path to what is directly inside it, by name. None stands for a folder."""


class RemoteFolder(Folder):
    def __init__(self, path: str, top: str, lister: Lister, parent: Folder | None = None) -> None:
        """`top` is the repository or bucket, which has no parent."""
        self.path, self._top, self._lister, self._parent = path, top, lister, parent

    def list(self) -> tuple[dict[str, Source], dict[str, Folder]]:
        with translating(self.path):
            entries = self._lister(self.path)
        files: dict[str, Source] = {name: file for name, file in entries.items() if file}
        inside = (name for name in entries if name not in files)
        return files, {name: RemoteFolder(self.join(name), self._top, self._lister, self) for name in inside}

    @property
    def parent(self) -> Folder | None:
        if self._parent is None and len(self.path) > len(self._top):
            self._parent = RemoteFolder(self.path.rpartition("/")[0], self._top, self._lister)
        return self._parent

    def locate(self, name: str) -> tuple[Folder, Source | None]:
        if name in self.files:
            return self, self.files[name]
        if name not in self.folders:
            raise refusal(
                Code.MISSING_FILE, self.join(name), "no such file or folder", "check the path and the revision"
            )
        return self.folders[name], None
