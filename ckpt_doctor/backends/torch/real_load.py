"""Runs allowlist code and the real `torch.load(weights_only=True)` in another Python."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal

_PROGRAM = r"""
import sys

# The working directory is often the checkpoint's, and no module that came with one may be imported.
sys.path[:] = filter(None, sys.path)
import json, re

def reason(failure):
    text = re.sub(r"\x1b\[[0-9]+m", "", str(failure)).rpartition("WeightsUnpickler error:")[2]
    return f"{type(failure).__name__}: {' '.join(text.split())[:300]}"

job = json.load(sys.stdin)
result = {"torch": "", "setup": None, "failures": {}}
try:
    import torch

    result["torch"] = str(torch.__version__)
    exec(job["code"], {"__name__": "allowlist"})
except Exception as failure:
    result["setup"] = reason(failure)
else:
    for path in job["paths"]:
        try:
            torch.load(path, map_location="cpu", weights_only=True)
        except Exception as failure:
            result["failures"][path] = reason(failure)
with open(job["result"], "w") as file:
    json.dump(result, file)
"""


class Trial(NamedTuple):
    torch: str
    setup: str | None
    """Why torch could not be imported, or the code not run."""
    failures: dict[str, str]


def try_loading(python: str, code: str, paths: list[str]) -> Trial:
    help = "name a Python that has torch with --python"
    # Not through stdout, where DeepSpeed logs on import.
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        job = json.dumps({"code": code, "paths": paths, "result": str(result)})
        try:
            done = subprocess.run([python, "-c", _PROGRAM], input=job.encode(), capture_output=True, check=False)
        except OSError as failure:
            raise refusal(Code.VERIFY_FAILED, python, f"it cannot be run: {failure.strerror}", help) from failure
        if not result.exists():
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or "no message"
            message = f"it ended with status {done.returncode} before the files were loaded ({last_words})"
            raise refusal(Code.VERIFY_FAILED, python, message, f"check that the files fit in memory, or {help}")
        return Trial(**json.loads(result.read_text()))
