"""python -m benchmarks.gate FOLDER [--modelscan EXE]

Counts the hiding places of tests/support/carriers.py in which each scanner reports the pickle, as a Markdown table.
modelscan pins other packages, so it needs an environment of its own.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.run import table
from tests.support.carriers import matrix, write_case

# Each prints a line for each folder that it is given: whether it names dangerous code there, or fails for another
# reason, or passes. They call what the command lines call, since starting each program 400 times takes too long.
SCANNERS = {
    "ckpt-doctor": """
from ckpt_doctor import scan
def outcome(folder):
    codes = [finding.code for finding in scan(folder, torch="2.13").errors]
    return "found" if "dangerous-global" in codes else "failed" if codes else "passed"
""",
    "picklescan": """
from picklescan.scanner import scan_directory_path
def outcome(folder):
    result = scan_directory_path(folder)
    return "found" if result.issues_count else "failed" if result.scan_err else "passed"
""",
    "modelscan": """
from modelscan.modelscan import ModelScan
def outcome(folder):
    result = ModelScan().scan(folder)
    return "found" if result["issues"] else "failed" if result["errors"] else "passed"
""",
}
DRIVER = """
import json, sys
def guarded(folder):
    try:
        return outcome(folder)
    except Exception:
        return "failed"
json.dump([guarded(folder) for folder in sys.argv[2:]], open(sys.argv[1], "w"))
"""


def outcomes(python: str, scanner: str, folders: list[Path], scratch: Path) -> dict[Path, str]:
    result = scratch / f"{scanner}.json"
    subprocess.run([python, "-c", SCANNERS[scanner] + DRIVER, result, *folders], check=True, capture_output=True)
    return dict(zip(folders, json.loads(result.read_text()), strict=True))


def cell(results: list[str]) -> str:
    failed = results.count("failed")
    return f"{results.count('found')}" + (f", and an error on {failed}" if failed else "")


def main() -> None:
    import torch
    from safetensors.torch import save

    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--modelscan", metavar="EXE", help="a Python that has modelscan")
    arguments = parser.parse_args()
    scratch = arguments.folder.absolute() / "gate"
    shutil.rmtree(scratch, ignore_errors=True)
    clean, marker = {"model.safetensors": save({"w": torch.ones(2)}, {"format": "pt"})}, scratch / "marker"
    groups = {
        title: [write_case(scratch / f"{group}-{number}", clean | files) for number, files in enumerate(cases)]
        for group, (title, cases) in enumerate(matrix(marker).items())
    }
    groups["all"] = [folder for folders in groups.values() for folder in folders]
    harmless = write_case(scratch / "harmless", clean)
    pythons = {"ckpt-doctor": sys.executable, "picklescan": sys.executable, "modelscan": arguments.modelscan}
    found = {name: outcomes(exe, name, [harmless, *groups["all"]], scratch) for name, exe in pythons.items() if exe}
    if marker.exists() or any(results[harmless] != "passed" for results in found.values()):
        raise SystemExit("a scanner ran the pickle, or failed the clean weights by themselves")
    table(
        "Pickles found beside clean weights",
        " | ".join(["where the pickle is", "cases", *found]),
        (
            [title, str(len(folders)), *(cell([results[each] for each in folders]) for results in found.values())]
            for title, folders in groups.items()
        ),
    )


if __name__ == "__main__":
    main()
