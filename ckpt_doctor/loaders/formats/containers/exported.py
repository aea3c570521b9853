"""The weights in an archive of `torch.export`, a .pt2 file. Its pickles are members like those of any zip."""

from collections.abc import Callable
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt
from ckpt_doctor.core.help import COPY_AGAIN
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import DTYPES
from ckpt_doctor.core.tensors.recipes import RawStorage
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.formats.containers.archives import open_archive
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.formats.signatures import ZIP
from ckpt_doctor.loaders.formats.torch.tensor_calls import view

_WEIGHTS, _CONFIG = "data/weights/", "_weights_config.json"
# torch._export.serde.schema.ScalarType
_DTYPES = dict(
    enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1),
) | {
    **dict(enumerate(("complex32", "complex64", "complex128", "bool", "bfloat16"), 9)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), 28)),
    **dict(enumerate(("float8_e8m0fnu", "uint32", "uint64"), 33)),
}


class _NotPlain(Exception):
    """A weight is pickled, or has a dtype that we do not know, or was saved without its values."""


def load_exported(source: Source) -> File:
    """The root is the program's state dict, or one for each program. It is None unless all weights are plain."""
    file = File(source, FileFormat.TORCH_EXPORT)
    try:
        archive = open_archive(source, ZIP)
        file.findings += archive.faults
        members = {each.name.partition("/")[2]: each for each in archive.members}
        storages = {
            name.removeprefix(_WEIGHTS): Storage(each.source, 0, each.source.size, name, each.crc)
            for name, each in members.items()
            if name.startswith(_WEIGHTS)
        }
        if "byteorder" in members and members["byteorder"].source.peek(0, 6) != b"little":
            raise _NotPlain
        programs = {
            name.removesuffix(_CONFIG): _state_dict(storage.source, storages.get)
            for name, storage in storages.items()
            if name.endswith(_CONFIG)
        }
        root = next(iter(programs.values())) if len(programs) == 1 else programs
        file.get_root, file.get_storages = lambda: root, storages.values
    except CheckpointError as failure:
        file.findings.append(failure.finding)
    except _NotPlain:
        pass
    return file


def _state_dict(config: Source, storage_named: Callable[[str], Storage | None]) -> dict[str, Value]:
    entries = read_json_object(config, Code.CORRUPT, COPY_AGAIN).get("config")
    if not isinstance(entries, dict):
        raise corrupt(config.path, "it lists no weights")
    return {name: _tensor(config.path, entry, storage_named) for name, entry in entries.items()}


def _tensor(path: str, entry: Any, storage_named: Callable[[str], Storage | None]) -> Value:
    match entry:
        case {
            "use_pickle": False,
            "path_name": str(name),
            "tensor_meta": {"dtype": int(code), "sizes": list(sizes), "strides": list(strides), "storage_offset": at},
        } if code in _DTYPES and (storage := storage_named(name)):
            dtype = DTYPES[_DTYPES[code]]
            raw = RawStorage(storage, dtype, 0, storage.size // dtype.size)
            return view(path, raw, _number(at), list(map(_number, sizes)), list(map(_number, strides)))
    raise _NotPlain


def _number(symbolic: Any) -> Value:
    if isinstance(symbolic, dict) and "as_int" in symbolic:
        return symbolic["as_int"]
    raise _NotPlain
