"""torch's format before 1.6, five pickles and then the storages; and plain pickles, which embed that format."""

from dataclasses import replace
from functools import partial

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.sources import InMemory, Reader, Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.recipes import RawStorage
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.torch.persistent_ids import TorchPickle
from ckpt_doctor.loaders.formats.torch.rebuild import Rebuilder
from ckpt_doctor.pickles.joblib import is_joblibs, read_joblib_pickle
from ckpt_doctor.pickles.nodes import Node, Pickle
from ckpt_doctor.pickles.stream import PickleStream

MAGIC = 0x1950A86A20F9469CFC6C
_PROTOCOL_VERSION = 1001
_COUNT_SIZE = 8
_MOST_PLAIN_PICKLES = 100_000


def load_pickled(reader: Reader, *, is_nested: bool = False) -> File:
    """A legacy torch file if the first pickle is torch's magic number, else a plain pickle."""
    stream = PickleStream(reader, 0, reader.source.size)
    first = stream.next()
    if is_joblibs(first):
        return _load_joblib(reader, first, is_nested)
    is_legacy = type(first.root) is int and first.root == MAGIC
    file = File(reader.source, FileFormat.TORCH_LEGACY if is_legacy else FileFormat.PICKLE, pickles=[first])
    try:
        if is_legacy:
            _read_legacy(file, reader, stream, is_nested)
        else:
            _read_plain(file, stream, is_nested)
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    return file


def _load_joblib(reader: Reader, plain: Pickle, is_nested: bool) -> File:
    """`plain` is what `pickle.load` makes of the file, which takes the bytes of the first array for opcodes."""
    stream = PickleStream(reader, 0, reader.source.size, read=read_joblib_pickle)
    file = File(reader.source, FileFormat.PICKLE, pickles=[stream.next()])
    try:
        _read_plain(file, stream, is_nested)
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    if plain.calls and plain.globals.keys() - file.pickles[0].globals.keys():
        file.pickles.append(plain)
    return file


def file_of_pickle(source: Source, pickle: Pickle) -> File:
    """The file that is nothing but this plain pickle."""
    file = File(source, FileFormat.PICKLE, pickles=[pickle])
    try:
        _read_plain(file, PickleStream(InMemory(source.path, b""), 0, 0), is_nested=False)
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    return file


def main_pickle(file: File) -> Pickle:
    """The pickle that holds the saved object. In the legacy format three others come before it."""
    return file.pickles[3 if file.format == FileFormat.TORCH_LEGACY else 0]


def storage_from_bytes(path: str, data: bytes) -> Value:
    """What `torch.storage._load_from_bytes` would return."""
    inner = load_pickled(InMemory(path, data), is_nested=True)
    if inner.errors or not isinstance(inner.root, RawStorage):
        raise corrupt(path, "the bytes given to torch.storage._load_from_bytes are no intact storage")
    return inner.root


def _whole(pickle: Pickle) -> Pickle:
    if pickle.fault:
        raise CheckpointError(pickle.fault)
    return pickle


def _read_plain(file: File, stream: PickleStream, is_nested: bool) -> None:
    def no_persistent_ids(_: Node) -> Value:
        raise corrupt(file.path, "the pickle refers to storages outside itself, as a data.pkl taken out of its zip")

    first = _whole(file.pickles[0])
    # A second `pickle.load` on the same file would run what follows.
    while stream.position < stream.stop and not file.pickles[-1].fault:
        start, following = stream.position, stream.next()
        if following.fault and not following.calls:
            file.end = start
            break
        file.pickles.append(following)
        if len(file.pickles) > _MOST_PLAIN_PICKLES:
            message = f"more than {_MOST_PLAIN_PICKLES:,} pickles follow one another, and the rest were not examined"
            file.findings.append(error(Code.UNDETERMINED, file.path, message, "do not unpickle it unless you made it"))
            break
    load_bytes = None if is_nested else partial(storage_from_bytes, file.path)
    root = Rebuilder(file.path, no_persistent_ids, load_bytes).root(first)
    file.get_root = lambda: root


def _read_legacy(file: File, reader: Reader, stream: PickleStream, is_nested: bool) -> None:
    for _ in range(4):
        file.pickles.append(stream.next())
        _whole(file.pickles[-1])
    _, version, _, main, keys = file.pickles
    if type(version.root) is not int or version.root != _PROTOCOL_VERSION:
        raise corrupt(file.path, f"the format's version number is not {_PROTOCOL_VERSION}")
    described = TorchPickle.of(main, file.path)
    if described.fault:
        raise CheckpointError(described.fault)
    file.devices = described.devices
    if type(keys.root) is not list or not all(isinstance(key, str) for key in keys.root):
        raise corrupt(file.path, "the list of storages is malformed")
    if sorted(keys.root) != sorted(described.sizes):
        raise corrupt(file.path, "the list of storages differs from those that the pickle uses")

    storages: dict[str, Storage] = {}
    position, size = stream.position, file.source.size
    for key in keys.root:
        length = described.sizes[key]
        if position + _COUNT_SIZE <= size and not file.source.is_remote:
            count = int.from_bytes(reader.read(position, _COUNT_SIZE), "little")
            if count * described.item_sizes[key] != length:
                raise corrupt(file.path, f"the storage at byte {position:,} has another length than the pickle says")
        position += _COUNT_SIZE + length
        lost = min(length, max(0, position - size))
        storages[key] = Storage(file.source, position - length, length, f"storage {key}", lost=lost, key=key)
    file.end = position
    if position > size:
        message = f"the file has {size:,} bytes, but its pickle describes {position:,}"
        help = Help("copy it again, or see what survives", command("repair", file.path))
        file.findings.append(error(Code.TRUNCATED, file.path, message, help))
    load_bytes = None if is_nested else partial(storage_from_bytes, file.path)
    file.get_root = described.bind(file.path, storages.__getitem__, load_bytes)
    file.get_storages = storages.values
    if described.fault:
        file.findings.append(replace(described.fault, path=file.path))
