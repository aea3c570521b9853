"""Damage inside a zip whose directory is intact, on which torch.load fails too."""

from collections.abc import Iterator

from ckpt_doctor.core.findings import CheckpointError, Finding
from ckpt_doctor.loaders.formats.file import File


def check_zip_headers(file: File) -> Iterator[Finding]:
    """One small read a tensor, so it is left to `--deep` for a remote file."""
    if file.format != "torch-zip" or file.errors or file.source.is_remote:
        return
    try:
        with file.source.open() as reader:
            for storage in file.get_storages():
                storage.data_offset(reader)
    except CheckpointError as failure:
        yield failure.finding
