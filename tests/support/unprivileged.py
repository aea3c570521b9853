"""Running the command line so that file permissions hold, even when the tests run as root."""

import json
import os
import subprocess
import sys


def doctor_as_a_user(*args):
    """The exit code and the JSON report."""
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [*drop, sys.executable, "-m", "ckpt_doctor", *map(str, args), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done.returncode, json.loads(done.stdout)
