"""`ckpt-doctor diff`."""

from typing import Any

import click

from ckpt_doctor.cli import options
from ckpt_doctor.cli.render.diff_text import MOST_LISTED, differences_in, print_report
from ckpt_doctor.cli.render.terminal import print_json, progress_bar


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance.")
@click.option("--rtol", type=float, default=0.0, help="Relative tolerance: close means |a - b| <= atol + rtol * |b|.")
@click.option("--names-only", is_flag=True, help="Compare names, shapes and dtypes, and read no values.")
@click.option("--ignore-dtype", is_flag=True, help="A change of dtype alone is no difference.")
@options.key
@click.option("--key-a", metavar="DOTTED.PATH", help="Like --key, for A only.")
@click.option("--key-b", metavar="DOTTED.PATH", help="Like --key, for B only.")
@click.option(
    "--weights",
    type=click.Choice(["auto", "module"]),
    default="auto",
    help="Of a ZeRO checkpoint, take the fp32 masters (auto) or the 16-bit copy (module).",
)
@click.option("--all", "everything", is_flag=True, help="List every name and tensor, however many.")
@options.limits
@options.as_json
def diff(a: str, b: str, everything: bool, as_json: bool, **flags: Any) -> None:
    """Compare the weights of two checkpoints, of any two formats.

    Exit code: 0 if they are the same, 1 if they differ, 2 if they could not be compared.

    \b
    Examples:
      ckpt-doctor diff out/checkpoint-500 safetensors-checkpoint-500
      ckpt-doctor diff fp32.pt bf16.safetensors --ignore-dtype --rtol 0.004
      ckpt-doctor diff last.ckpt last.ckpt --key-a model --key-b ema
      ckpt-doctor diff my-model hf://distilbert/distilgpt2 --names-only
    """
    from ckpt_doctor.api.diff import diff as compare  # It brings numpy, which `--help` does not need.

    with progress_bar("Comparing") as progress:
        report = compare(a, b, progress=progress, **flags)
    if as_json:
        print_json(report)
    else:
        print_report(report, flags["names_only"], None if everything else MOST_LISTED)
    if report.same:
        raise SystemExit(0)
    raise SystemExit(1 if differences_in(report) else 2)
