"""`ckpt-doctor convert`."""

from typing import Any

import click

from ckpt_doctor.api.convert import convert as run_convert
from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.convert_text import print_summary
from ckpt_doctor.cli.render.terminal import print_json, progress_bar
from ckpt_doctor.converters.options import TARGETS


@click.command(short_help="Export the weights, as a model folder or as one file.")
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option(
    "--to",
    type=click.Choice(TARGETS),
    default="safetensors",
    help="safetensors, the default, and torch write the tensors as they are. hf writes a folder for from_pretrained. "
    "lightning writes one file for load_from_checkpoint.",
)
@click.option("-o", "--output", type=options.PATH, help="A folder, or one file if it ends in the format's suffix.")
@click.option(
    "--dtype",
    type=click.Choice(["keep", "fp32", "bf16", "fp16"]),
    default="keep",
    help="Cast the floating-point weights to this dtype.",
)
@click.option("--max-shard-size", metavar="SIZE", help="Write Hub shards of at most this size, such as 5GB.")
@click.option("--config", type=options.PATH, help="A config.json, or a model that gives the config and tokenizer.")
@click.option("--best", is_flag=True, help="Of a run, take the checkpoint that Trainer recorded as best.")
@options.key
@click.option("--strip-prefix", multiple=True, metavar="PREFIX", help="Remove this prefix from the tensors' names.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Replace text anywhere in names.")
@click.option("--include", multiple=True, metavar="GLOB", help="Write only the names that match.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out the names that match.")
@click.option("--trainable-only", is_flag=True, help="Leave out frozen weights and buffers.")
@options.tag
@options.weights
@click.option(
    "--tied",
    type=click.Choice(["copy", "drop"]),
    default="copy",
    help="Write tied weights under each name (copy, the default), or once (drop).",
)
@click.option("--with-state", is_flag=True, help="Also keep the optimizer, scheduler and the rest, under state/.")
@click.option(
    "--restore-objects", is_flag=True, help="With --to torch on an output of --with-state, keep its known objects."
)
@click.option("--merge-into", type=options.PATH, metavar="BASE", help="Add a LoRA adapter to its base model.")
@options.torch
@click.option("--allow-lossy", is_flag=True, help="Let values too large for --dtype become infinite.")
@options.dry_run
@options.force
@options.jobs
@options.dask
@options.verbose
@options.limits
@options.as_json
def convert(paths: tuple[str, ...], as_json: bool, verbose: bool, **arguments: Any) -> None:
    """Write a folder for from_pretrained, safetensors, or a plain torch file.

    Shards are merged as they stream. Several PATHs are the per-node parts of one checkpoint.
    The exit code is 0 if the output was written.

    \b
    Examples:
      ckpt-doctor convert out/checkpoint-500 --to hf
      ckpt-doctor convert out --best --to hf --config hf://Qwen/Qwen3-0.6B
      ckpt-doctor convert last.ckpt --to safetensors --strip-prefix model.
      ckpt-doctor convert old.pt --to torch
    """
    with progress_bar("Converting") as progress:
        result = run_convert(paths, progress=progress, **arguments)
    if as_json:
        print_json(result)
        return
    print_summary(result, verbose=verbose)
