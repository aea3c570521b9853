"""A byte-for-byte copy of a torch file, whose storages are held against their CRCs on the way."""

from collections.abc import Iterable

from ckpt_doctor.converters.writers.base import CopiedFile, OutputFile, Placement
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import UINT8
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.loaders.formats.file import File, FileFormat


def checked_copy(name: str, file: File) -> OutputFile:
    """Only a zip has CRCs, so any other file is simply copied."""
    return _CopiedZip(name, file) if file.format == FileFormat.TORCH_ZIP else CopiedFile(name, file.source)


class _CopiedZip(CopiedFile):
    def __init__(self, name: str, file: File) -> None:
        super().__init__(name, file.source)
        self._file = file

    def placements(self) -> Iterable[Placement]:
        """Each storage from its own place, and the headers and the pickle between them."""
        source = self._file.source
        whole = Storage(source, 0, source.size, source.name)
        stored = [each for each in self._file.get_storages() if each.size and each.deflated_size is None]
        with source.open() as reader:
            by_offset = {storage.data_offset(reader): storage for storage in stored}
        end = 0
        for offset, storage in sorted(by_offset.items()):
            if offset >= end and offset + storage.size <= source.size:
                yield Placement(self.name, Tensor.filling(whole, UINT8, (offset - end,), end), end)
                yield Placement(self.name, Tensor.filling(storage, UINT8, (storage.size,)), offset)
                end = offset + storage.size
        yield Placement(self.name, Tensor.filling(whole, UINT8, (source.size - end,), end), end)
