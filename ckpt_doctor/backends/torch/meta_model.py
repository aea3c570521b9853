"""Has the transformers of another Python load a model's names and shapes on the meta device, which takes no memory."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal

_PROGRAM = r"""
import json, sys
import torch, transformers

def without_code(value):
    # An attention's or the experts' implementation can name a kernel on the Hub, and auto_map names modules.
    if not isinstance(value, dict):
        return value
    named_code = lambda key: "_implementation" in key or key in ("auto_map", "custom_pipelines", "transformers_weights")
    return {key: without_code(inner) for key, inner in value.items() if not named_code(key)}

def is_model(kind):
    return isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)

def load(fields, tensors):
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        return {"unknown": "has no model type " + fields["model_type"]}
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(without_code(fields))
    name = config.architectures[0] if config.architectures else None
    kind = getattr(transformers, name, None) if name else transformers.MODEL_MAPPING.get(type(config), None)
    if not is_model(kind):
        return {"unknown": f"has no class {name or 'for it'}"}
    state = {}
    for name, (dtype, shape) in tensors.items():
        state[name] = torch.empty(shape, dtype=getattr(torch, dtype, None), device="meta")
    _, info = kind.from_pretrained(
        None, config=config, state_dict=state, device_map="meta", ignore_mismatched_sizes=True, output_loading_info=True
    )
    mismatched = [
        f"{each[0]} has shape {list(each[1])}, not {list(each[2])}" if isinstance(each, tuple) else each
        for each in info["mismatched_keys"]
    ]
    missing, unused = sorted(info["missing_keys"]), sorted(info["unexpected_keys"])
    return {"missing": missing, "mismatched": sorted(mismatched), "unused": unused}

# Tied weights that are both present are compared, and these have no values.
torch.equal = lambda first, second: first.shape == second.shape
outcomes = []
for fields, tensors in json.load(sys.stdin):
    try:
        outcomes.append(load(fields, tensors))
    except Exception as failure:
        reason = f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
        is_about_here = isinstance(failure, (ImportError, NotImplementedError, OSError))
        if is_about_here or "meta" in reason or "accelerate" in reason:
            outcomes.append({"unknown": "cannot build it here: " + reason})
        else:
            outcomes.append({"failure": reason})
with open("result.json", "w") as file:
    json.dump({"version": transformers.__version__, "outcomes": outcomes}, file)
"""

Tensors = Mapping[str, tuple[str, Sequence[int]]]
"""The dtype and the shape of each."""


class Outcome(NamedTuple):
    missing: Sequence[str] = ()
    mismatched: Sequence[str] = ()
    unused: Sequence[str] = ()
    failure: str = ""
    """The exception that `from_pretrained` raised."""
    unknown: str = ""
    """Why this transformers cannot tell."""


def load_on_meta(python: str, models: Sequence[tuple[Mapping[str, Any], Tensors]]) -> tuple[str, list[Outcome]]:
    """The release of transformers, and what it made of each config with its tensors.

    The process runs offline in an empty folder and is told no path, so it can import nothing that came with a model.
    """
    help = "name a Python that has torch, transformers and accelerate with --python"
    executable = os.path.abspath(python) if os.sep in python else python
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                [executable, "-c", _PROGRAM],
                input=json.dumps(models).encode(),
                capture_output=True,
                check=False,
                cwd=folder,
                env={**os.environ, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"},
            )
        except OSError as failure:
            raise refusal(Code.VERIFY_FAILED, python, f"it cannot be run: {failure.strerror}", help) from failure
        result = Path(folder, "result.json")
        if not result.exists():
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or "no message"
            message = f"it ended with status {done.returncode} before the models were built ({last_words})"
            raise refusal(Code.VERIFY_FAILED, python, message, help)
        answer = json.loads(result.read_text())
    return answer["version"], [Outcome(**outcome) for outcome in answer["outcomes"]]
