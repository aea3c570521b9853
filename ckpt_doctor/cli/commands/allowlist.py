"""`ckpt-doctor allowlist`."""

from dataclasses import replace
from typing import Any

import click

from ckpt_doctor.api import allowlist as api
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.terminal import WANTS_JSON, grouped, print_finding, print_json, say
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.text import counted


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH)
@options.torch
@click.option(
    "--format",
    type=click.Choice(api.FORMATS),
    default="python",
    help="python: for the whole process. context: a with block around one load.",
)
@options.trust
@click.option("--stand-ins", is_flag=True, help="Register inert classes, so that no other package is needed.")
@click.option("--verify", is_flag=True, help="Run the code and the real torch.load in a subprocess.")
@options.python
@options.as_json
@options.limits
@click.pass_context
def allowlist(ctx: click.Context, /, paths: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Print the code that makes torch.load accept the files.

    It allows as little as will do, and never a dangerous name. Exit 0 promises that every file then loads under
    weights_only=True.

    \b
    Examples:
      ckpt-doctor allowlist out/checkpoint-500 > allow.py
      ckpt-doctor allowlist model.pt --trust mypackage.Net --verify
      ckpt-doctor allowlist model.pt --stand-ins --format context
    """
    ctx.meta[WANTS_JSON] = as_json or flags["format"] == "json"
    result = api.allowlist(paths or ".", **flags)
    if ctx.meta[WANTS_JSON]:
        print_json(result)
    else:
        click.echo(result.code, nl=False)
        _print_findings(result.findings)
        if (tried := result.verification) and tried.loaded:
            say(f"Verified: torch {tried.torch} loaded {counted(len(tried.loaded), 'file')} with this code.", err=True)
    ctx.exit(0 if result.complete else 1)


def _print_findings(findings: list[Finding]) -> None:
    """Each once, however many rank files share it."""
    for first, *others in grouped(findings):
        more = f" and {counted(len(others), 'other file')}" if others else ""
        print_finding(replace(first, path=first.path + more), err=True)
