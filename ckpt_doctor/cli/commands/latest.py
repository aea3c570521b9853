"""`ckpt-doctor latest`."""

import os
import sys

import click

from ckpt_doctor.api import latest as api
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.terminal import paragraph, print_json, say
from ckpt_doctor.core.help import command


@click.command()
@click.argument("run", type=options.PATH, default=".")
@options.as_json
@options.limits
@click.pass_context
def latest(ctx: click.Context, run: str, as_json: bool, limits: dict[str, int]) -> None:
    """Print the newest checkpoint of RUN that can be resumed.

    The path stands alone on stdout. Newer checkpoints that are damaged, unfinished or without their optimizer are
    named on stderr. Exit 1 if there is none.

    \b
    Example:
      python train.py --resume_from_checkpoint "$(ckpt-doctor latest out)"
    """
    report = api.latest(run, limits=limits)
    for skipped in report.skipped:
        paragraph(f"Skipped {skipped.path}: {skipped.reason}", hanging="  ", err=True)
    if as_json:
        print_json(report)
    elif report.path is not None and sys.stdout.isatty():
        say(report.path)
    elif report.path is not None:
        click.echo(os.fsencode(report.path))  # A shell needs the name's own bytes.
    if report.path is None:
        say("No checkpoint there can be resumed." + (" See what can be cured:" if report.skipped else ""), err=True)
        if report.skipped:
            say(f"  {command('repair', run)}", err=True, bold=True)
        ctx.exit(1)
