"""`ckpt-doctor scan`."""

from typing import Any

import click

from ckpt_doctor.analyzer.scanning import Scan, scan_paths
from ckpt_doctor.analyzer.waivers import Waivers
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.terminal import WANTS_JSON, print_json, progress_bar
from ckpt_doctor.core.findings import Severity
from ckpt_doctor.core.limits import applying
from ckpt_doctor.loaders.discovery.survey import as_paths

_FAILING = {"error": {Severity.ERROR}, "warning": {Severity.ERROR, Severity.WARNING}, "never": set()}


@click.command(short_help="Say whether a checkpoint will load and resume.")
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option(
    "--format", "style", type=click.Choice(["text", "json", "sarif"]), default="text", help="The format of the report."
)
@click.option("--deep", is_flag=True, help="Read every byte, to check the checksums and find NaN and infinity.")
@click.option(
    "--verify", is_flag=True, help="Have your transformers build the model, and compare every name and shape."
)
@options.python
@options.trust
@click.option(
    "--fail-on",
    type=click.Choice(list(_FAILING)),
    default="error",
    help="Exit with 1 on a finding of this severity or worse. Default: error.",
)
@click.option(
    "--strict", is_flag=True, help="Skip nothing but .git, and fail if a file that could run code cannot be examined."
)
@click.option("--exclude", multiple=True, metavar="GLOB", help="Skip the files and folders that match.")
@click.option("--ignore", multiple=True, metavar="CODE", help="Do not fail on findings with this code.")
@click.option(
    "--baseline",
    type=options.PATH,
    metavar="REPORT.json",
    help="Do not fail on the findings of this earlier JSON report.",
)
@click.option("--allow-empty", is_flag=True, help="Do not fail on a path that holds no checkpoint.")
@options.verbose
@options.torch
@options.limits
@options.as_json
@click.pass_context
def scan(
    ctx: click.Context,
    /,
    paths: tuple[str, ...],
    style: str,
    fail_on: str,
    ignore: tuple[str, ...],
    baseline: str | None,
    allow_empty: bool,
    verbose: bool,
    as_json: bool,
    limits: dict[str, int],
    **arguments: Any,
) -> None:
    """Say whether a checkpoint will load and resume, and what is wrong if not.

    It reads only the files' headers and a few values of each weight, so it is quick at any size.

    \b
    Examples:
      ckpt-doctor scan out/checkpoint-500
      ckpt-doctor scan model.pt --torch 2.6 --deep
      ckpt-doctor scan models --format sarif --fail-on warning
    """
    ctx.meta[WANTS_JSON] = as_json or style == "json"
    waivers = Waivers.of(ignore, baseline, allow_empty)
    with applying(limits):
        with progress_bar("Reading", is_wanted=arguments["deep"]) as progress:
            scanned = waivers.applied_to(scan_paths(as_paths(paths), progress=progress, **arguments))
        if ctx.meta[WANTS_JSON]:
            print_json(scanned.report)
        elif style == "sarif":
            from ckpt_doctor.cli.render.sarif import sarif

            print_json(sarif(scanned.report))
        else:
            _print_text(
                scanned, as_paths(paths), verbose, arguments["deep"], options.repeated({**arguments, "limits": limits})
            )
    ctx.exit(int(any(each.severity in _FAILING[fail_on] and not each.waived for each in scanned.report.findings)))


def _print_text(scanned: Scan, paths: list[str], verbose: bool, is_deep: bool, flags: list[str]) -> None:
    from ckpt_doctor.cli.render.scan.brief import print_brief
    from ckpt_doctor.cli.render.scan.detail import print_detail

    paths = [options.shown(path) for path in paths]
    (print_detail if verbose else print_brief)(scanned, paths, is_deep=is_deep, flags=flags)
