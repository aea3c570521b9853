"""The script that holds the table of known names against installed packages passes here, and sees a change."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_known_names.py"


def check(*arguments, packages=None):
    """With `packages`, the script sees only that folder, and none that is installed."""
    flags, path = (["-S"], {"PYTHONPATH": str(packages)}) if packages else ([], {})
    command = [sys.executable, *flags, SCRIPT, *arguments]
    return subprocess.run(command, env=os.environ | path, capture_output=True, text=True)


def release_of_gymnasium(folder, box):
    (folder / "gymnasium/spaces").mkdir(parents=True)
    (folder / "gymnasium/__init__.py").write_text("raise ImportError")
    (folder / "gymnasium/spaces/base.py").write_text("class Base:\n    def __del__(self): ...\n")
    (folder / "gymnasium/spaces/box.py").write_text(box)
    return folder


@pytest.mark.slow
def test_the_table_matches_the_installed_packages():
    done = check()

    assert done.returncode == 0, done.stdout + done.stderr
    assert {"sklearn", "transformers", "torch"} <= {line.partition(":")[0] for line in done.stdout.splitlines()}


@pytest.mark.parametrize(
    ("box", "words"),
    [
        ("class Box: ...", "The table matches"),
        ("from .base import Base\nclass Box(Base): ...", "runs gymnasium.spaces.base.Base.__del__"),
        ("import enum\nclass Box(enum.Enum): ...", "it is an enum"),
        ("from .base import Base as Box", "import of gymnasium.spaces.base.Base"),
        ("from subprocess import Popen as Box", "import of subprocess.Popen"),
        ("class Crate: ...", "defines none"),
    ],
)
def test_a_class_that_has_changed_fails_the_check(tmp_path, box, words):
    done = check(packages=release_of_gymnasium(tmp_path, box))

    assert words in done.stdout, done.stderr
    assert done.returncode == (words != "The table matches")


def test_missing_lists_the_classes_to_read(tmp_path):
    done = check("--missing", "gymnasium", packages=release_of_gymnasium(tmp_path, "class Box: ..."))

    assert done.stdout == "gymnasium.spaces.base: Base () gymnasium.spaces.base.Base.__del__\n"
