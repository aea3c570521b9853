"""Running the command line as a user does."""

import subprocess
import sys


def doctor(*args, **options):
    done = subprocess.run(
        [sys.executable, "-m", "ckpt_doctor", *map(str, args)], capture_output=True, text=True, timeout=120, **options
    )
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    return done
