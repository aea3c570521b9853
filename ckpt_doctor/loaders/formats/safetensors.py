"""A safetensors file, held to the rules of the reference reader."""

import json
from collections import Counter
from math import prod
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, error, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.sources import Reader
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.core.tensors.dtypes import BY_SAFETENSORS_CODE, FLOAT4_PAIR
from ckpt_doctor.core.tensors.recipes import Tensor, is_shape
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.loaders.formats.file import File, FileFormat

_LENGTH_SIZE = 8


def load_safetensors(reader: Reader) -> File:
    file = File(reader.source, FileFormat.SAFETENSORS)
    try:
        with collector_paused():
            _read(file, reader)
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    return file


def _read(file: File, reader: Reader) -> None:
    header, data_start = _read_header(reader)
    metadata = header.pop("__metadata__", None)
    if metadata is not None:
        if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
            raise corrupt(file.path, "__metadata__ does not map strings to strings")
        file.metadata = metadata
    tensors = {name: _tensor(file, name, entry, data_start) for name, entry in header.items()}
    storages = sorted((t.pieces[0].storage for t in tensors.values()), key=lambda s: (s.offset, s.size))
    end = data_start
    for storage in storages:
        if storage.offset != end:
            raise corrupt(file.path, f"the data of {storage.name} does not start where the tensor before it ends")
        end += storage.size
    file.get_root, file.get_storages = lambda: tensors, lambda: storages
    size = file.source.size
    if end < size:
        raise corrupt(file.path, f"the file has {size:,} bytes, but its header describes only {end:,}")
    if end > size:
        lost = counted(sum(storage.lost > 0 for storage in storages), "tensor")
        message = f"the file has {size:,} bytes, but its header describes {end:,}: it lacks all or part of {lost}"
        help = Help("copy it again, or see what survives", command("repair", file.path))
        file.findings.append(error(Code.TRUNCATED, file.path, message, help))


def _read_header(reader: Reader) -> tuple[dict[str, Any], int]:
    path, size = reader.source.path, reader.source.size
    length = int.from_bytes(reader.read(0, _LENGTH_SIZE), "little")
    if length > limit("header-bytes"):
        if _LENGTH_SIZE + length > size:
            raise corrupt(path, f"the header claims {length:,} bytes, in a file of {size:,}")
        raise over_limit("header-bytes", path, f"the header has {length:,} bytes")
    if _LENGTH_SIZE + length > size:
        message = f"the file has {size:,} bytes and ends inside its header of {length:,}"
        raise refusal(Code.TRUNCATED, path, message, "no tensor survives in it: copy it again")
    try:
        text = reader.read(_LENGTH_SIZE, length).decode()
        header = json.loads(text, object_pairs_hook=_without_repeats)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(header, ensure_ascii=False).encode()  # Fails on a lone surrogate, as the reference does.
    except RecursionError:
        raise corrupt(path, "the header is nested too deeply") from None
    except ValueError as failure:
        raise corrupt(path, f"the header is not valid JSON: {failure}") from None
    if not isinstance(header, dict):
        raise corrupt(path, "the header is not a JSON object")
    return header, _LENGTH_SIZE + length


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(items)
    if len(mapping) < len(items):
        raise ValueError(f"the name {Counter(name for name, _ in items).most_common(1)[0][0]} stands twice")
    return mapping


def _tensor(file: File, name: str, entry: Any, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if is_shape(shape):
            dtype = BY_SAFETENSORS_CODE.get(code)
        case _:
            begin = end = None
    if not (type(begin) is int and type(end) is int):
        raise corrupt(file.path, f"the header's entry for {name} is malformed")
    if dtype == FLOAT4_PAIR and shape and shape[-1] % 2 == 0:
        shape[-1] //= 2  # The header counts 4-bit values, and torch pairs of them.
    elif dtype is None or dtype == FLOAT4_PAIR:
        message = f"{name} has dtype {code} and shape {shape}, for which torch has no tensor"
        raise refusal(Code.UNSUPPORTED_TENSOR, file.path, message, "open the file with the library that wrote it")
    size = prod(shape) * dtype.size
    if end - begin != size:
        raise corrupt(file.path, f"{name} is {code} of shape {shape}, {size:,} bytes, but is given {end - begin:,}")
    lost = min(size, max(0, data_start + end - file.source.size))
    return Tensor.filling(Storage(file.source, data_start + begin, size, name, lost=lost), dtype, tuple(shape))
