"""Tells a file's format from its first bytes, and loads each file once."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, error
from ckpt_doctor.core.help import COPY_AGAIN, MEMBER_AS_PATH
from ckpt_doctor.core.io.sources import Reader, Source
from ckpt_doctor.core.parallel import reading_each
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.safetensors import load_safetensors
from ckpt_doctor.loaders.formats.signatures import (
    HEAD_SIZE,
    IMPORT_LINE,
    NPY,
    PICKLE_PROTOCOL,
    SAFETENSORS,
    ZIP,
    is_path_file,
    is_tar,
    signature_of,
)
from ckpt_doctor.loaders.formats.torch.legacy import load_pickled
from ckpt_doctor.loaders.formats.torch.unzipped import Unzipped
from ckpt_doctor.loaders.formats.torch.zip import PickleCache, load_unzipped, load_zip
from ckpt_doctor.pickles.skimming import Likeness, skim

T = TypeVar("T")
_NUMPY_NAME = regex(r".+\.np[yz]")


class FileCache:
    """The files read so far. Ask it rather than a format's module, and no file or pickle is parsed twice."""

    def __init__(self) -> None:
        self.pickles: PickleCache = {}
        self._loaded: dict[str, File] = {}
        self._derived: dict[tuple[str, object], object] = {}

    def load(self, source: Source) -> File:
        """A torch file of any age, a plain pickle or safetensors, by content."""
        if source.path not in self._loaded:
            self._loaded[source.path] = self.load_afresh(source)
        return self._loaded[source.path]

    def derived(self, source: Source, derive: Callable[[Source], T]) -> T:
        """What `derive` makes of a file that has no format here, such as a Trainer state. A failure is not kept."""
        if (source.path, derive) not in self._derived:
            self._derived[source.path, derive] = derive(source)
        return cast(T, self._derived[source.path, derive])

    def load_afresh(self, source: Source, read: Callable[[Reader], File] | None = None) -> File:
        """As `load`, but the file is not kept. `read` is for a format that is known already."""
        try:
            if source.enclosure:
                source.enclosure.budget.require_room_for_a_pickle()
            with source.open() as reader:
                file = (read or self._by_content)(reader)
        except CheckpointError as failure:
            return File(source, FileFormat.UNKNOWN, [failure.finding])
        if source.enclosure:
            source.enclosure.budget.parsed += _pickled_bytes(file)
        return file

    def load_all(self, sources: Iterable[Source]) -> list[File]:
        sources = list(sources)
        return reading_each(self.load, sources, any(source.is_remote for source in sources))

    def _by_content(self, reader: Reader) -> File:
        source = reader.source
        if isinstance(source, Unzipped):
            return load_unzipped(source, reader, self.pickles)
        head = reader.read(0, min(HEAD_SIZE, source.size))
        signature = signature_of(head)
        if signature is ZIP:
            return self._zip(reader)
        # The start of a pickle can be made to look like most other formats, and `pickle.load` would not mind.
        is_like_safetensors = SAFETENSORS.match(head) or source.name.endswith(".safetensors")
        if (is_like_safetensors or not PICKLE_PROTOCOL.match(head)) and skim(source.peek, head) is Likeness.SURE:
            file = load_pickled(reader)
            if file.pickles[0].globals or file.pickles[0].may_go_on:
                return file
        if SAFETENSORS.match(head):
            return load_safetensors(reader)
        if is_tar(head) and not PICKLE_PROTOCOL.match(head):
            from ckpt_doctor.loaders.formats.torch.tar import load_tar

            return load_tar(reader)
        if signature is NPY and _NUMPY_NAME.fullmatch(source.name):
            from ckpt_doctor.loaders.formats.containers.arrays import load_npy

            return load_npy(source, head)
        if impostor := _impostor(source.name, head):
            return _no_checkpoint(source, *impostor)
        if source.name.endswith(".safetensors") and (head[8:9] == b"{" or head[4:8] == bytes(4)):
            return load_safetensors(reader)
        file = load_pickled(reader)
        first = file.pickles[0]
        if first.fault and not first.calls and not PICKLE_PROTOCOL.match(head):
            if source.name.endswith(".onnx"):
                return _no_checkpoint(source, "an ONNX model, going by its name", "open it with onnx or ONNX Runtime")
            return _no_checkpoint(source, f"no checkpoint format starts as it does: {head[:40]!r}", COPY_AGAIN)
        return file

    def _zip(self, reader: Reader) -> File:
        file = load_zip(reader, self.pickles)
        if file.format == FileFormat.TORCH_EXPORT:
            from ckpt_doctor.loaders.formats.containers.exported import load_exported

            return load_exported(reader.source)
        if file.format == FileFormat.UNKNOWN and _NUMPY_NAME.fullmatch(reader.source.name):
            from ckpt_doctor.loaders.formats.containers.arrays import load_npz

            return load_npz(reader.source)
        return file


def _pickled_bytes(file: File) -> int:
    """Roughly: pickles that follow one another tell where they end, and not how long they are.

    However short one is, it takes as long as some dozens of opcodes.
    """
    return max([64 * len(file.pickles), *(pickle.end for pickle in file.pickles)])


def _impostor(name: str, head: bytes) -> tuple[str, str] | None:
    """What a file is that is plainly no checkpoint, and what to do about it."""
    if not head:
        return "the file is empty", f"{COPY_AGAIN}; if the save was killed, use an earlier checkpoint"
    if (signature := signature_of(head)) and not PICKLE_PROTOCOL.match(head):
        return signature.title, MEMBER_AS_PATH if signature.codec else signature.help
    if re.match(rb"\s*[{\[]", head):
        return "JSON text, perhaps a server's error message", "read it; if it is an error, download again"
    if is_path_file(name, head):
        runs = ", whose import line could run code whenever Python starts" if IMPORT_LINE.search(head) else ""
        return f"a Python path file{runs}", "it is text, so read it; torch has no use for it"
    return None


def _no_checkpoint(source: Source, message: str, help: str) -> File:
    return File(source, FileFormat.UNKNOWN, [error(Code.NOT_A_CHECKPOINT, source.path, message, help)])
