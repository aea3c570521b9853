"""A pickled numpy array as a real one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.values.tree import Array


def to_numpy(array: Array, path: str) -> NDArray[Any]:
    """In new memory. An array of objects comes back filled with None, since its items are values too."""
    try:
        if isinstance(array.data, list):
            return np.empty(array.shape, object)
        # numpy would take the bytes for pointers, or make a str that Python cannot hold.
        if np.dtype(array.descr).hasobject or (array.descr[1:2] == "U" and _past_unicode(array.data, array.descr)):
            raise ValueError("its bytes are no such items")
        return np.ndarray(array.shape, array.descr, bytearray(array.data), order="F" if array.fortran else "C")
    except (TypeError, ValueError) as failure:
        raise corrupt(path, f"a numpy array of dtype {array.descr} is malformed: {failure}") from failure


def _past_unicode(data: bytes, descr: str) -> bool:
    return bool(np.frombuffer(data, f"{descr[0]}u4").max(initial=0) > 0x10FFFF)
