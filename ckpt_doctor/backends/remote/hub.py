"""A repository on the Hugging Face Hub, held at one commit so that a push cannot change it midway.

`HfApi` will not do for the commit and the listings: it repeats neither request, and a listing has no timeout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, errors, hf_hub_url, utils

from ckpt_doctor.backends.remote.errors import status_failure
from ckpt_doctor.backends.remote.files import RemoteFile, RemoteFolder
from ckpt_doctor.backends.remote.hub_address import Address
from ckpt_doctor.backends.remote.web import CHUNK, Answer, Attempts, WebFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source


@contextmanager
def _request(path: str, url: str, headers: dict[str, str], timeout: float) -> Iterator[Any]:
    """Send a GET request, which the library repeats while the Hub is busy. `path` is for messages."""
    # Broken connections are left to `Attempts`: the library would close the client that our other threads are using.
    try:
        with utils.http_stream_backoff(
            "GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()
        ) as response:
            yield response
    except errors.HfHubHTTPError as failure:
        raise status_failure(path, failure.response.status_code) from None
    except errors.OfflineModeIsEnabled:
        raise refusal(Code.NETWORK_ERROR, path, "the Hub's offline mode is on", "unset HF_HUB_OFFLINE") from None


def _ask(path: str, url: str, headers: dict[str, str]) -> Any:
    """Give the whole response of the Hub's API, asking again if the connection breaks or stays silent."""
    attempts = Attempts()
    while True:
        with attempts.next(), _request(path, url, headers, constants.HF_HUB_ETAG_TIMEOUT) as response:
            if response.status_code != 200:
                raise status_failure(path, response.status_code)
            response.read()
            return response


@dataclass(eq=False)
class _HubFile(WebFile):
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @contextmanager
    def request(self, headers: dict[str, str]) -> Iterator[Answer]:
        with _request(self.path, self.url, self.headers | headers, constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            yield Answer(response.status_code, response.headers, response.iter_bytes(CHUNK))


def locate(address: Address) -> tuple[Folder, Source | None]:
    """Pin the revision to its commit, and find the folder or file that the address names in it."""
    headers = utils.build_hf_headers(library_name="ckpt-doctor")
    revision = f"/revision/{quote(address.revision, safe='')}" if address.revision else ""
    commit = _ask(address.top, _api_url(address) + revision, headers).json()["sha"]
    lister = partial(_list, address, commit, headers)
    if not address.inside:
        return RemoteFolder(address.top, address.top, lister), None
    above, _, name = f"{address.top}/{address.inside}".rpartition("/")
    return RemoteFolder(above, address.top, lister).locate(name)


def _api_url(address: Address) -> str:
    return f"{constants.ENDPOINT}/api/{address.type}s/{address.repository}"


def _list(address: Address, commit: str, headers: dict[str, str], path: str) -> dict[str, RemoteFile | None]:
    """List one folder of the repository, page by page."""
    inside = path[len(address.top) + 1 :]
    page = f"{_api_url(address)}/tree/{commit}/{quote(inside, safe='')}".removesuffix("/")
    entries: dict[str, RemoteFile | None] = {}
    while page:
        response = _ask(path, page, headers)
        for entry in response.json():
            name = entry["path"].rpartition("/")[2]
            if entry["type"] == "file":
                url = hf_hub_url(address.repository, entry["path"], repo_type=address.type, revision=commit)
                entries[name] = _HubFile(f"{address.top}/{entry['path']}", url, entry["size"], headers=headers)
            else:
                entries[name] = None
        page = response.links.get("next", {}).get("url")
    return entries
