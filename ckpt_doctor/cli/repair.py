"""`ckpt-doctor repair`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from ckpt_doctor.api import repair as api
from ckpt_doctor.backends.remote.errors import without_secrets
from ckpt_doctor.cli import options
from ckpt_doctor.cli.output import paragraph, print_finding, print_json, progress_bar, say
from ckpt_doctor.core.text import command, counted, fold_numbers, listed, quote
from ckpt_doctor.loaders.names import TRAINING_ARGS

_MOST_LOSSES = 50


@click.command()
@click.argument("path", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, metavar="DIR", help="Write a complete repaired copy there.")
@click.option("--in-place", is_flag=True, help="Repair PATH itself. Each replaced file is kept as NAME.bak.")
@click.option("--log", type=options.PATH, metavar="FILE", help="The run's console output, for the history.")
@click.option("--allow-lossy", is_flag=True, help="Also apply the cures that give something up.")
@click.option("--transformers", metavar="X.Y", help="Write the state for this release. Default: the one that saved it.")
@options.torch
@options.trust
@options.as_json
@options.limits
@click.pass_context
def repair(ctx: click.Context, /, path: str, as_json: bool, **flags: Any) -> None:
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
        _print_report(report, _repeated(flags))
    ctx.exit(1 if report.errors else 0)


def _repeated(flags: dict[str, Any]) -> list[str]:
    """The flags that a suggested command must have again."""
    log = flags["log"]
    words = ["--log", without_secrets(log) if "://" in log else log] if log else []
    words += [word for name in ("transformers", "torch") if flags[name] for word in (f"--{name}", flags[name])]
    words += [word for pattern in flags["trust"] for word in ("--trust", pattern)]
    words += [word for name, value in flags["limits"].items() for word in ("--limit", f"{name}={value}")]
    return words + ["--allow-lossy"] * flags["allow_lossy"]


def _print_report(report: api.RepairReport, flags: list[str]) -> None:
    is_plan = report.output is None
    held_back = [cure for cure in report.cures if cure.status == "needs-allow-lossy"]
    paragraph(_verdict(report, len(report.cures) - len(held_back)), bold=True)
    for cure in _folded(report.cures):
        _print_cure(cure)
    addressed = {cure.path for cure in report.cures if is_plan or cure in held_back}
    left = [finding for finding in report.findings if finding.path not in addressed]
    for finding in {(f.code, f.message): f for f in left if f.code != "needs-allowlist"}.values():
        say()
        print_finding(finding)
    for remark in report.remarks:
        say()
        paragraph(remark)
    # Trainer never reads training_args.bin back, so what torch makes of it has no bearing on a resume.
    if any(finding.code == "needs-allowlist" and not finding.path.endswith(TRAINING_ARGS) for finding in left):
        say()
        say("Some files must keep their classes. If torch.load refuses one, allow them:")
        say(f"  {command('allowlist', report.output or report.path)}", bold=True)
    if is_plan and len(held_back) < len(report.cures):
        _suggest("To apply this, keeping backups (or -o DIR for a copy):", report.path, *flags, "--in-place")
    if held_back:
        _suggest("To accept the losses as well:", report.output or report.path, *flags, "--in-place", "--allow-lossy")
    if report.resume_from:
        say()
        say("The newest checkpoint that is whole" + (" now:" if is_plan and report.cures else ":"))
        say(f"  --resume_from_checkpoint {quote(report.resume_from)}", bold=True)


def _verdict(report: api.RepairReport, count: int) -> str:
    cures, errors = counted(count, "cure"), counted(len(report.errors), "error")
    if not report.cures:
        copied = f" Copied to {report.output}." if report.output not in (None, report.path) else ""
        return (f"{errors}, which repair cannot cure." if report.errors else "Nothing to repair.") + copied
    if report.output is None:
        return f"{errors} found, {counted(len(report.cures), 'cure')} planned. Nothing has been changed."
    return f"Applied {cures} in {report.output}: {errors if report.errors else 'no error'} left."


def _folded(cures: list[api.CureReport]) -> Iterator[api.CureReport]:
    """The same cure for each rank, or in each checkpoint, is told once."""
    alike: dict[str, dict[str, api.CureReport]] = {}
    for cure in cures:
        alike.setdefault(repr(replace(cure, path="", backups=[])), {})[cure.path] = cure
    for by_path in alike.values():
        for label, paths in fold_numbers(by_path).items():
            backups = dict.fromkeys(name for path in paths for name in by_path[path].backups)
            yield replace(by_path[paths[0]], path=label, backups=list(fold_numbers(backups)))


def _print_cure(cure: api.CureReport) -> None:
    say()
    say(cure.path, bold=True)
    held_back = "with --allow-lossy, " if cure.status == "needs-allow-lossy" else ""
    paragraph(f"{cure.code}: {held_back}{cure.action}", "  ", hanging="    ")
    by_source: dict[str, list[str]] = {}
    for name, source in cure.sources.items():
        by_source.setdefault(source, []).append(name)
    for source, names in by_source.items():
        paragraph(", ".join(names), "    ")
        paragraph(source, "      <- ", hanging="         ")
    details = [f"note: {note}" for note in cure.notes]
    details += [f"lost: {listed(cure.loses, _MOST_LOSSES)}"] if cure.loses else []
    details += [f"backup: {listed(cure.backups)}"] if cure.backups else []
    for detail in details:
        paragraph(detail, "  ", hanging="    ")


def _suggest(words: str, path: str, *flags: str) -> None:
    say()
    say(words)
    say(f"  {command('repair', path, *flags)}", bold=True)
