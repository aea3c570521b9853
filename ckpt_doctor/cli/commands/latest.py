"""`ckpt-doctor latest`."""

import os
import sys

import click

from ckpt_doctor.api import latest as api
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.terminal import paragraph, print_json, say
from ckpt_doctor.core.help import Command, command


@click.command()
@click.argument("run", type=options.PATH, default=".")
@click.option("--deep", is_flag=True, help="Read every value of a checkpoint before it is chosen.")
@options.as_json
@options.limits
@click.pass_context
def latest(ctx: click.Context, run: str, deep: bool, as_json: bool, limits: dict[str, int]) -> None:
    """Print the newest checkpoint of RUN that can be resumed.

    The path stands alone on stdout. Newer checkpoints that are damaged, unfinished, diverged or without their optimizer
    are named on stderr. Exit 1 if there is none, or RUN does not exist yet. Exit 2 if that cannot be told.

    \b
    Example:
      python train.py --resume_from_checkpoint "$(ckpt-doctor latest out)"
    """
    point = api.resume_point(run, deep=deep, limits=limits)
    report = api.report_of(point)
    for skipped in report.skipped:
        paragraph(f"Skipped {skipped.path}: {skipped.reason}", hanging="  ", err=True)
    if point.chosen:
        for finding in (*point.chosen.obstacles, *point.chosen.doubts):
            paragraph(
                f"Note on {point.chosen.path}: {api.reason_of(finding, point.chosen.path)}", hanging="  ", err=True
            )
    if as_json:
        print_json(report)
    elif report.path is not None and sys.stdout.isatty():
        say(report.path)
    elif report.path is not None:
        click.echo(os.fsencode(report.path))  # A shell needs the name's own bytes.
    if report.path is None:
        shown = options.shown(run)
        cures = (finding.help.command for each in point.skipped for finding in each.obstacles)
        is_curable = any(isinstance(cure, Command) and cure.verb == "repair" for cure in cures)
        say(f"No checkpoint in {shown} can be resumed.", err=True)
        if is_curable:
            say("See what can be cured:", err=True)
            say(f"  {command('repair', shown)}", err=True, bold=True)
        ctx.exit(1)
