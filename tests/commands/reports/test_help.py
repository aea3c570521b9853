import re
import shlex

import pytest
from click.testing import CliRunner

from ckpt_doctor import __version__
from ckpt_doctor.cli.main import COMMANDS, main
from tests.support.program import doctor


@pytest.mark.parametrize("verb", ["", *COMMANDS])
def test_help_has_examples_that_parse(verb):
    lines = doctor(*verb.split(), "--help").stdout.splitlines()
    examples = [line[line.index("ckpt-doctor ") :] for line in lines if f"ckpt-doctor {verb}" in line]
    examples = [line for line in examples if "[OPTIONS]" not in line]

    assert examples
    for example in examples:
        _, name, *args = shlex.split(re.split(r"[|>)#]", example)[0])  # It may stand inside a longer line of shell.
        main.get_command(None, name).make_context(name, args)  # Raises on an unknown flag or a wrong value.


def test_version():
    assert doctor("--version").stdout == f"ckpt-doctor, version {__version__}\n"


def complete(line):
    words = line.split(" ")
    env = {"_CKPT_DOCTOR_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(len(words) - 1)}
    return CliRunner().invoke(main, prog_name="ckpt-doctor", env=env).output.split()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ckpt-doctor s", ["plain,scan", "plain,show"]),
        ("ckpt-doctor diff --na", ["plain,--names-only"]),
        ("ckpt-doctor convert x --to s", ["plain,safetensors"]),
        ("ckpt-doctor show ou", ["file,ou"]),
    ],
)
def test_the_shell_completes_commands_flags_choices_and_paths(line, offered):
    assert complete(line) == offered
