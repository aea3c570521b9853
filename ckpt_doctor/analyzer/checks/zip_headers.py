"""Damage inside a zip whose directory is intact, on which torch.load fails too."""

from collections.abc import Iterator

from ckpt_doctor.analyzer.checks.damage import Damage
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.loaders.formats.file import File, FileFormat


def check_zip_headers(file: File) -> Iterator[Damage]:
    """Find overwritten member headers. It takes a read for each tensor, so for a remote file it is left to `--deep`."""
    if file.format != FileFormat.TORCH_ZIP or file.errors or file.source.is_remote:
        return
    failures = {}
    try:
        with file.source.open() as reader:
            for storage in file.get_storages():
                try:
                    storage.data_offset(reader)
                except CheckpointError as failure:
                    failures[storage] = failure.finding
    except CheckpointError as failure:
        yield Damage(failure.finding)
    if failures:
        yield Damage(next(iter(failures.values())), list(failures))
