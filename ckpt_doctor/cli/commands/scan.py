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


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option("--format", "style", type=click.Choice(["text", "json", "sarif"]), default="text", help="The report.")
@click.option("--deep", is_flag=True, help="Also read every byte: CRCs, NaN and infinity.")
@click.option("--verify", is_flag=True, help="Have your transformers compare every name and shape, in a subprocess.")
@click.option("--python", metavar="EXE", help="The Python for --verify. Default: the active environment's.")
@options.trust
@click.option("--fail-on", type=click.Choice(list(_FAILING)), default="error", help="What makes the exit code 1.")
@click.option("--strict", is_flag=True, help="Pass over only .git, and fail on code that cannot be examined.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Pass over the files and folders that match.")
@click.option("--ignore", multiple=True, metavar="CODE", help="Waive the findings with this code.")
@click.option("--baseline", type=options.PATH, metavar="REPORT.json", help="Waive the findings of this earlier report.")
@click.option("--allow-empty", is_flag=True, help="Pass a path that holds no checkpoint.")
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

    Reads the files' descriptions and a few values of each weight, whatever their size.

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
    from ckpt_doctor.backends.remote.errors import without_secrets
    from ckpt_doctor.cli.render.scan.brief import print_brief
    from ckpt_doctor.cli.render.scan.detail import print_detail

    paths = [without_secrets(path) if "://" in path else path for path in paths]
    (print_detail if verbose else print_brief)(scanned, paths, is_deep=is_deep, flags=flags)
