"""Whatever fsspec serves, such as s3:// and gs://, with that client's own credentials, retries and paging."""

from dataclasses import dataclass, field
from typing import Any

from ckpt_doctor.backends.remote.errors import without_secrets
from ckpt_doctor.backends.remote.files import Chunks, RemoteFile, RemoteFolder
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source, changed

_LONGEST_REQUEST = 8 << 20
_VERSION_FIELDS = ("ETag", "etag", "generation", "xet_hash", "mtime")

Info = dict[str, Any]


def _version(info: Info) -> object:
    return info["size"], next((info[name] for name in _VERSION_FIELDS if name in info), None)


def _fresh_info(store: Any, key: str) -> Info:
    store.invalidate_cache(key)
    return store.info(key)  # type: ignore[no-any-return]


@dataclass(eq=False)
class _StoredFile(RemoteFile):
    path: str
    size: int
    version: object
    key: str
    store: Any = field(repr=False)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def fetch(self, start: int, stop: int) -> Chunks:
        for begin in range(start, stop, _LONGEST_REQUEST):
            end = min(begin + _LONGEST_REQUEST, stop)
            data = self.store.cat_file(self.key, start=begin, end=end)
            # fsspec has no conditional read, so ask afterwards whether it is still the same file.
            if len(data) != end - begin or _version(_fresh_info(self.store, self.key)) != self.version:
                raise changed(self.path)
            yield data


def locate(url: str) -> tuple[Folder | None, Source | None]:
    import fsspec

    path, scheme = without_secrets(url.rstrip("/")), url.partition(":")[0]
    if scheme not in fsspec.available_protocols():
        raise misuse(path, f"there is no client for {scheme}://", "use hf://, https://, s3://, gs:// or a local path")
    store, key = fsspec.core.url_to_fs(url.rstrip("/"))
    top = "/".join(path.split("/")[:3])
    key_of_top = key.removesuffix(path[len(top) :])

    def file(path: str, info: Info) -> RemoteFile:
        return _StoredFile(path, int(info["size"]), _version(info), info["name"], store)

    def lister(folder: str) -> dict[str, RemoteFile | None]:
        folder_key = key if folder == path else key_of_top + folder[len(top) :]
        store.invalidate_cache(folder_key)
        entries = {info["name"].rstrip("/"): info for info in store.ls(folder_key, detail=True)}
        entries.pop(folder_key, None)  # The empty object that some tools put in a folder's place.
        named = ((name.rpartition("/")[2], info) for name, info in entries.items())
        return {name: None if info["type"] == "directory" else file(f"{folder}/{name}", info) for name, info in named}

    info, folder = _fresh_info(store, key), RemoteFolder(path, top, lister)
    return (folder, None) if info["type"] == "directory" else (folder.parent, file(path, info))
