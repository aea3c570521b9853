"""Reading the small JSON files of a checkpoint."""

import json
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.limits import limit, over_limit


def read_small(source: Source) -> bytes:
    if source.size > limit("header-bytes"):
        raise over_limit("header-bytes", source.path, f"the file has {source.size:,} bytes")
    return source.read(0, source.size)


def read_json_object(source: Source, code: Code, help: str) -> dict[str, Any]:
    """Raises `CheckpointError` with `code` and `help` if the file holds anything else."""
    try:
        content = json.loads(read_small(source))
    except RecursionError:
        raise refusal(code, source.path, "the JSON is nested too deeply", help) from None
    except ValueError as failure:
        raise refusal(code, source.path, f"it is not valid JSON: {failure}", help) from None
    if not isinstance(content, dict):
        raise refusal(code, source.path, "it is JSON, but not an object", help)
    return content
