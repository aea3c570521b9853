"""The storages that a torch pickle refers to, and its values once they are bound to a file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

from ckpt_doctor.core.findings import CheckpointError, Finding, corrupt
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import RawStorage
from ckpt_doctor.core.values.tree import Symbol, Value
from ckpt_doctor.loaders.formats.torch.rebuild import Rebuilder, symbol_name
from ckpt_doctor.loaders.formats.torch.tensor_calls import storage_dtype
from ckpt_doctor.pickles.nodes import Global, Node, Pickle

LoadBytes = Callable[[bytes], Value]


class StorageId(NamedTuple):
    key: str
    dtype: DType
    length: int
    view: tuple[int, int]
    """The offset and length that an old storage view covers."""
    device: str
    """Where it lay when it was saved, such as `cuda:0`."""


@lru_cache(maxsize=64)
def _dtype_of(module: str, name: str) -> DType | None:
    return storage_dtype(f"{module}.{name}")


def parse_storage_id(node: Node, path: str) -> StorageId | None:
    """Read a persistent id. Gives None for the one that the legacy format writes for a module's class."""
    if type(node) is tuple and len(node) in (5, 6) and node[0] == "storage":
        _, kind, key, location, length = node[:5]
        device = location if isinstance(location, str) else ""
        if type(kind) is Global and isinstance(key, str) and type(length) is int and 0 <= length < 1 << 63:
            dtype = _dtype_of(kind.module, kind.name)
            if dtype is None:
                raise corrupt(path, f"{kind} is no storage class of torch")
            if len(node) == 5 or node[5] is None:
                return StorageId(key, dtype, length, (0, length), device)
            match node[5]:
                case (_, int(offset), int(count)) if offset >= 0 and count >= 0 and offset + count <= length:
                    return StorageId(key, dtype, length, (offset, count), device)
    match node:
        case ("module", Global(), *_):
            return None
    raise corrupt(path, "the pickle has a persistent id that is not one of torch's")


@dataclass(eq=False, repr=False)
class TorchPickle:
    """A parsed pickle with what holds for every file that contains it. Rank files often repeat one."""

    pickle: Pickle
    sizes: dict[str, int]
    """The bytes of each storage, by key."""
    item_sizes: dict[str, int]
    fault: Finding | None
    is_validated: bool = False
    devices: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, pickle: Pickle, path: str) -> "TorchPickle":
        described = cls(pickle, {}, {}, pickle.fault)
        try:
            if not pickle.fault:
                described._measure_storages(path)
        except CheckpointError as failure:
            described.fault = failure.finding
        return described

    def _measure_storages(self, path: str) -> None:
        for node in self.pickle.persistent_ids:
            found = parse_storage_id(node.value, path)
            if found is None:
                continue
            size = found.length * found.dtype.size
            self.devices.add(found.device)
            self.item_sizes.setdefault(found.key, found.dtype.size)
            self._add_size(found.key, size, path)
        for tensor in self.pickle.like_tensors:
            _, _, key_of_model, _, _ = tensor.model.args[0].value
            self._add_size(tensor.key, self.sizes[key_of_model], path)

    def _add_size(self, key: str, size: int, path: str) -> None:
        if self.sizes.setdefault(key, size) != size:
            raise corrupt(path, f"the pickle gives the storage {key} two sizes")

    def bind(self, path: str, storage: Callable[[str], Storage], load_bytes: LoadBytes | None) -> Callable[[], Value]:
        """Give a lazy root. The first binding builds it at once, so that `fault` covers malformed tensors too."""

        def resolve(node: Node) -> Value:
            found = parse_storage_id(node, path)
            if found is None:
                return Symbol(symbol_name(node[1]))
            return RawStorage(storage(found.key), found.dtype, *found.view)

        @cache
        def root() -> Value:
            try:
                return None if self.fault else Rebuilder(path, resolve, load_bytes, storage).root(self.pickle)
            except CheckpointError as failure:
                self.fault = failure.finding
                return None

        if not self.is_validated:
            root()
            self.is_validated = True
        return root
