"""Checkpoints at a URL: on the Hugging Face Hub, on a web server, or wherever fsspec reaches."""

from importlib.util import find_spec

from ckpt_doctor.backends.remote import stores
from ckpt_doctor.backends.remote.errors import UNESCAPED_LOGIN, translating, without_secrets
from ckpt_doctor.backends.remote.hub_address import parse_address
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.text import listed


def locate_remote(url: str) -> tuple[Folder | None, Source | None]:
    """Find what a URL names: a folder and None, or a file and its folder. A web server has no folders."""
    path, scheme = without_secrets(url), url.partition(":")[0].lower()
    if scheme in ("file", "local"):
        # As a URL it would slip past the check that an input is never the output.
        raise misuse(path, "a local file needs no URL", f"leave out {scheme}://")
    if UNESCAPED_LOGIN.search(url):
        raise misuse(path, "the password in the URL has a /, ? or #", "write them as %2F, %3F and %23")
    with translating(path):
        if address := parse_address(url):
            _require_packages(path, "huggingface_hub", "requests")
            from ckpt_doctor.backends.remote import hub

            return hub.locate(address)
        if scheme in ("http", "https"):
            _require_packages(path, "requests")
            from ckpt_doctor.backends.remote import web

            return None, web.locate(url)
        _require_packages(path, "fsspec")
        return stores.locate(url)


def _require_packages(path: str, *packages: str) -> None:
    absent = [package for package in packages if not find_spec(package)]
    if absent:
        message = f"reading from this URL needs packages that are not installed: {listed(absent)}"
        help = Help("install the remote extra, from ckpt-doctor's source folder", "pip install '.[remote]'")
        raise refusal(Code.MISSING_PACKAGE, path, message, help)
