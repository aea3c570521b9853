"""The report of `repair` as text."""

from collections.abc import Iterator
from dataclasses import replace

from ckpt_doctor.api import repair as api
from ckpt_doctor.cli.render.terminal import grouped, paragraph, print_finding, say
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.help import command
from ckpt_doctor.core.text import counted, fold_numbers, listed, quote
from ckpt_doctor.loaders.discovery.names import TRAINING_ARGS

_MOST_LOSSES = 50


def print_report(report: api.RepairReport, flags: list[str]) -> None:
    """Print the verdict, the cures, what is left and the next commands, which repeat `flags`."""
    is_plan = report.output is None
    held_back = [cure for cure in report.cures if cure.status == "needs-allow-lossy"]
    paragraph(_verdict(report, len(report.cures) - len(held_back)), bold=True)
    for cure in _folded(report.cures):
        _print_cure(cure)
    addressed = {cure.path for cure in report.cures if is_plan or cure in held_back}
    left = [finding for finding in report.findings if finding.path not in addressed]
    for group in grouped(each for each in left if each.code != Code.NEEDS_ALLOWLIST):
        say()
        print_finding(group[-1])
    for remark in report.remarks:
        say()
        paragraph(remark)
    # Trainer never reads training_args.bin back, so what torch makes of it has no bearing on a resume.
    if any(finding.code == Code.NEEDS_ALLOWLIST and not finding.path.endswith(TRAINING_ARGS) for finding in left):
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
    """Fold the same cure for each rank, or in each checkpoint, into one."""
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
    if cure.loses:
        details.append(f"lost: {listed(cure.loses, _MOST_LOSSES)}")
    if cure.backups:
        details.append(f"backup: {listed(cure.backups)}")
    for detail in details:
        paragraph(detail, "  ", hanging="    ")


def _suggest(words: str, path: str, *flags: str) -> None:
    say()
    say(words)
    say(f"  {command('repair', path, *flags)}", bold=True)
