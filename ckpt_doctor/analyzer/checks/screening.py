"""One pass over storages that gives each one's CRC, and tells whether any value in it is NaN or infinite."""

from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.fetching import REQUEST_BYTES, Fetched, fetching
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.parallel import DEFAULT_JOBS, in_threads
from ckpt_doctor.core.tensors.casting import are_finite
from ckpt_doctor.core.tensors.dtypes import DType


@dataclass
class Screened:
    """What reading a storage, or a part of it, has shown."""

    crc: int = 0
    is_finite: bool = True
    failure: CheckpointError | None = None


class _Part(NamedTuple):
    storage: Storage
    start: int
    stop: int
    dtypes: Set[DType]

    def screen(self, fetched: Fetched) -> Screened:
        found = Screened()
        try:
            with fetched.open(self.storage.source) as reader:
                for block in self.storage.blocks(reader, self.start, self.stop):
                    if self.storage.crc:
                        found.crc = crc32(block, found.crc)
                    for dtype in self.dtypes:
                        found.is_finite &= are_finite(
                            np.frombuffer(block, dtype.opaque, len(block) // dtype.size), dtype
                        )
        except CheckpointError as failure:
            found.failure = failure
        return found


def screen(storages: Iterable[Storage], dtypes: Mapping[Storage, Set[DType]]) -> Iterator[tuple[Storage, Screened]]:
    """Read each storage once, and take its bytes for values of each of its `dtypes`.

    After a failure, the rest of that file's storages are left out.
    """
    failed = set()

    def parts() -> Iterator[_Part]:
        for storage in storages:
            step = REQUEST_BYTES if storage.deflated_size is None else storage.size  # It inflates only from its start.
            for start in range(0, storage.size or 1, step or 1):
                if storage.source not in failed:
                    yield _Part(storage, start, min(start + step, storage.size), dtypes.get(storage, frozenset()))

    whole = Screened()
    with closing(fetching(parts(), lambda part: part.storage.extents(part.start, part.stop))) as ready:
        for part, found in in_threads(lambda pair: (pair[0], pair[0].screen(pair[1])), ready, DEFAULT_JOBS):
            if part.storage.source in failed:
                continue
            if found.failure:
                failed.add(part.storage.source)
            elif part.start:
                found.crc = crc32_combine(whole.crc, found.crc, part.stop - part.start)
                found.is_finite &= whole.is_finite
            whole = found
            if found.failure or part.stop == part.storage.size:
                yield part.storage, whole
