"""The scan report for people: the verdict first, like files on one line, each finding once, the cure last."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

import click

from ckpt_doctor.analyzer.report import CheckpointReport, FileReport, GlobalReport, ScanReport
from ckpt_doctor.backends.remote.errors import without_secrets
from ckpt_doctor.cli.output import paragraph, print_headline, say, split_help, styled, width
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.text import command, counted, fold_numbers, human_bytes, human_count, listed

_VERDICT_COLOURS = {"loads": "green", "needs-allowlist": "yellow", "needs-rewrite": "yellow"}
_GLOBAL_CODES = {"needs-allowlist": None, "unknown-global": "unknown", "dangerous-global": "dangerous"}
_MOST_GLOBALS = 20


def print_report(report: ScanReport, paths: list[str], *, is_deep: bool, flags: list[str]) -> None:
    paths = [without_secrets(path) if "://" in path else path for path in paths]
    paragraph(_verdict(report), bold=True)
    base = _common_folder([file.path for file in report.files])
    _print_files(report, base)
    cures: dict[str, str] = {}
    for alike in _grouped(report.findings):
        say()
        _print_findings(alike, report, base, cures)
    say()
    paragraph(_tally(report, is_deep))
    for index, (cure, words) in enumerate((cures | dict(_general_cures(report, paths, flags, cures))).items()):
        if not index:
            say()
        paragraph(f"{words[:1].upper()}{words[1:]}:")
        say(f"  {cure}", bold=True)


def _for_torch_load(report: ScanReport) -> list[FileReport]:
    return [file for file in report.files if not file.format.startswith("dcp-")]


def _verdict(report: ScanReport) -> str:
    codes = Counter(finding.code for finding in report.errors)
    if "dangerous-global" in codes:
        return "Dangerous: loading this without weights_only could run code."
    if damage := [code for code in codes if code not in ("unknown-global", "undetermined")]:
        is_damaged = report.files and damage != ["not-a-checkpoint"]
        return f"{'Damaged' if is_damaged else 'Cannot be read'}: {', '.join(damage)}."
    files = _for_torch_load(report)
    verdicts = Counter(file.verdict for file in files)
    torch = f"torch {report.torch}"

    def share(verdict: str) -> str:
        return "it" if len(files) == 1 else f"{verdicts[verdict]:,} of the {len(files):,} files"

    troubles = {
        "needs-rewrite": f"{torch} refuses {share('needs-rewrite')} whatever is allowed",
        "needs-allowlist": f"{torch} needs an allowlist to load {share('needs-allowlist')}",
        "undetermined": f"whether {torch} loads {share('undetermined')} is undetermined",
    }
    clauses = [words for verdict, words in troubles.items() if verdicts[verdict]]
    clauses += ["it names code that is not known to be harmless"] * ("unknown-global" in codes)
    is_unfinished = any(finding.code == "unfinished-save" for finding in report.findings)
    state = "A save did not finish" if is_unfinished else "Complete"
    if clauses:
        return f"{state}, {'and' if is_unfinished else 'but'} {', and '.join(clauses)}."
    return (
        f"{state}."
        if not files
        else f"{state}, and {torch} loads {'it' if len(files) == 1 else 'every file'} as it is."
    )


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
    amounts = [counted(checkpoint.tensors, "tensor"), f"{human_count(checkpoint.parameters)} parameters"]
    description = checkpoint.description
    return f"{description}{step}: {', '.join([*amounts * bool(checkpoint.tensors), human_bytes(checkpoint.bytes)])}"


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


def _grouped(findings: list[Finding]) -> list[list[Finding]]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.code, finding.message), []).append(finding)
    return list(groups.values())


def _print_findings(alike: list[Finding], report: ScanReport, base: str, cures: dict[str, str]) -> None:
    first, paths = alike[0], {finding.path: None for finding in alike}
    print_headline(first, first.message)
    if len(report.files) != 1 or first.path != report.files[0].path:
        paragraph(f"in {listed(fold_numbers(path.removeprefix(base) for path in paths))}", "  ", hanging="     ")
    if first.code in _GLOBAL_CODES:
        _print_globals([file for file in report.files if file.path in paths], _GLOBAL_CODES[first.code])
    words, cure = split_help(first.help)
    if cure and first.code != "needs-allowlist":
        cures.setdefault(cure, words)
    elif not cure and first.code != "needs-allowlist":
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
            paragraph(
                f"at {listed(places[:2])}{' and elsewhere' * (len(places) > 2)}", "    ", hanging="       ", dim=True
            )
    if len(chosen) > _MOST_GLOBALS:
        say(f"  and {len(chosen) - _MOST_GLOBALS:,} more, which --json lists")


def _tally(report: ScanReport, is_deep: bool) -> str:
    severities = Counter(alike[0].severity for alike in _grouped(report.findings))
    tally = f"{counted(severities[Severity.ERROR], 'error')}, {counted(severities[Severity.WARNING], 'warning')}."
    if report.files:
        tally += " Every byte was read." if is_deep else " Weight values were not checked; --deep reads them."
    if report.torch_source != "flag" and any(file.format != "safetensors" for file in _for_torch_load(report)):
        which = "the newest known, as none is installed" if report.torch_source == "newest" else "which is installed"
        tally += f" Verdicts are for torch {report.torch}, {which}; --torch chooses another."
    return tally


def _general_cures(
    report: ScanReport, paths: list[str], flags: list[str], cures: dict[str, str]
) -> Iterator[tuple[str, str]]:
    convertible = [checkpoint for checkpoint in report.checkpoints if checkpoint.convertible]
    if any(checkpoint.kind != "safetensors" for checkpoint in convertible) and not any(
        "safetensors" in c for c in cures
    ):
        # Shards and a 16-bit file of one step are one checkpoint to `convert`.
        steps = {checkpoint.step for checkpoint in report.checkpoints}
        is_whole_path = len(paths) == 1 and (len(report.checkpoints) == 1 or (len(steps) == 1 and None not in steps))
        path = paths[0] if is_whole_path else convertible[-1].path
        yield command("convert", path, "--to", "safetensors"), "if you only want the weights"
    verdicts = {file.verdict for file in _for_torch_load(report)}
    if verdicts - {"loads"} == {"needs-allowlist"}:
        words = "to load the files as they are, print the code to put before torch.load"
        yield command("allowlist", paths[0], *paths[1:], *flags), words
