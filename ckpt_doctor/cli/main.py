"""The `ckpt-doctor` program: finds the command, and turns every failure into a message and an exit code."""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from ckpt_doctor import __version__
from ckpt_doctor.cli.render.terminal import fail
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, UsageError, error

COMMANDS = ("scan", "allowlist", "convert", "reshard", "repair", "latest", "show", "diff")

atexit.register(gc.freeze)  # Python's last search for cycles takes a tenth of a short run.
# We have threads of our own, and numpy's thread for each core of a login node can exceed its limits.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Imports only the command that runs: imports are most of the time that a scan takes."""
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"ckpt_doctor.cli.commands.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # A large checkpoint is millions of objects that live to the end, and the collector would keep visiting them.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            return super().invoke(ctx)
        except CheckpointError as failure:
            finding, is_usage = failure.finding, isinstance(failure, UsageError)
        except MemoryError:
            help = "run it with more memory, or lower a limit to be refused sooner: --limit nodes=1000000"
            finding = error(Code.OVER_LIMIT, ".", "the file's description does not fit in memory", help)
            is_usage = False
        fail(ctx, finding)
        # For these two, 1 is an answer: the checkpoints differ, or there is none to resume from.
        ctx.exit(2 if is_usage or ctx.invoked_subcommand in ("diff", "latest") else 1)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ckpt-doctor")
def main() -> None:
    """Find out what is wrong with a PyTorch checkpoint, and cure it.

    No code from the file runs, and torch need not be installed.

    \b
    Examples:
      ckpt-doctor scan out/checkpoint-500
      ckpt-doctor convert out/checkpoint-500 --to hf
      ckpt-doctor reshard out/checkpoint-500 --world-size 6 -o resharded
      ckpt-doctor repair out/checkpoint-500 --log train.log
    """
