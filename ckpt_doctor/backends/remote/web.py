"""A file behind an HTTP URL, read by range requests.

fsspec's own HTTP client will not do: it has no retries, reports a 401 as a missing file, and takes whatever a server
sends, be it the whole file, for the range that it asked for.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import requests
from urllib3 import Retry

from ckpt_doctor.backends.remote.errors import status_failure, without_secrets
from ckpt_doctor.backends.remote.files import Chunks, RemoteFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.io.sources import changed
from ckpt_doctor.core.parallel import stop_if_abandoned
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import human_bytes

CHUNK = 1 << 17
RETRIES, FIRST_WAIT_SECONDS = 4, 0.25
_TIMEOUT_SECONDS = 30
_LARGEST_WITHOUT_RANGES = 32_000_000
_CONTENT_RANGE = regex(r"bytes ([0-9]+)-[0-9]+/([0-9]+)")


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: Iterator[bytes]


class Attempts:
    """Counts the broken connections of one request, and waits longer after each."""

    def __init__(self) -> None:
        self.failures = 0

    @contextmanager
    def next(self) -> Iterator[None]:
        """Swallow a client's exception, so that the caller's loop tries again, until too many have come in a row."""
        stop_if_abandoned()
        try:
            yield
        except CheckpointError:
            raise
        except Exception:
            self.failures += 1
            if self.failures > RETRIES:
                raise
            time.sleep(FIRST_WAIT_SECONDS * 2 ** (self.failures - 1))


@dataclass(eq=False)
class WebFile(RemoteFile):
    path: str
    url: str = field(repr=False)
    size: int = -1
    """Below 0 until the first answer tells."""
    version: str | None = None

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path.rpartition("/")[2])

    def request(self, headers: dict[str, str]) -> AbstractContextManager[Answer]:
        return _get(self.url, headers)

    def fetch(self, start: int, stop: int) -> Chunks:
        """Give the bytes, and resume a response that breaks off. The clients retry only on a busy server."""
        attempts = Attempts()
        while start < stop:
            asked_from = start
            with attempts.next():
                for chunk in self._fetch_once(start, stop):
                    start += len(chunk)
                    attempts.failures = 0
                    yield chunk
                if start == asked_from and self.size:
                    raise ConnectionError("the server sent none of the bytes")
            if self.size >= 0:
                stop = min(stop, self.size)

    def _fetch_once(self, start: int, stop: int) -> Chunks:
        with self.request({"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}) as answer:
            position, size = self._extent(answer)
            version = answer.headers.get("ETag") or answer.headers.get("Last-Modified")
            if self.size < 0:
                self.size, self.version = size, version
            if size != self.size or self.version not in (None, version):
                raise changed(self.path)
            sends_too_much = answer.status == 200 and size > max(stop - start, _LARGEST_WITHOUT_RANGES)
            if position > start or sends_too_much:
                raise self._no_ranges(f"does not serve parts of a file, and this one has {human_bytes(size)}")
            if not size:
                return
            for chunk in answer.body:
                if part := chunk[max(start - position, 0) : stop - position]:
                    yield part
                position += len(chunk)
                if position > stop:
                    return

    def _extent(self, answer: Answer) -> tuple[int, int]:
        """Where in the file the body starts, and the size of the file."""
        if answer.status == 416:  # No byte lies in the range: the file is empty, or has shrunk.
            return 0, 0
        if answer.status not in (200, 206):
            raise status_failure(self.path, answer.status)
        if answer.headers.get("Content-Encoding", "identity") != "identity":
            raise self._no_ranges("compresses the file, so its parts cannot be found")
        if answer.status == 206 and (match := _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))):
            return int(match[1]), int(match[2])
        if answer.status == 200 and (length := answer.headers.get("Content-Length", "")).isdecimal():
            return 0, int(length)
        if answer.status == 200 and self.size >= 0:
            return 0, self.size
        raise self._no_ranges("does not tell the size of the file")

    def _no_ranges(self, fault: str) -> CheckpointError:
        return refusal(Code.NO_RANGE_REQUESTS, self.path, f"the server {fault}", "download the file, and give its path")


def locate(url: str) -> WebFile:
    file = WebFile(without_secrets(url), url)
    if not file.name:
        help = "give the URL of one file; for several, use hf://, s3:// or gs://, or download them"
        raise refusal(Code.NOT_A_CHECKPOINT, file.path, "the folders of a web server cannot be listed", help)
    b"".join(file.fetch(0, 1))  # Not HEAD, which a URL signed for GET does not allow.
    return file


@cache
def _session() -> requests.Session:
    # Broken connections are left to `fetch`: urllib3 would log the URL, signature and all.
    retry = Retry(
        RETRIES,
        connect=0,
        read=0,
        other=0,
        status_forcelist=(408, 429, 500, 502, 503, 504),
        backoff_factor=FIRST_WAIT_SECONDS,
        raise_on_status=False,
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64, max_retries=retry))
    return session


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[Answer]:
    with _session().get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        yield Answer(response.status_code, response.headers, response.iter_content(CHUNK))
