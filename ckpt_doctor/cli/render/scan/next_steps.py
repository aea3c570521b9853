"""The commands that a scan's report ends with. Each works when it is pasted."""

from collections.abc import Iterator

from ckpt_doctor.analyzer.advice import allowlist_flags, export_command, loader_need
from ckpt_doctor.analyzer.saves import good_saves, in_order, is_one_run
from ckpt_doctor.analyzer.scanning import Scan
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.help import Command, Help, command
from ckpt_doctor.core.text import counted


def next_steps(scan: Scan, shown: list[Finding], paths: list[str], flags: list[str]) -> list[Help]:
    """The cures of the findings that were shown, then the way to resume, to export and to load.

    The allowlist leads where the framework's own loader needs the objects that a conversion would drop.
    `flags` are those of the scan that `allowlist` and `repair` need too, to reach the same verdict.
    """
    resume = list(_resume_from_earlier(scan))
    open_findings = [finding for finding in shown if not finding.waived]
    cures = list(_cures(open_findings, paths, flags, knows_last_good=len(scan.examination.saves) > 1))
    steps = [*cures, *resume]
    if not any(_verb(cure) == "convert" for cure in cures) and (export := export_command(scan.examination, paths)):
        steps.append(Help("export the model", export))
    trust = allowlist_flags(scan)
    if trust is not None:
        words = "if you know that code, print the allowlist" if trust else "print the allowlist"
        allowlist = command("allowlist", *paths, *flags, *trust)
        if need := loader_need(scan.examination):
            steps.insert(0, Help(f"{words} for {need.loader}", allowlist))
        else:
            steps.append(Help(words, allowlist))
    return list({step.command: step for step in steps}.values())


def _verb(help: Help) -> str:
    return help.command.verb if isinstance(help.command, Command) else ""


def _cures(findings: list[Finding], paths: list[str], flags: list[str], *, knows_last_good: bool) -> Iterator[Help]:
    """Each finding's command. Repairs of several places become one, of the path that was scanned."""
    helps = [finding.help for finding in findings if finding.help.command and finding.code != Code.NEEDS_ALLOWLIST]
    repairs = {help.command: help for help in helps if _verb(help) == "repair"}
    if len(repairs) > 1 and len(paths) == 1:
        words, *others = {help.words for help in repairs.values()}
        if others:
            words = "see what can be cured"
            if any(finding.code == Code.SECRET for finding in findings):  # No repair can do this part.
                words = f"revoke the token if its file was ever shared, and {words}"
        yield Help(words, command("repair", paths[0], *flags))
    elif repairs:
        first = next(iter(repairs.values()))
        assert isinstance(first.command, Command)
        yield Help(first.words, command("repair", *first.command.arguments, *flags))
    by_words = {help.words: help for help in reversed(helps)}  # Of like files, the first stands for all.
    for help in reversed(by_words.values()):
        if _verb(help) != "repair" and not (knows_last_good and _verb(help) == "latest"):
            yield help


def _resume_from_earlier(scan: Scan) -> Iterator[Help]:
    saves = in_order(scan.examination.saves)
    good = good_saves(saves)
    if not good or good[-1] is saves[-1] or not is_one_run(saves) or good[-1].loop.resume_hint is None:
        return
    words = "resume from the last good one"
    if good[-1].step is not None and saves[-1].step is not None:
        words += f", which loses {counted(saves[-1].step - good[-1].step, 'step')}"
    if good[-1].resume.setting:
        words += f", with {good[-1].resume.setting}"
    yield Help(words, good[-1].loop.resume_hint(good[-1].path))
