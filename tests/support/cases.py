"""The bundled checkpoints, and comparing output with the hashes of the live model that saved them."""

import hashlib
import json
import shutil
from pathlib import Path

import safetensors

FIXTURES = Path(__file__).parent.parent / "fixtures"
CASES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))


def expected(case):
    return json.loads((FIXTURES / case / "expected.json").read_text())


def target(case):
    return FIXTURES / case / expected(case)["target"]


def copy_of(case, folder):
    """Copy a case under `folder`, and return the copy's target."""
    shutil.copytree(FIXTURES / case, folder / case)
    return folder / case / expected(case)["target"]


def hashes(output):
    """Each tensor of a safetensors file or folder as expected.json has it, read by the reference library."""
    return {
        name: {"dtype": entry["dtype"], "shape": entry["shape"], "sha256": hashlib.sha256(entry["data"]).hexdigest()}
        for path in (sorted(output.glob("*.safetensors")) if output.is_dir() else [output])
        for name, entry in safetensors.deserialize(path.read_bytes())
    }


def contents(folder):
    """Every file under a folder with its bytes, to show that nothing changed."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
