"""`ckpt-doctor convert`."""

from typing import Any

import click

from ckpt_doctor.api.convert import ConvertResult
from ckpt_doctor.api.convert import convert as run_convert
from ckpt_doctor.cli import options
from ckpt_doctor.cli.output import grouped, paragraph, print_finding, print_json, progress_bar, say, split_help
from ckpt_doctor.core.text import counted, fold_numbers, human_bytes, human_count, listed

_MOST_CHANGES = 40


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option("--to", type=click.Choice(["safetensors", "torch"]), default="safetensors", help="The output's format.")
@click.option("-o", "--output", type=options.PATH, help="A folder, or one file if it ends in the format's suffix.")
@click.option("--dtype", type=click.Choice(["keep", "fp32", "bf16", "fp16"]), default="keep", help="Cast the floats.")
@click.option("--max-shard-size", metavar="SIZE", help="Write Hub shards of at most this size, such as 5GB.")
@options.key
@click.option("--strip-prefix", multiple=True, metavar="PREFIX", help="Take this off the front of names.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Replace text anywhere in names.")
@click.option("--include", multiple=True, metavar="GLOB", help="Write only the names that match.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out the names that match.")
@click.option("--trainable-only", is_flag=True, help="Leave out frozen weights and buffers.")
@options.tag
@options.weights
@click.option("--tied", type=click.Choice(["copy", "drop"]), default="copy", help="Write every tied name, or one.")
@click.option("--with-state", is_flag=True, help="Also keep the optimizer, scheduler and the rest, under state/.")
@options.torch
@click.option("--allow-lossy", is_flag=True, help="Let values too large for --dtype become infinite.")
@click.option("--dry-run", is_flag=True, help="Check and plan, but write nothing.")
@click.option("--force", is_flag=True, help="Replace existing output.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Threads that read and write.")
@click.option("--dask", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
@options.limits
@options.as_json
def convert(paths: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Write the weights as safetensors, or a torch file that needs no allowlist.

    Shards are merged as they stream. Several PATHs are the per-node parts of one checkpoint.
    Exits with 0 exactly when the output was written.

    \b
    Examples:
      ckpt-doctor convert out/checkpoint-500 --to safetensors --dtype bf16
      ckpt-doctor convert last.ckpt --to safetensors --strip-prefix model.
      ckpt-doctor convert old.pt --to torch
    """
    with progress_bar("Converting") as progress:
        result = run_convert(paths, progress=progress, **arguments)
    if as_json:
        print_json(result)
        return
    for alike in grouped(result.findings):
        print_finding(*alike, err=True)
    _print_summary(result)


def _print_summary(result: ConvertResult) -> None:
    say(f"{'Would write' if result.dry_run else 'Wrote'} {result.path}", bold=True)
    amounts = f"{counted(result.tensors, 'tensor')}, {human_count(result.parameters)} parameters, "
    say(f"  {amounts if result.tensors else ''}{human_bytes(result.bytes)}")
    say(f"  from {result.source}")
    if not result.path.endswith(result.files[0]) or len(result.files) > 1:
        paragraph(f"files: {listed(fold_numbers(result.files), 20)}", "  ", hanging="    ")
    if result.left_out:
        paragraph(f"left out: {listed(fold_numbers(result.left_out), 20)}", "  ", hanging="    ")
    for change in result.changes[:_MOST_CHANGES]:
        paragraph(f"changed: {change}", "  ", hanging="    ")
    if len(result.changes) > _MOST_CHANGES:
        say(f"  and {len(result.changes) - _MOST_CHANGES:,} more changes, which --json lists")
    if result.unchecked_bytes:
        say(f"  {human_bytes(result.unchecked_bytes)} of weights had no checksum to be verified against")
    for note in result.notes:
        words, cure = split_help(note)
        paragraph(f"note: {words}{':' if cure else ''}", hanging="  ")
        if cure:
            say(f"  {cure}", bold=True)
