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
    help=f"Change a limit on the size of the input. NAME is one of {', '.join(DEFAULTS)}.",
)
torch = click.option(
    "--torch",
    metavar="X.Y",
    help="The torch release that must load the files. Default: the installed one, else the newest.",
)
trust = click.option(
    "--trust",
    multiple=True,
    metavar="PATTERN",
    help="Trust the unknown classes and functions that match, such as 'mypackage.*'.",
)
key = click.option("--key", metavar="DOTTED.PATH", help="Where the weights sit in the file, such as state_dict.")
tag = click.option(
    "--tag",
    metavar="TAG",
    help="The DeepSpeed save to take, such as global_step500. Default: the one that the file `latest` names.",
)
weights = click.option(
    "--weights",
    type=click.Choice(["auto", "master", "module"]),
    default="auto",
    help="Which of ZeRO's weights to take. master: the fp32 weights in the optimizer files. module: the 16-bit "
    "weights. auto, the default: the fp32 weights if there are any.",
)
python = click.option("--python", metavar="EXE", help="The Python for --verify. Default: the active environment's.")
dry_run = click.option("--dry-run", is_flag=True, help="Check and plan, but write nothing.")
force = click.option("--force", is_flag=True, help="Replace existing output.")
jobs = click.option(
    "--jobs",
    type=click.IntRange(min=1),
    metavar="N",
    help="The number of threads. The default suits a local disk; raise it on a network file system.",
)
dask = click.option("--dask", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")


def shown(path: str) -> str:
    """A path as it may be printed, which for a URL is without its login and query."""
    if "://" not in path:  # Wider than `is_url`, since a mistyped URL has secrets too.
        return path
    from ckpt_doctor.backends.remote.errors import without_secrets  # It brings http.client.

    return without_secrets(path)


def repeated(given: dict[str, Any]) -> list[str]:
    """The --torch, --trust and --limit that were given, which a suggested command needs again."""
    flags = ["--torch", given["torch"]] if given["torch"] else []
    for pattern in given["trust"]:
        flags += ["--trust", pattern]
    for name, value in given["limits"].items():
        flags += ["--limit", f"{name}={value}"]
    return flags
