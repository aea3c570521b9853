"""`ckpt-doctor reshard`."""

from typing import Any

import click

from ckpt_doctor.api.reshard import reshard as run_reshard
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.reshard_text import print_summary
from ckpt_doctor.cli.render.terminal import grouped, print_finding, print_json, progress_bar


@click.command(short_help="Rewrite a DeepSpeed checkpoint for another number of GPUs.")
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option("--world-size", type=int, required=True, metavar="N", help="The number of GPUs, in all, to resume on.")
@click.option("--stage", type=int, metavar="S", help="The new ZeRO stage, or 0 for Trainer without DeepSpeed.")
@click.option("-o", "--output", type=options.PATH, required=True, help="The folder to write.")
@options.tag
@options.dry_run
@options.force
@options.jobs
@options.dask
@options.limits
@options.as_json
def reshard(paths: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Write a DeepSpeed checkpoint for another number of GPUs or ZeRO stage.

    Stock DeepSpeed, Trainer or accelerate resumes the result, optimizer included. The summary says how to keep the
    global batch. Several PATHs are the per-node parts of one checkpoint. The exit code is 0 if the output was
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
