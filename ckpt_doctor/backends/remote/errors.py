"""What went wrong with a request, in words that hold no credential."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import responses

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.patterns import regex

# A user name alone is a token on the web, but a container or a revision elsewhere.
_LOGIN = regex(r"(?:(?<=http://)|(?<=https://))[^/\s]*@|(?<=://)[^/\s]*:[^/\s]*@", re.IGNORECASE)
# A password with a bare /, ? or # ends the host's name early, and would be printed as a port and a path.
UNESCAPED_LOGIN = regex(r"(?<=://)[^/\s:@\[]*:(?![0-9]*[/?#])[^/?#\s@]*[/?#][^\s@]*@")
_AGAIN = "check the address and the connection, then run the command again"


def without_secrets(url: str) -> str:
    """Take the login and the query out of a URL.

    A query may be a signature, so a digest stands for it, which still tells two URLs apart.
    """
    address, _, query = _LOGIN.sub("", UNESCAPED_LOGIN.sub("", url)).partition("?")
    digest = hashlib.sha256(query.encode(errors="replace")).hexdigest()[:6]
    return f"{address}?redacted-{digest}" if query else address


def status_failure(path: str, status: int) -> CheckpointError:
    answer = f"the server answered {status} {responses.get(status, '')}".rstrip()
    on_hub = path.startswith("hf://")
    if status in (401, 403) and on_hub:
        help = "check the name, ask for access on the model's page, and set HF_TOKEN or run `hf auth login`"
        return refusal(Code.ACCESS_DENIED, path, f"{answer}: the repository is private, gated or does not exist", help)
    if status in (401, 403):
        help = "give a login in the URL or in ~/.netrc; if the URL is signed, it may have expired"
        return refusal(Code.ACCESS_DENIED, path, answer, help)
    if status in (404, 410):
        help = "check the repository, the revision and the path" if on_hub else "check the URL"
        return refusal(Code.MISSING_FILE, path, answer, help)
    return refusal(Code.NETWORK_ERROR, path, answer, _AGAIN)


def _failure(path: str, failure: BaseException) -> CheckpointError:
    causes = list(_causes(failure))
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(status, int):
            return status_failure(path, status)
    if isinstance(failure, FileNotFoundError):
        return refusal(Code.MISSING_FILE, path, "no such file or folder", "check the URL")
    if isinstance(failure, ImportError):
        help = "install it where ckpt-doctor is installed: s3fs for s3://, gcsfs for gs://, adlfs for az://"
        return refusal(Code.MISSING_PACKAGE, path, f"fsspec lacks a package: {_words(failure)}", help)
    if isinstance(failure, PermissionError) or "Credentials" in type(failure).__name__:
        help = "set up credentials as for the store's own tools; for a public S3 bucket, set FSSPEC_S3_ANON=true"
        return refusal(Code.ACCESS_DENIED, path, f"access was refused: {_words(failure)}", help)
    # The innermost says it best: "Connection refused".
    return refusal(Code.NETWORK_ERROR, path, f"the request failed: {_words(causes[-1])}", _AGAIN)


def _causes(failure: BaseException | None) -> Iterator[BaseException]:
    while failure is not None:
        yield failure
        failure = failure.__cause__ if failure.__suppress_context__ else failure.__context__


def _words(failure: BaseException) -> str:
    """The first line of an exception's message, without the logins, queries and tokens that libraries quote."""
    text = re.sub(r"\?\S+|Bearer \S+", "", _LOGIN.sub("", str(failure)))
    return text.partition("\n")[0][:300] or type(failure).__name__


@contextmanager
def translating(path: str) -> Iterator[None]:
    """Turn whatever a client raises into a `CheckpointError` about `path`."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as failure:  # Each of fsspec's many clients has exceptions of its own.
        raise _failure(path, failure) from None  # The cause may spell out a signed URL.
