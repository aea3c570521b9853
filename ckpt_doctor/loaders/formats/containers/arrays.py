"""numpy's files: an .npy, whose data is a pickle if it holds objects, and an .npz, which is a zip of them."""

import re
from functools import lru_cache
from math import prod

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.members import Window
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import RawStorage, row_major
from ckpt_doctor.core.values.tree import NUMPY_CODES, Value
from ckpt_doctor.loaders.formats.containers.archives import open_archive
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, NPY, ZIP, signature_of
from ckpt_doctor.loaders.formats.torch.legacy import load_pickled
from ckpt_doctor.loaders.formats.torch.tensor_calls import view
from ckpt_doctor.pickles.skimming import skim

# Exactly what numpy writes for an array of numbers or text. It evaluates the header, so any other may mean objects.
_PLAIN_HEADER = regex(
    rb"\{'descr': '(?P<order>[<>|])(?P<code>[biufcSUMm](?P<size>[0-9]{1,18})(?:\[\w+\])?)', "
    rb"'fortran_order': (?P<fortran>True|False), 'shape': \((?P<shape>(?:[0-9]{1,18}L?(?:, ?|(?=\)))){0,32})\), \} *\n"
)


def _header_span(head: bytes) -> tuple[int, int]:
    start = 10 if head[6:7] == b"\1" else 12
    return start, start + int.from_bytes(head[8:start], "little")


def _header(head: bytes) -> tuple[re.Match[bytes] | None, int]:
    """The header if it is plain, and where the data starts."""
    start, stop = _header_span(head)
    return _PLAIN_HEADER.fullmatch(head, start, stop) if stop <= len(head) else None, stop


def _shape(header: re.Match[bytes]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(rb"[0-9]+", header["shape"])))


def end_of_plain_array(head: bytes) -> int | None:
    """Where the array ends, if a file that starts so is an .npy file that holds no objects."""
    return _end_of(head[: _header_span(head)[1]]) if head.startswith(b"\x93NUMPY") else None


@lru_cache(maxsize=1024)
def _end_of(preamble: bytes) -> int | None:
    """The arrays of a dataset share a few headers."""
    header, start = _header(preamble)
    if header is None:
        return None
    item_size = int(header["size"]) * (4 if header["code"].startswith(b"U") else 1)
    return start + prod(_shape(header)) * item_size


def load_npy(source: Source, head: bytes) -> File:
    """A pickle for an array of objects. Else the root is a tensor, or None if torch has no such dtype."""
    header, start = _header(head)
    if header is None and skim(source.peek, source.peek(start, HEAD_SIZE), start):
        with Window(source.path, source, start, source.size - start).open() as reader:
            file = load_pickled(reader)
        file.source, file.end = source, None if file.end is None else start + file.end
        return file
    file = File(source, FileFormat.NUMPY, end=end_of_plain_array(head))
    try:
        root = _tensor(source, head)
        file.get_root = lambda: root
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    return file


def load_npz(source: Source) -> File:
    """The root has the arrays by name. One of objects is None there: its pickle is a member like that of any zip."""
    file = File(source, FileFormat.NUMPY)
    try:
        archive = open_archive(source, ZIP)
        file.findings += archive.faults
        root = {
            member.name.removesuffix(".npy"): _tensor(member.source, member.source.peek(0, HEAD_SIZE), member.crc)
            for member in archive.members
        }
        storages = [tensor.pieces[0].storage for tensor in root.values() if tensor is not None and tensor.pieces]
        file.get_root, file.get_storages = lambda: root, lambda: storages
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    return file


def _tensor(source: Source, head: bytes, crc: int = 0) -> Value:
    header, start = _header(head)
    dtype = NUMPY_CODES.get(header["code"].decode()) if header and signature_of(head) is NPY else None
    if header is None or dtype is None or start % dtype.size:
        return None
    shape = _shape(header)
    source.require(start, prod(shape) * dtype.size)
    storage = Storage(source, 0, source.size, source.name, crc, big_endian=header["order"] == b">")
    strides = row_major(shape[::-1])[::-1] if header["fortran"] == b"True" else row_major(shape)
    return view(source.path, RawStorage(storage, dtype, start // dtype.size, prod(shape)), 0, shape, strides)
