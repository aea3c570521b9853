"""The ways in which people write the address of a repository on the Hugging Face Hub."""

from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from ckpt_doctor.backends.remote.errors import without_secrets
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.patterns import regex

_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_REPOSITORY = r"(?:(?P<type>model|dataset|space)s/)?(?P<repository>[\w.-]+/[\w.-]+?)(?:\.git)?"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_URI = regex(rf"{_REPOSITORY}(?:@{_REVISION})?(?:/(?P<inside>.+))?")
_PAGE = regex(rf"{_REPOSITORY}(?:/(?:tree|blob|resolve|raw)/{_REVISION}(?:/(?P<inside>.+))?)?")


@dataclass(frozen=True)
class Address:
    type: str
    repository: str
    revision: str | None
    inside: str

    @property
    def top(self) -> str:
        """The repository as an `hf://` path."""
        prefix = "" if self.type == "model" else f"{self.type}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{prefix}{self.repository}{revision}"


def parse_address(url: str) -> Address | None:
    """Read an `hf://` path or a link copied from the Hub's pages. Gives None for other URLs, and for buckets."""
    parts = urlsplit(url)
    is_page = parts.scheme in ("http", "https") and parts.hostname in _HOSTS
    rest = (parts.path if is_page else url.partition("://")[2]).strip("/")
    if not (is_page or parts.scheme == "hf") or rest.startswith("buckets/"):
        return None
    match = (_PAGE if is_page else _URI).fullmatch(rest)
    if not match:
        help = "write it as hf://ORG/REPO[@REVISION][/PATH], or paste the link to a model, a folder or a file"
        raise misuse(without_secrets(url), "this names no repository on the Hub", help)
    revision = unquote(match["revision"]) if match["revision"] else None
    inside = match["inside"] or ""
    return Address(match["type"] or "model", match["repository"], revision, unquote(inside) if is_page else inside)
