"""Reading the small JSON files of a checkpoint."""

import json
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.limits import limit, over_limit


def read_small(source: Source) -> bytes:
    if source.size > limit("header-bytes"):
        raise over_limit("header-bytes", source.path, f"the file has {source.size:,} bytes")
    return source.read(0, source.size)


def read_json_object(source: Source, code: Code, help: str) -> dict[str, Any]:
    """Raises `CheckpointError` with `code` and `help` if the file holds anything else."""
    content: dict[str, Any] = parse_json(read_small(source), source.path, dict, code, help)
    return content


def read_strict_json(source: Source, kind: type, code: Code, help: str) -> Any:
    """Read a file as the model libraries do, which take nothing but UTF-8 without a byte order mark.

    Raises `CheckpointError` with `code` and `help` unless it holds a value of this `kind`.
    """
    data = read_small(source)
    if not data.strip():
        raise refusal(code, source.path, "the file is empty", help)
    if data.startswith(b"version https://git-lfs"):
        message = "a Git LFS pointer, not the file that it stands for"
        raise refusal(code, source.path, message, Help("fetch it", "git lfs pull"))
    require_plain_utf8(data, source.path, code, "save it as UTF-8 without a byte order mark")
    return parse_json(data, source.path, kind, code, help)


def require_plain_utf8(data: bytes, path: str, code: Code, help: str) -> None:
    if json.detect_encoding(data) != "utf-8" and data.strip(b"\0"):
        message = "it is UTF-16 or starts with a byte order mark, on which the library's JSON reader fails"
        raise refusal(code, path, message, help)


def parse_json(data: bytes, path: str, kind: type, code: Code, help: str) -> Any:
    try:
        content = json.loads(data)
    except RecursionError:
        raise refusal(code, path, "the JSON is nested too deeply", help) from None
    except ValueError as failure:
        raise refusal(code, path, f"it is not valid JSON: {failure}", help) from None
    if not isinstance(content, kind):
        raise refusal(code, path, "it is JSON, but not an object", help)
    return content
