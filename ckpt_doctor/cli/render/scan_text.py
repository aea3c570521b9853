"""The scan report for people: the verdict first, like files on one line, each finding once, the cure last."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

import click

from ckpt_doctor.analyzer.report import CheckpointReport, FileReport, GlobalReport, ScanReport
from ckpt_doctor.backends.remote.errors import without_secrets
from ckpt_doctor.cli.render.terminal import (
    grouped,
    paragraph,
    print_headline,
    print_paths,
    say,
    styled,
    width,
)
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.help import Command, command
from ckpt_doctor.core.text import counted, fold_numbers, human_bytes, human_count, listed

_VERDICT_COLOURS = {"loads": "green", "needs-allowlist": "yellow", "needs-rewrite": "yellow"}
_GLOBAL_CODES = {Code.NEEDS_ALLOWLIST: None, Code.UNKNOWN_GLOBAL: "unknown", Code.DANGEROUS_GLOBAL: "dangerous"}
_MOST_GLOBALS = 20
_PICKLE_FREE = ("safetensors", "shard-index", "trainer-state")
_UNSHARDED = ("torch", "pickle", "safetensors", "hub-shards")
_STATES = {
    Code.UNFINISHED_SAVE: "A save did not finish",
    Code.NON_FINITE: "Some values are NaN or infinite",
    Code.PARTIAL_WEIGHTS: "Only part of the model is here",
}
_REFUSALS = {
    "needs-rewrite": "{torch} refuses {share} whatever is allowed",
    "needs-allowlist": "{torch} needs an allowlist to load {share}",
    "undetermined": "whether {torch} loads {share} is undetermined",
}


def print_report(report: ScanReport, paths: list[str], *, is_deep: bool, flags: list[str]) -> None:
    paths = [without_secrets(path) if "://" in path else path for path in paths]
    paragraph(_verdict(report), bold=True)
    base = _common_folder([file.path for file in report.files])
    _print_files(report, base)
    cures: dict[str, str] = {}
    for alike in grouped(report.findings):
        say()
        _print_findings(alike, report, base, cures)
    say()
    paragraph(_tally(report, is_deep))
    cures |= dict(_general_cures(report, paths, flags))
    if cures:
        say()
    for cure, words in cures.items():
        paragraph(f"{words[:1].upper()}{words[1:]}:")
        say(f"  {cure}", bold=True)


def _for_torch_load(report: ScanReport) -> list[FileReport]:
    return [file for file in report.files if not file.format.startswith("dcp-")]


def _verdict(report: ScanReport) -> str:
    errors = dict.fromkeys(finding.code for finding in report.errors)
    if Code.DANGEROUS_GLOBAL in errors:
        return "Dangerous: loading this without weights_only could run code."
    if damage := [code for code in errors if code not in (Code.UNKNOWN_GLOBAL, Code.UNDETERMINED)]:
        is_readable = any(file.format != "unknown" for file in report.files)
        return f"{'Damaged' if is_readable else 'Cannot be read'}: {', '.join(damage)}."
    codes = {finding.code for finding in report.findings}
    state = next((words for code, words in _STATES.items() if code in codes), "Complete")
    files, torch = _for_torch_load(report), f"torch {report.torch}"
    clauses = list(_refusals(files, torch))
    if Code.UNKNOWN_GLOBAL in errors:
        clauses.append("it names code that is not known to be harmless")
    if clauses:
        return f"{state}, {'but' if state == 'Complete' else 'and'} {', and '.join(clauses)}."
    if state != "Complete" or not files:
        return f"{state}."
    if all(file.format in _PICKLE_FREE for file in report.files):
        return "Complete, and nothing in it is pickled."
    return f"Complete, and {torch} loads {'it' if len(files) == 1 else 'every file'} as it is."


def _refusals(files: list[FileReport], torch: str) -> Iterator[str]:
    verdicts = Counter(file.verdict for file in files)
    for verdict, words in _REFUSALS.items():
        if verdicts[verdict]:
            share = "it" if len(files) == 1 else f"{verdicts[verdict]:,} of the {len(files):,} files"
            yield words.format(torch=torch, share=share)


def _common_folder(paths: list[str]) -> str:
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _print_files(report: ScanReport, base: str) -> None:
    remaining = {file.path: file for file in report.files}
    sections = [
        (each, [remaining.pop(path) for path in each.files if path in remaining]) for each in report.checkpoints
    ]
    for checkpoint, files in sections:
        say()
        paragraph(_heading(checkpoint), hanging="  ")
        _print_rows(files, base)
    if remaining:
        say()
        if sections:
            say("Other files")
        _print_rows(list(remaining.values()), base)


def _heading(checkpoint: CheckpointReport) -> str:
    step = "" if checkpoint.step is None else f", step {checkpoint.step}"
    amounts = f"{counted(checkpoint.tensors, 'tensor')}, {human_count(checkpoint.parameters)} parameters, "
    return f"{checkpoint.description}{step}: {amounts if checkpoint.tensors else ''}{human_bytes(checkpoint.bytes)}"


def _print_rows(files: list[FileReport], base: str) -> None:
    folder = _common_folder([file.path for file in files])
    if len(files) > 1 and folder != base:
        say(f"  in {folder.removeprefix(base)}", dim=True)
        base = folder
    by_verdict: dict[str, dict[str, FileReport]] = {}
    for file in files:
        is_dcp = file.format.startswith("dcp-") and file.verdict == "needs-rewrite"
        by_verdict.setdefault("read by DCP" if is_dcp else file.verdict, {})[file.path.removeprefix(base)] = file
    rows = sorted(
        (styled(label), human_bytes(sum(named[name].bytes for name in names)), verdict)
        for verdict, named in by_verdict.items()
        for label, names in fold_numbers(named).items()
    )
    size_width, verdict_width = (max((len(row[column]) for row in rows), default=0) for column in (1, 2))
    room = width() - 6 - size_width - verdict_width
    name_width = max((len(label) for label, _, _ in rows if len(label) <= room), default=room)
    for label, size, verdict in rows:
        if len(label) > name_width:
            say(f"  {label}")
            label = ""
        colour = _VERDICT_COLOURS.get(verdict, "green" if verdict == "read by DCP" else "red")
        click.echo(f"  {label:{name_width}}  {size:>{size_width}}  {styled(verdict.replace('-', ' '), fg=colour)}")


def _print_findings(alike: list[Finding], report: ScanReport, base: str, cures: dict[str, str]) -> None:
    first, paths = alike[0], {finding.path: None for finding in alike}
    print_headline(first, first.message)
    if len(report.files) != 1 or first.path != report.files[0].path:
        print_paths(path.removeprefix(base) for path in paths)
    if first.code in _GLOBAL_CODES:
        _print_globals([file for file in report.files if file.path in paths], _GLOBAL_CODES[first.code])
    if first.code == Code.NEEDS_ALLOWLIST:
        return  # One command for all the files comes last.
    words, cure = first.help.words, first.help.command
    if cure:
        cures.setdefault(cure, words)
    else:
        paragraph(f"help: {words}", "  ", hanging="    ")


def _print_globals(files: list[FileReport], risk: str | None) -> None:
    chosen: dict[str, GlobalReport] = {
        each.name: each
        for file in files
        for each in file.globals
        if (each.risk == risk if risk else each.name in file.needs)
    }
    for name in sorted(chosen)[:_MOST_GLOBALS]:
        say(f"  {name[:300]}{' (needed, though never named)' if chosen[name].implicit else ''}")
        if places := [place for place in chosen[name].where if place]:
            more = " and elsewhere" if len(places) > 2 else ""
            paragraph(f"at {listed(places[:2])}{more}", "    ", hanging="       ", dim=True)
    if len(chosen) > _MOST_GLOBALS:
        say(f"  and {len(chosen) - _MOST_GLOBALS:,} more, which --json lists")


def _tally(report: ScanReport, is_deep: bool) -> str:
    severities = Counter(alike[0].severity for alike in grouped(report.findings))
    tally = f"{counted(severities[Severity.ERROR], 'error')}, {counted(severities[Severity.WARNING], 'warning')}."
    if report.files:
        tally += " Every byte was read." if is_deep else " Weight values were not checked; --deep reads them."
    if report.torch_source != "flag" and any(file.format not in _PICKLE_FREE for file in _for_torch_load(report)):
        which = "the newest known, as none is installed" if report.torch_source == "newest" else "which is installed"
        tally += f" Verdicts are for torch {report.torch}, {which}; --torch chooses another."
    return tally


def _paths_to_convert(report: ScanReport, paths: list[str]) -> list[str]:
    """Empty if no weights can be had, or they are safetensors already, or a finding has the command."""
    if any(_exports_weights(finding.help.command) for finding in report.findings):
        return []
    whole = [checkpoint for checkpoint in report.checkpoints if checkpoint.convertible]
    as_safetensors = [each for each in whole if each.files[0].endswith(".safetensors")]
    steps_done = {each.step for each in as_safetensors}
    # A sharded save has more to give than the safetensors file beside it: the fp32 masters.
    others = [each for each in whole if each.kind not in _UNSHARDED or each.step not in steps_done]
    if not others:
        return []
    # Shards and a 16-bit file of one step are one checkpoint to `convert`.
    steps = {checkpoint.step for checkpoint in report.checkpoints}
    is_one = len(report.checkpoints) == 1 or (whole == report.checkpoints and len(steps) == 1 and None not in steps)
    files = [os.path.normpath(file) for file in others[-1].files]
    are_nodes = all(any(file.startswith(os.path.normpath(path)) for file in files) for path in paths)
    return paths if is_one and (len(paths) == 1 or are_nodes) else [others[-1].path]


def _exports_weights(cure: str) -> bool:
    return isinstance(cure, Command) and cure.verb == "convert" and "safetensors" in cure.arguments[1:]


def _general_cures(report: ScanReport, paths: list[str], flags: list[str]) -> Iterator[tuple[str, str]]:
    if sources := _paths_to_convert(report, paths):
        yield command("convert", sources[0], *sources[1:], "--to", "safetensors"), "if you only want the weights"
    verdicts = {file.verdict for file in _for_torch_load(report)}
    if verdicts - {"loads"} == {"needs-allowlist"}:
        words = "to load the files as they are, print the code to put before torch.load"
        yield command("allowlist", paths[0], *paths[1:], *flags), words
