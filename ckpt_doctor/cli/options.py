"""Options that several commands share."""

from typing import Any

import click

from ckpt_doctor.cli.render.terminal import WANTS_JSON
from ckpt_doctor.core.limits import DEFAULTS


def _remember_json(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta[WANTS_JSON] = ctx.meta.get(WANTS_JSON) or value
    return value


def _parse_limits(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    try:
        return {name: int(number) for name, number in (value.replace(",", "").split("=") for value in values)}
    except ValueError:
        raise click.BadParameter("give NAME=VALUE with a whole number, such as opcodes=50000000") from None


PATH = click.Path(readable=False)  # For shell completion only: it may be a URL, and errors are ours to word.
as_json = click.option("--json", "as_json", is_flag=True, callback=_remember_json, help="Print the result as JSON.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Print every detail, however long.")
limits = click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_limits,
    help=f"Change a limit on input: {', '.join(DEFAULTS)}.",
)
torch = click.option("--torch", metavar="X.Y", help="The torch release. Default: the installed one, else the newest.")
trust = click.option("--trust", multiple=True, metavar="PATTERN", help="Trust unknown globals that match this glob.")
key = click.option("--key", metavar="DOTTED.PATH", help="Where the weights sit in the file, such as state_dict.")
tag = click.option("--tag", metavar="TAG", help="A DeepSpeed tag. Default: the one that `latest` names.")
weights = click.option(
    "--weights",
    type=click.Choice(["auto", "master", "module"]),
    default="auto",
    help="ZeRO's fp32 masters, or the 16-bit copy. auto: the masters where there are any.",
)


def repeated(given: dict[str, Any]) -> list[str]:
    """The --torch, --trust and --limit that were given, which a suggested command needs again."""
    flags = ["--torch", given["torch"]] if given["torch"] else []
    for pattern in given["trust"]:
        flags += ["--trust", pattern]
    for name, value in given["limits"].items():
        flags += ["--limit", f"{name}={value}"]
    return flags
