"""Nameless temporary files. Few scans need one, so `tempfile` and all that it brings are imported late."""

from typing import IO

from ckpt_doctor.core.findings import CheckpointError, os_failure


def scratch_file(held_in_memory: int) -> IO[bytes]:
    """A file that goes to the disk only when it outgrows that many bytes."""
    import tempfile

    return tempfile.SpooledTemporaryFile(held_in_memory)


def scratch_failure(failure: OSError) -> CheckpointError:
    """A failure to write such a file, which names the folder that it lies in."""
    import tempfile

    return os_failure(tempfile.gettempdir(), failure)
