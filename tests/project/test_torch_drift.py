import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent.parent / "scripts/check_torch_drift.py"


def check(*flags):
    return subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True, timeout=120)


def test_the_table_matches_the_installed_torch():
    done = check()

    assert done.returncode == 0, done.stdout + done.stderr


def test_another_releases_row_is_drift():
    done = check("--row", "2.5")

    assert done.returncode == 1
    assert "builtins.set" in done.stdout
    assert "sets_items_of_anything" in done.stdout
