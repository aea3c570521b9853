"""`ckpt-doctor scan`."""

from typing import Any

import click

from ckpt_doctor.api.scan import scan as run_scan
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.terminal import WANTS_JSON, print_json, progress_bar
from ckpt_doctor.core.findings import Severity

_FAILING = {"error": {Severity.ERROR}, "warning": {Severity.ERROR, Severity.WARNING}, "never": set()}


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option("--format", "style", type=click.Choice(["text", "json", "sarif"]), default="text", help="The report.")
@click.option("--deep", is_flag=True, help="Also read every byte: CRCs, NaN and infinity.")
@options.trust
@click.option("--fail-on", type=click.Choice(list(_FAILING)), default="error", help="What makes the exit code 1.")
@options.torch
@options.limits
@options.as_json
@click.pass_context
def scan(
    ctx: click.Context, /, paths: tuple[str, ...], style: str, fail_on: str, as_json: bool, **arguments: Any
) -> None:
    """Say what is wrong with a checkpoint, and whether torch.load accepts it.

    Reads only the files' descriptions, whatever the size of the weights.

    \b
    Examples:
      ckpt-doctor scan out/checkpoint-500
      ckpt-doctor scan model.pt --torch 2.6 --deep
      ckpt-doctor scan models --format sarif --fail-on warning
    """
    ctx.meta[WANTS_JSON] = as_json or style == "json"
    with progress_bar("Reading", is_wanted=arguments["deep"]) as progress:
        report = run_scan(paths, progress=progress, **arguments)
    if ctx.meta[WANTS_JSON]:
        print_json(report)
    elif style == "sarif":
        from ckpt_doctor.cli.render.sarif import sarif

        print_json(sarif(report))
    else:
        from ckpt_doctor.cli.render.scan_text import print_report

        print_report(report, list(paths) or ["."], is_deep=arguments["deep"], flags=_repeated_flags(arguments))
    ctx.exit(int(any(finding.severity in _FAILING[fail_on] for finding in report.findings)))


def _repeated_flags(arguments: dict[str, Any]) -> list[str]:
    """Those that `allowlist` needs too, to reach the same verdict."""
    flags = ["--torch", arguments["torch"]] if arguments["torch"] else []
    return flags + [word for pattern in arguments["trust"] for word in ("--trust", pattern)]
