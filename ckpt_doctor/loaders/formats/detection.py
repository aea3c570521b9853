"""Tells a file's format from its first bytes, and loads each file once."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error
from ckpt_doctor.core.help import COPY_AGAIN, Help
from ckpt_doctor.core.io.sources import Reader, Source
from ckpt_doctor.core.io.storages import ZIP_HEADER_MAGIC
from ckpt_doctor.core.parallel import in_threads
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.safetensors import load_safetensors
from ckpt_doctor.loaders.formats.torch.legacy import MAGIC, load_pickled
from ckpt_doctor.loaders.formats.torch.zip import PickleCache, load_zip

HEAD_SIZE = 512
T = TypeVar("T")
_FILES_AT_ONCE = 16
_SAFETENSORS = re.compile(rb'.{4}\0{4}\s*\{\s*["}]', re.DOTALL)
_TORCH_MEMBER = re.compile(rb"data\.pkl|/data/|/version|/byteorder|/\.format_version|/code/")
_PICKLE_PROTOCOL = re.compile(rb"\x80[\x02-\x05]")
_IMPOSTORS = (
    (rb"\Z", "the file is empty", f"{COPY_AGAIN}; if the save was killed, use an earlier checkpoint"),
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the file that it stands for",
        Help("fetch it", "git lfs pull"),
    ),
    (rb"(?:\xef\xbb\xbf)?\s*<", "a web page, saved in place of the file", "download it from its raw URL, signed in"),
    (rb"\0+\Z", "the file starts with nothing but zeros, as after an unfinished download", COPY_AGAIN),
    (rb"\x1f\x8b", "a gzip archive", "unpack it first"),
    (rb"\x78[\x01\x5e\x9c\xda]", "zlib data, as joblib writes with compress", "unpack it first"),
    (rb"GGUF", "a GGUF model", "open it with llama.cpp or the gguf package"),
    (rb"\x89HDF", "an HDF5 file", "open it with h5py or Keras"),
    (rb"\x93NUMPY", "a numpy array file", "open it with numpy.load"),
    (rb"\s*[{\[]", "JSON text, perhaps a server's error message", "read it; if it is an error, download again"),
)


def starts_like_a_checkpoint(head: bytes) -> bool:
    if head.startswith(ZIP_HEADER_MAGIC):
        return bool(_TORCH_MEMBER.search(head))
    is_old_torch = str(MAGIC).encode() in head[:32] or (_is_tar(head) and head.startswith((b"sys_info", b"././@Pax")))
    return bool(_SAFETENSORS.match(head) or _PICKLE_PROTOCOL.match(head) or is_old_torch)


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


class FileCache:
    """The files read so far. Ask it rather than a format's module, and no file or pickle is parsed twice."""

    def __init__(self) -> None:
        self.pickles: PickleCache = {}
        self._loaded: dict[str, File] = {}
        self._derived: dict[tuple[str, object], object] = {}

    def load(self, source: Source) -> File:
        """A torch file of any age, a plain pickle or safetensors, by content."""
        if source.path not in self._loaded:
            try:
                with source.open() as reader:
                    self._loaded[source.path] = self._by_content(reader)
            except CheckpointError as failure:
                self._loaded[source.path] = File(source, FileFormat.UNKNOWN, [failure.finding])
        return self._loaded[source.path]

    def derived(self, source: Source, derive: Callable[[Source], T]) -> T:
        """What `derive` makes of a file that has no format here, such as a Trainer state. A failure is not kept."""
        if (source.path, derive) not in self._derived:
            self._derived[source.path, derive] = derive(source)
        return cast(T, self._derived[source.path, derive])

    def load_all(self, sources: Iterable[Source]) -> list[File]:
        sources = list(sources)
        # Parsing holds the interpreter's lock, so threads pay only where each request is slow.
        if any(source.is_remote for source in sources):
            return list(in_threads(self.load, sources, _FILES_AT_ONCE))
        return [self.load(source) for source in sources]

    def _by_content(self, reader: Reader) -> File:
        source = reader.source
        head = reader.read(0, min(HEAD_SIZE, source.size))
        if head.startswith(ZIP_HEADER_MAGIC):
            return load_zip(reader, self.pickles)
        if _SAFETENSORS.match(head):
            return load_safetensors(reader)
        if _is_tar(head) and not _PICKLE_PROTOCOL.match(head):
            from ckpt_doctor.loaders.formats.torch.tar import load_tar

            return load_tar(reader)
        for pattern, message, help in _IMPOSTORS:
            if re.match(pattern, head):
                return File(source, FileFormat.UNKNOWN, [error(Code.NOT_A_CHECKPOINT, source.path, message, help)])
        if source.name.endswith(".safetensors") and (head[8:9] == b"{" or head[4:8] == bytes(4)):
            return load_safetensors(reader)
        file = load_pickled(reader)
        first = file.pickles[0]
        if first.fault and not first.calls and not _PICKLE_PROTOCOL.match(head):
            message = f"no checkpoint format starts as it does: {head[:40]!r}"
            return File(source, FileFormat.UNKNOWN, [error(Code.NOT_A_CHECKPOINT, source.path, message, COPY_AGAIN)])
        return file
