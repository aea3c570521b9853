"""Loopback servers over a folder: a web server with range requests, which also speaks the Hub's read API."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
PAGE = 3


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent = [], 0
        self.serves_ranges = True
        self.authorization = None
        """The header that it insists on."""
        self.before = lambda request: None
        """Called for each request. It may return a status to answer with, or set `request.cut_after`."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.cut_after = None
        self.server.requests.append(self.path)
        url = urlsplit(self.path)
        if status := self.server.before(self):
            self._answer(status)
        elif self.server.authorization not in (None, self.headers["Authorization"]):
            self._answer(401)
        elif match := re.fullmatch(r"/api/models/org/repo(?:/revision/(.+))?", url.path):
            known = unquote(match[1] or "main") in ("main", "refs/pr/1")
            self._answer(200 if known else 404, {"id": "org/repo", "sha": COMMIT})
        elif match := re.fullmatch(rf"/api/models/org/repo/tree/{COMMIT}/?(.*)", url.path):
            self._list(self.server.folder / unquote(match[1]), url)
        elif url.path.startswith(hub_files := f"/org/repo/resolve/{COMMIT}"):
            self._answer(302, Location=url.path.removeprefix(hub_files) + "?signature=for-the-cdn")
        else:
            self._send_file(self.server.folder / unquote(url.path[1:]))

    def do_HEAD(self):
        self._answer(self.server.before(self) or 405)

    def _answer(self, status, content=None, **headers):
        body = json.dumps(content).encode()
        self._start(status, len(body), headers)
        self.wfile.write(body if self.command == "GET" else b"")

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _list(self, folder, url):
        if not folder.is_dir():
            return self._answer(404)
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(self.server.folder)),
                "size": path.stat().st_size,
                "oid": "0",
            }
            for path in sorted(folder.iterdir())
        ]
        at = int(parse_qs(url.query).get("cursor", [0])[0])
        following = {"Link": f'<{self.server.url}{url.path}?cursor={at + PAGE}>; rel="next"'}
        self._answer(200, entries[at : at + PAGE], **(following if at + PAGE < len(entries) else {}))

    def _send_file(self, path):
        if not path.is_file():
            return self._answer(404)
        size = path.stat().st_size
        status, start, stop, headers = 200, 0, size, {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if self.server.serves_ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, start, stop = 206, int(match[1]), min(int(match[2]) + 1, size)
            if start >= size:
                return self._answer(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._start(status, stop - start, headers)
        if self.cut_after is not None:
            stop, self.close_connection = min(stop, start + self.cut_after), True
        with path.open("rb") as file:
            file.seek(start)
            while block := file.read(min(1 << 16, stop - file.tell())):
                self.server.sent += len(block)
                self.wfile.write(block)


def range_of(request):
    """The first and the last byte that a request asks for."""
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    return first, last


def is_long(request):
    """Whether a request is for a tensor's values, and not for a header."""
    first, last = range_of(request)
    return last - first > 1_000_000


@contextmanager
def serving(folder):
    """The folder's files by their paths, and as the Hub repository org/repo."""
    with _Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
