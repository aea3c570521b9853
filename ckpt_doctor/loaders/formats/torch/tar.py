"""torch's first format: a tar with the members `storages`, `tensors` and `pickle`."""

import struct
import tarfile
from functools import partial

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, refusal
from ckpt_doctor.core.help import COPY_AGAIN, MEMBER_AS_PATH
from ckpt_doctor.core.io.sources import Reader
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.recipes import RawStorage
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.tree import Symbol, Value
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.signatures import TORCH_TAR_MEMBERS
from ckpt_doctor.loaders.formats.torch.rebuild import Rebuilder, symbol_name
from ckpt_doctor.loaders.formats.torch.tensor_calls import storage_dtype, view
from ckpt_doctor.pickles.nodes import Global, Node
from ckpt_doctor.pickles.stream import PickleStream

_MEMBERS = TORCH_TAR_MEMBERS[1:]
_MOST_HEADERS = 16  # torch wrote four members, each perhaps with an extended header.


def load_tar(reader: Reader) -> File:
    file = File(reader.source, FileFormat.TORCH_TAR)
    try:
        streams = _open_members(file, reader)
        objects: dict[int, Value] = {}
        _read_storages(file, streams["storages"], objects)
        storages = [raw.storage for raw in objects.values()]
        _read_tensors(file, streams["tensors"], objects)
        _next(file, streams["pickle"])
        root = Rebuilder(file.path, partial(_resolve, file.path, objects)).root(file.pickles[-1])
        file.get_root, file.get_storages = lambda: root, lambda: storages
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    return file


def _open_members(file: File, reader: Reader) -> dict[str, PickleStream]:
    streams: dict[str, PickleStream] = {}
    position = 0
    for _ in range(_MOST_HEADERS):
        try:
            header = tarfile.TarInfo.frombuf(reader.read(position, tarfile.BLOCKSIZE), "utf-8", "replace")
        except (tarfile.HeaderError, CheckpointError):
            break
        position += tarfile.BLOCKSIZE
        if header.isreg():
            file.source.require(position, header.size)
            streams[header.name] = PickleStream(reader, position, position + header.size, window=1024)
        position += -(-header.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
    missing = [name for name in _MEMBERS if name not in streams]
    if missing and streams.keys() & TORCH_TAR_MEMBERS:
        raise refusal(Code.TRUNCATED, file.path, f"the tar lacks {listed(missing)}", COPY_AGAIN)
    if missing:
        file.format = FileFormat.UNKNOWN
        message = f"a tar archive that torch.save did not write, holding {listed(streams) or 'no file'}"
        raise refusal(Code.NOT_A_CHECKPOINT, file.path, message, MEMBER_AS_PATH)
    return streams


def _next(file: File, stream: PickleStream) -> Node:
    pickle = stream.next()
    file.pickles.append(pickle)
    if pickle.fault:
        raise CheckpointError(pickle.fault)
    return pickle.root


def _count(file: File, stream: PickleStream) -> range:
    count = _next(file, stream)
    if type(count) is not int:
        raise corrupt(file.path, "a member of the tar does not start with a count")
    return range(count)


def _read_storages(file: File, stream: PickleStream, objects: dict[int, Value]) -> None:
    for _ in _count(file, stream):
        match _next(file, stream):
            case (int(key), _, Global() as kind) if 0 <= key < 1 << 64 and (dtype := storage_dtype(str(kind))):
                length = int.from_bytes(stream.take(8), "little")
                storage = Storage(file.source, stream.position, length * dtype.size, f"storage {key}")
                stream.position += storage.size
                if stream.position > stream.stop:
                    raise corrupt(file.path, f"{storage.name} is longer than the tar's storages member")
                objects[key] = RawStorage(storage, dtype, 0, length)
            case _:
                raise corrupt(file.path, "a storage's description is malformed")
    views = _next(file, stream)
    if type(views) is not list:
        raise corrupt(file.path, "a storage view is malformed")
    for row in views:
        match row:
            case (int(key), int(of), int(offset), int(length)) if (
                of in objects and 0 <= offset <= offset + length <= objects[of].length
            ):
                objects[key] = objects[of]._replace(offset=objects[of].offset + offset, length=length)
            case _:
                raise corrupt(file.path, "a storage view is malformed")


def _read_tensors(file: File, stream: PickleStream, objects: dict[int, Value]) -> None:
    for _ in _count(file, stream):
        match _next(file, stream):
            case (int(key), int() | None as storage_key, Global()):
                (dimensions,) = struct.unpack("<I4x", stream.take(8))
                count = 2 * min(dimensions, 64) + 1
                *numbers, offset = struct.unpack(f"<{count}q", stream.take(8 * count))
                # A tensor of no dimensions was then an empty one, not a scalar.
                shape, strides = numbers[:dimensions] or [0], numbers[dimensions:] or [1]
                raw = objects.get(storage_key) if storage_key is not None else None
                objects[key] = view(file.path, raw, offset, shape, strides)
            case _:
                raise corrupt(file.path, "a tensor's description is malformed")


def _resolve(path: str, objects: dict[int, Value], node: Node) -> Value:
    match node:
        case (Global() as module_class, *_):
            return Symbol(symbol_name(module_class))
        case str() if node.isdecimal() and len(node) < 21 and int(node) in objects:
            return objects[int(node)]
        case int() if node in objects:
            return objects[node]
    raise corrupt(path, "the pickle refers to a tensor that the tar does not hold")
