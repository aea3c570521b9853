"""`ckpt-doctor show`."""

from typing import Any

import click

from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.terminal import print_json, progress_bar


@click.command(short_help="Show what is inside a checkpoint, a run or a file.")
@click.argument("path", type=options.PATH, default=".")
@click.option("--key", metavar="DOTTED.PATH", help="Open this part, such as hyper_parameters or model.layers.0.")
@click.option("--stats", is_flag=True, help="Read the tensors for their min, max, mean, NaN and infinity.")
@click.option("--all", "everything", is_flag=True, help="Fold no layers, and cut no list or text short.")
@options.tag
@options.weights
@options.limits
@options.as_json
def show(path: str, everything: bool, as_json: bool, **flags: Any) -> None:
    """Show what is inside a checkpoint, a run or a file, without loading it.

    \b
    Examples:
      ckpt-doctor show out/checkpoint-500
      ckpt-doctor show out/checkpoint-500/training_args.bin
      ckpt-doctor show last.ckpt --key hyper_parameters
      ckpt-doctor show model.safetensors --key model.layers.0 --stats
      ckpt-doctor show hf://distilbert/distilgpt2
    """
    from ckpt_doctor.analyzer.show.report import show as gather

    with progress_bar("Reading") as progress:
        report = gather(path, is_brief=not (everything or as_json), progress=progress, **flags)
    if as_json:
        print_json(report)
    else:
        from ckpt_doctor.cli.render.show_text import print_report  # It brings rich.

        print_report(report, everything)
