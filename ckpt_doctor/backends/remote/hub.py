"""A repository on the Hugging Face Hub, held at one commit so that a push cannot change it midway."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from ckpt_doctor.backends.remote.errors import status_failure, without_secrets
from ckpt_doctor.backends.remote.files import RemoteFile, RemoteFolder
from ckpt_doctor.backends.remote.web import CHUNK, Answer, WebFile
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source

_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_REPOSITORY = r"(?:(?P<type>model|dataset|space)s/)?(?P<repository>[\w.-]+/[\w.-]+?)(?:\.git)?"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_URI = re.compile(rf"{_REPOSITORY}(?:@{_REVISION})?(?:/(?P<inside>.+))?")
_PAGE = re.compile(rf"{_REPOSITORY}(?:/(?:tree|blob|resolve|raw)/{_REVISION}(?:/(?P<inside>.+))?)?")


@dataclass(frozen=True)
class Address:
    type: str
    repository: str
    revision: str | None
    inside: str

    @property
    def top(self) -> str:
        prefix = "" if self.type == "model" else f"{self.type}s/"
        return f"hf://{prefix}{self.repository}" + (f"@{quote(self.revision, safe='')}" if self.revision else "")


def parse_address(url: str) -> Address | None:
    """An `hf://` path or a link copied from the Hub's pages. None for other URLs, and for buckets."""
    parts = urlsplit(url)
    is_page = parts.scheme in ("http", "https") and parts.hostname in _HOSTS
    rest = (parts.path if is_page else url.partition("://")[2]).strip("/")
    if not (is_page or parts.scheme == "hf") or rest.startswith("buckets/"):
        return None
    if not (match := (_PAGE if is_page else _URI).fullmatch(rest)):
        help = "write it as hf://ORG/REPO[@REVISION][/PATH], or paste the link to a model, a folder or a file"
        raise misuse(without_secrets(url), "this names no repository on the Hub", help)
    revision, inside = match["revision"] and unquote(match["revision"]), match["inside"] or ""
    return Address(match["type"] or "model", match["repository"], revision, unquote(inside) if is_page else inside)


@dataclass(eq=False)
class _HubFile(WebFile):
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @contextmanager
    def request(self, headers: dict[str, str]) -> Iterator[Answer]:
        from huggingface_hub import constants, errors, utils

        # On a connection error the library would close the client that our other threads are using.
        options = {"retry_on_exceptions": (), "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        try:
            with utils.http_stream_backoff("GET", self.url, headers=self.headers | headers, **options) as response:
                yield Answer(response.status_code, response.headers, response.iter_bytes(CHUNK))
        except errors.HfHubHTTPError as failure:
            raise status_failure(self.path, failure.response.status_code) from None


def locate(address: Address) -> tuple[Folder, Source | None]:
    # Imported late: it takes longer than a scan, and other URLs do not need it.
    from huggingface_hub import HfApi, RepoFile, constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    api, top, repository = HfApi(), address.top, address.repository
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    commit = api.repo_info(repository, repo_type=address.type, revision=address.revision, timeout=timeout).sha
    pinned = {"repo_type": address.type, "revision": commit}
    headers = build_hf_headers(library_name="ckpt-doctor")

    def file(inside: str, size: int) -> RemoteFile:
        return _HubFile(f"{top}/{inside}", hf_hub_url(repository, inside, **pinned), size, headers=headers)

    def lister(path: str) -> dict[str, RemoteFile | None]:
        return {
            entry.path.rpartition("/")[2]: file(entry.path, entry.size) if isinstance(entry, RepoFile) else None
            for entry in api.list_repo_tree(repository, path[len(top) + 1 :] or None, **pinned)
        }

    if not address.inside:
        return RemoteFolder(top, top, lister), None
    above, _, name = f"{top}/{address.inside}".rpartition("/")
    return RemoteFolder(above, top, lister).locate(name)
