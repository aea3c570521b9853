"""The output of `convert --with-state`, as docs/reference/state-format.md describes it."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import corrupt, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Extent, Joined, Source
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.limits import limit, over_limit, require_proportionate
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import FileFormat
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.saved_state.decoder import TreeDecoder

FORMAT = "ckpt-doctor-state"
FORMAT_VERSION = 1
STATE = "state"
MANIFEST = "manifest.json"
TREE_SUFFIX = ".tree.json"
TENSORS_SUFFIX = ".safetensors"
_AGAIN = "copy the whole folder again, or convert the original checkpoint again"


@dataclass(frozen=True)
class Manifest:
    path: str
    files: dict[str, dict[str, str] | None]
    """The original files by relative name: None for a torch file, and the metadata of a safetensors file."""
    texts: dict[str, str]


def read_manifest(folder: Folder) -> Manifest | None:
    """The list of what a saved state holds. None if the folder is no output of `convert --with-state`."""
    if STATE not in folder.folders or MANIFEST not in folder.folders[STATE].files:
        return None
    source = folder.folders[STATE].files[MANIFEST]
    content = read_json_object(source, Code.CORRUPT, _AGAIN)
    if content.get("format") != FORMAT:
        return None
    version = content.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        message = f"its format_version is {version!r:.40}, and this ckpt-doctor reads {FORMAT_VERSION}"
        raise refusal(Code.UNSUPPORTED_LAYOUT, source.path, message, "upgrade ckpt-doctor")
    match content:
        case {"files": dict(files), "texts": dict(texts)} if _are_texts(texts) and all(map(_is_inside, files | texts)):
            return Manifest(source.path, {name: _metadata(kind, source.path) for name, kind in files.items()}, texts)
    raise corrupt(source.path, "its list of files is malformed, or a name in it leads out of the folder")


def load_saved_state(folder: Folder, files: FileCache) -> dict[str, Value] | None:
    """What each original file held, by its relative name. None if the folder is no output of `--with-state`."""
    manifest = read_manifest(folder)
    return None if manifest is None else decode_state(folder, manifest, files)


def decode_state(folder: Folder, manifest: Manifest, files: FileCache) -> dict[str, Value]:
    """What each file that the manifest lists held, by its relative name."""
    reader = _StateReader(folder, files)
    return {name: reader.root(name) for name in manifest.files}


def is_weights_file(name: str) -> bool:
    """Whether `convert` may have put the weights in a file of this name."""
    return name.endswith(".safetensors") and bool(names.MODEL_FILE.fullmatch(name) or names.HUB_SHARD.fullmatch(name))


def _are_texts(mapping: dict[str, Any]) -> bool:
    return all(isinstance(value, str) for value in mapping.values())


def _is_inside(name: str) -> bool:
    """Whether a relative name stays inside the folder that it is restored to."""
    return name.isprintable() and all(part not in ("", ".", "..") for part in name.split("/"))


def _metadata(kind: Any, path: str) -> dict[str, str] | None:
    match kind:
        case {"format": "torch"}:
            return None
        case {"format": "safetensors", "metadata": dict(metadata)} if _are_texts(metadata):
            return metadata
    raise corrupt(path, "a file in its list is neither torch nor safetensors")


class _StateReader:
    """Decodes the trees, and joins each storage from the parts of safetensors files that hold its bytes."""

    def __init__(self, folder: Folder, files: FileCache) -> None:
        self._folder, self._files = folder, files
        self._sizes: dict[str, int] = {}

    def root(self, name: str) -> Value:
        source = self._find(name + TREE_SUFFIX)
        if source.size > limit("pickle-bytes"):
            raise over_limit("pickle-bytes", source.path, f"the file has {source.size:,} bytes")
        try:
            with collector_paused():
                tree = json.loads(source.read(0, source.size))
                storages = [self._storage(entry, name) for entry in tree["storages"]]
                size = sum(storage.size for storage in storages)
                require_proportionate(size, sum(self._sizes.values()), source.path)
                return TreeDecoder(tree["objects"], storages, source.path).root(tree["root"])
        except (ValueError, TypeError, LookupError, RecursionError) as failure:
            message = f"it does not follow format_version {FORMAT_VERSION}: {failure!r:.200}"
            raise refusal(Code.CORRUPT, source.path, message, _AGAIN) from failure

    def _find(self, name: str) -> Source:
        *above, last = f"{STATE}/{name}".split("/")
        folder = self._folder
        try:
            for part in above:
                folder = folder.folders[part]
            return folder.files[last]
        except KeyError:
            path = self._folder.join(f"{STATE}/{name}")
            raise refusal(Code.MISSING_FILE, path, "the saved state needs this file", _AGAIN) from None

    def _storage(self, entry: Any, owner: str) -> Storage:
        match entry:
            case {"name": str(name), "crc32": int(crc), "parts": list(parts)}:
                extents = [self._extent(part, owner) for part in parts]
                # A changed byte is blamed on the file that holds it, where only one does.
                holders = {extent.source.path for extent in extents}
                joined = Joined(holders.pop() if len(holders) == 1 else self._folder.path, extents)
                return Storage(joined, 0, joined.size, f"{name or 'the tensor'} of {owner}", crc)
        raise ValueError("a malformed storage")

    def _extent(self, part: Any, owner: str) -> Extent:
        match part:
            case {"in": "state" | "weights" as where, "tensor": str(name), "start": int(start), "length": int(length)}:
                tensors = self._weights if where == "weights" else self._tensors(self._find(owner + TENSORS_SUFFIX))
                held = tensors[name].pieces[0].storage if name in tensors else None
                if held is None or not 0 <= start < start + length <= held.size:
                    message = f"the state of {owner} needs the tensor {name}, which is missing or has another size"
                    raise refusal(Code.MISSING_FILE, self._folder.path, message, _AGAIN)
                return Extent(held.source, held.offset + start, length)
        raise ValueError("a malformed part of a storage")

    @cached_property
    def _weights(self) -> dict[str, Value]:
        """The tensors of all the weight files beside state/."""
        weights: dict[str, Value] = {}
        for name, source in self._folder.files.items():
            if not is_weights_file(name):
                continue
            tensors = self._tensors(source)
            if repeated := weights.keys() & tensors.keys():
                message = f"another file beside it also holds {min(repeated)}, and the saved state needs one of them"
                raise refusal(Code.MIXED_SHARDS, source.path, message, "move away the one that convert did not write")
            weights |= tensors
        return weights

    def _tensors(self, source: Source) -> dict[str, Value]:
        file = self._files.load(source)
        file.require_intact()
        if file.format != FileFormat.SAFETENSORS:
            raise refusal(Code.CORRUPT, source.path, "it is no safetensors file", _AGAIN)
        self._sizes[source.path] = source.size
        return file.root  # type: ignore[no-any-return]
