"""`ckpt-doctor reshard`."""

from typing import Any

import click

from ckpt_doctor.api.reshard import reshard as run_reshard
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.reshard_text import print_summary
from ckpt_doctor.cli.render.terminal import grouped, print_finding, print_json, progress_bar


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option("--world-size", type=int, required=True, metavar="N", help="The number of GPUs, in all, to resume on.")
@click.option("--stage", type=int, metavar="S", help="The new ZeRO stage, or 0 for Trainer without DeepSpeed.")
@click.option("-o", "--output", type=options.PATH, required=True, help="The folder to write.")
@options.tag
@click.option("--dry-run", is_flag=True, help="Check and plan, but write nothing.")
@click.option("--force", is_flag=True, help="Replace existing output.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Threads that read and write.")
@click.option("--dask", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
@options.limits
@options.as_json
def reshard(paths: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Write a DeepSpeed checkpoint for another number of GPUs or ZeRO stage.

    Stock DeepSpeed, Trainer or accelerate resumes the result, optimizer included. The summary says how to keep the
    global batch. Several PATHs are the per-node parts of one checkpoint. Exits with 0 exactly when the output was
    written.

    \b
    Examples:
      ckpt-doctor reshard out/checkpoint-500 --world-size 6 -o six/checkpoint-500
      ckpt-doctor reshard out/checkpoint-500 --world-size 8 --stage 3 -o zero3
      ckpt-doctor reshard out/checkpoint-500 --world-size 1 --stage 0 -o plain
    """
    with progress_bar("Resharding") as progress:
        result = run_reshard(paths, progress=progress, **arguments)
    if as_json:
        print_json(result)
        return
    for alike in grouped(result.findings):
        print_finding(*alike, err=True)
    print_summary(result)
