"""The report of `repair` as text."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ckpt_doctor.api import repair as api
from ckpt_doctor.cli.render.terminal import grouped, paragraph, print_finding, print_steps, say
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.help import Command, Help, command
from ckpt_doctor.core.text import counted, fold_numbers, listed, quote
from ckpt_doctor.frameworks.trainer.folder import RNG_FILE
from ckpt_doctor.loaders.discovery.names import TRAINING_ARGS

_MOST_CURES = 6
_MOST_FINDINGS = 3
_MOST_LOSSES = 50
_MOST_NOTES = 4
_MAIN_FIELDS = ("global_step", "log_history")


def print_report(report: api.RepairReport, flags: list[str], *, verbose: bool) -> None:
    """Print the answer, the cures, what is left and the next commands, which repeat `flags`."""
    is_plan = report.output is None
    held_back = [cure for cure in report.cures if cure.status == "needs-allow-lossy"]
    paragraph(_headline(report, len(report.cures) - len(held_back)), bold=True)
    base = "" if report.path == "." else f"{report.path}/"
    cures = list(_folded(report.cures))
    shown = cures if verbose else cures[:_MOST_CURES]
    for cure in shown:
        _print_cure(cure, base, verbose)
    if len(cures) > _MOST_CURES and not verbose:
        say(f"  and {len(cures) - _MOST_CURES:,} more, which -v lists")

    addressed = {cure.path for cure in report.cures if is_plan or cure in held_back}
    left = [finding for finding in report.findings if finding.path not in addressed]
    _print_findings([each for each in left if each.code != Code.NEEDS_ALLOWLIST], verbose)
    for remark in report.remarks:
        say()
        paragraph(remark)

    steps = []
    if is_plan and len(held_back) < len(report.cures):
        words = "to apply this, keeping backups (or -o DIR for a copy)"
        steps.append(Help(words, command("repair", report.path, *flags, "--in-place")))
    if held_back:
        lossy = command("repair", report.output or report.path, *flags, "--in-place", "--allow-lossy")
        steps.append(Help("to accept the losses as well", lossy))
    if report.resume_from:
        words = "without the cures, resume from" if is_plan and report.errors else "resume with"
        steps.append(Help(words, f"--resume_from_checkpoint {quote(report.resume_from)}"))
    # Trainer never reads training_args.bin back, and it allows its random states itself.
    refused = (each.path.rpartition("/")[2] for each in left if each.code == Code.NEEDS_ALLOWLIST)
    if not report.errors and any(name != TRAINING_ARGS and not RNG_FILE.fullmatch(name) for name in refused):
        words = "some files must keep their classes; if torch.load refuses one, allow them"
        steps.append(Help(words, command("allowlist", report.output or report.path, *_of_allowlist(flags))))
    print_steps(steps)


def _headline(report: api.RepairReport, permitted: int) -> str:
    errors = counted(len(report.errors), "error")
    if not report.cures:
        copied = f" Copied to {report.output}." if report.output not in (None, report.path) else ""
        return (f"Cannot be repaired: {errors} that no cure fits." if report.errors else "Nothing to repair.") + copied
    if report.output is None and report.errors and not _answers_an_error(report):
        return f"Cannot be repaired: {errors} that no cure fits. The plan cures lesser faults."
    if report.output is None:
        return f"{counted(len(report.cures), 'cure')} planned. Nothing has been changed."
    if report.errors:
        return f"{'Repaired in part' if permitted else 'Not repaired'}: {errors} left in {report.output}."
    if report.resume_from:
        return f"Repaired: {report.resume_from} can be resumed."
    return f"Repaired: no error is left in {report.output}."


def _answers_an_error(report: api.RepairReport) -> bool:
    return any(cure.code == error.code or cure.path == error.path for cure in report.cures for error in report.errors)


def _print_findings(findings: list[Finding], verbose: bool) -> None:
    """What the closing scan still finds. Its commands are left out where they would lead back to this repair."""
    groups = grouped(each for each in findings if verbose or each.severity is not Severity.NOTE)
    shown = groups if verbose else groups[:_MOST_FINDINGS]
    for first, *others in shown:
        offer = first.help.command
        if isinstance(offer, Command) and offer.verb == "repair":
            first = replace(first, help=Help("copy it again, or use another checkpoint"))
        say()
        print_finding(first, *others)
    if len(groups) > _MOST_FINDINGS and not verbose:
        say(f"and {len(groups) - _MOST_FINDINGS:,} more, which -v lists")


def _of_allowlist(flags: list[str]) -> list[str]:
    """The flags among those of a repair that `allowlist` takes too."""
    return [word for pair in pairwise(flags) if pair[0] in ("--torch", "--trust", "--limit") for word in pair]


def _folded(cures: list[api.CureReport]) -> Iterator[api.CureReport]:
    """Fold the same cure for each rank, or in each checkpoint, into one."""
    alike: dict[str, dict[str, api.CureReport]] = {}
    for cure in cures:
        alike.setdefault(repr(replace(cure, path="", backups=[])), {})[cure.path] = cure
    for by_path in alike.values():
        for label, paths in fold_numbers(by_path).items():
            backups = dict.fromkeys(name for path in paths for name in by_path[path].backups)
            yield replace(by_path[paths[0]], path=label, backups=list(fold_numbers(backups)))


def _print_cure(cure: api.CureReport, base: str, verbose: bool) -> None:
    held_back = "with --allow-lossy, " if cure.status == "needs-allow-lossy" else ""
    paragraph(f"{cure.path.removeprefix(base)}: {held_back}{cure.action}", "  ", hanging="    ")
    by_source: dict[str, list[str]] = {}
    for name, source in cure.sources.items():
        if verbose or name in _MAIN_FIELDS:
            by_source.setdefault(source, []).append(name)
    details = [f"{', '.join(names)}: {source}" for source, names in by_source.items()]
    details += [f"note: {note}" for note in (cure.notes if verbose else cure.notes[-_MOST_NOTES:])]
    if cure.loses:
        details.append(f"lost: {listed(cure.loses, _MOST_LOSSES)}")
    if cure.backups and verbose:
        details.append(f"backup: {listed(cure.backups)}")
    for detail in details:
        paragraph(detail, "    ", hanging="      ")
