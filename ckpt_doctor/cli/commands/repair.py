"""`ckpt-doctor repair`."""

from typing import Any

import click

from ckpt_doctor.api import repair as api
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.repair_text import print_report
from ckpt_doctor.cli.render.terminal import print_json, progress_bar


@click.command()
@click.argument("path", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, metavar="DIR", help="Write a complete repaired copy there.")
@click.option("--in-place", is_flag=True, help="Repair PATH itself. Each replaced file is kept as NAME.bak.")
@click.option(
    "--log",
    type=options.PATH,
    metavar="FILE",
    help="The run's console output, from which the history of the loss is rebuilt.",
)
@click.option("--allow-lossy", is_flag=True, help="Also apply the cures that lose something, such as tensors.")
@click.option(
    "--transformers", metavar="X.Y", help="Write trainer_state.json for this release. Default: the one that saved it."
)
@options.verbose
@options.torch
@options.trust
@options.as_json
@options.limits
@click.pass_context
def repair(ctx: click.Context, /, path: str, verbose: bool, as_json: bool, **flags: Any) -> None:
    """Cure a checkpoint, or a whole run, so that training can resume.

    Without -o or --in-place, it prints the plan and changes nothing. It ends with a scan: exit 0 means that no error
    is left.

    \b
    Examples:
      ckpt-doctor repair out/checkpoint-500 --log train.log
      ckpt-doctor repair out --log train.log --in-place
      ckpt-doctor repair model.safetensors -o salvaged --allow-lossy
    """
    with progress_bar("Repairing") as progress:
        report = api.repair(path, progress=progress, **flags)
    if as_json:
        print_json(report)
    else:
        print_report(report, _repeated(flags), verbose=verbose)
    ctx.exit(1 if report.errors else 0)


def _repeated(flags: dict[str, Any]) -> list[str]:
    """The flags that a suggested command must have again."""
    log = flags["log"]
    words = []
    if log:
        words += ["--log", options.shown(log)]
    if flags["transformers"]:
        words += ["--transformers", flags["transformers"]]
    words += options.repeated(flags)
    if flags["allow_lossy"]:
        words.append("--allow-lossy")
    return words
