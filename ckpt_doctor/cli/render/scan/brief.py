"""The default report of `scan`: the answer, what it is, each event once, and at most three next steps."""

from collections.abc import Iterator

from ckpt_doctor.analyzer.advice import main_checkpoint
from ckpt_doctor.analyzer.examination import Examination
from ckpt_doctor.analyzer.report import ScanReport
from ckpt_doctor.analyzer.saves import in_order, rows_of
from ckpt_doctor.analyzer.scanning import Scan
from ckpt_doctor.cli.render.run_table import print_run_table
from ckpt_doctor.cli.render.scan.events import Event, events_of
from ckpt_doctor.cli.render.scan.headline import headline
from ckpt_doctor.cli.render.scan.names import print_names, print_needs
from ckpt_doctor.cli.render.scan.next_steps import next_steps
from ckpt_doctor.cli.render.terminal import paragraph, print_headline, print_steps, say
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckpt_doctor.core.text import counted, human_bytes, human_count, listed
from ckpt_doctor.loaders.discovery.tags import is_tag
from ckpt_doctor.loaders.formats.file import size_of
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_ENDS_READING = (Code.TRUNCATED, Code.CORRUPT)
_MOST_EVENTS = 5
_MOST_STEPS = 3
_MOST_RISKY_NAMES = 6
_RISKS = {Code.UNKNOWN_GLOBAL: "unknown", Code.DANGEROUS_GLOBAL: "dangerous"}
_SHORT_DTYPES = {FLOAT32: "fp32", BFLOAT16: "bf16", FLOAT16: "fp16"}


def print_brief(scan: Scan, paths: list[str], *, is_deep: bool, flags: list[str]) -> None:
    report, found = scan.report, scan.examination
    paragraph(headline(scan), bold=True)
    if len(found.saves) > 1:
        say()
        print_run_table(rows_of(in_order(found.saves)))
    elif found.files:
        paragraph(_description(found), hanging="  ")
    print_needs(report, by_name=_is_about_names(found))

    shown = [finding for finding in report.findings if _is_shown(finding, found)]
    events = events_of(shown, found.saves, _base(found))
    if events:
        say()
    for event in events[:_MOST_EVENTS]:
        _print_event(event, report)
    if len(events) > _MOST_EVENTS:
        say(f"and {counted(len(events) - _MOST_EVENTS, 'more finding')}, which -v lists")
    if waived := sum(finding.waived for finding in report.findings):
        say()
        say(f"{counted(waived, 'finding is', 'findings are')} waived, which -v lists.")

    remarks = [*([coverage(found, is_deep)] if found.files else []), *_beside_the_checkpoints(scan)]
    if remarks:
        say()
        paragraph(" ".join([*remarks, "-v shows every file."]))
    print_steps(next_steps(scan, _with_cures(events[:_MOST_EVENTS]), paths, flags)[:_MOST_STEPS])


def coverage(found: Examination, is_deep: bool) -> str:
    """How many of the values were read."""
    if is_deep:
        is_partial = any(each.is_about_access or each.code in _ENDS_READING for each in found.findings)
        return "Not every value could be read." if is_partial else "Every value was read."
    return f"{'Only samples of the' if found.sampled else 'No'} values were read; --deep reads all."


def _beside_the_checkpoints(scan: Scan) -> Iterator[str]:
    """What was judged for risk only, and what was passed over without a finding."""
    if count := len(scan.coverage.risk_only):
        noun = "further file" if scan.examination.files else "file"
        yield f"{counted(count, f'{noun} was', f'{noun}s were')} judged for risk only."
    reported, base = {finding.path for finding in scan.report.findings}, _base(scan.examination)
    if unread := [path.removeprefix(base) or path for path in scan.coverage.unread if path not in reported]:
        yield f"Not read: {listed(unread, 3)}."


def _is_about_names(found: Examination) -> bool:
    """Whether it is one file or one DeepSpeed tag, whose owner has most likely just seen torch.load refuse it."""
    if len(found.files) == 1 or all(survey.file for survey in found.surveys):
        return True
    return any(survey.folder is not None and is_tag(survey.folder) for survey in found.surveys)


def _is_shown(finding: Finding, found: Examination) -> bool:
    """Whether it belongs in the default report. What any healthy run has does not, unless it was asked about."""
    if finding.waived or finding.code == Code.NEEDS_ALLOWLIST:
        return False
    if any(survey.path == finding.path for survey in found.surveys):
        return True
    if finding.code == Code.NON_STANDARD_JSON:  # The NaN in the log of a diverged run is part of that event.
        return not any(save.diverged for save in found.saves)
    if finding.code == Code.PARTIAL_WEIGHTS:
        return not any(model.is_adapter for model in found.models)
    return finding.code != Code.TOKENS_NOT_COUNTED


def _base(found: Examination) -> str:
    """The path that the names of files are given from."""
    if len(found.surveys) != 1:
        return ""
    (survey,) = found.surveys
    return survey.path if survey.file or survey.folder is None else survey.folder.join("")


def _description(found: Examination) -> str:
    size = human_bytes(size_of(found.files))
    checkpoint = main_checkpoint(found.checkpoints)
    model = found.models[0] if found.models else None
    parts = [each for each in (model.architecture, model.description) if each] if model else []
    if checkpoint is None:
        return ", ".join([*parts, counted(len(found.files), "file"), size])
    if checkpoint.weights:
        parts += [f"{human_count(checkpoint.parameters)} parameters", *_dtype_of(checkpoint)]
    return ", ".join([*parts, checkpoint.title, size])


def _dtype_of(checkpoint: Checkpoint) -> list[str]:
    largest = max(checkpoint.weights.values(), key=lambda tensor: tensor.numel)
    dtype = checkpoint.training_dtype or largest.dtype
    return [_SHORT_DTYPES.get(dtype, dtype.name)]


def _print_event(event: Event, report: ScanReport) -> None:
    first = event.findings[0]
    print_headline(first, event.text)
    if first.code in _RISKS and any(each.risk == _RISKS[first.code] for file in report.files for each in file.globals):
        paths = {finding.path for finding in event.findings}
        names = (each for file in report.files if file.path in paths for each in file.globals)
        print_names({each.name: each for each in names if each.risk == _RISKS[first.code]}.values(), _MOST_RISKY_NAMES)
    if not first.help.command:
        paragraph(f"help: {first.help.words}", "  ", hanging="    ")


def _with_cures(events: list[Event]) -> list[Finding]:
    """The findings whose commands are offered: of each event, those that share the gravest one's code."""
    return [finding for event in events for finding in event.findings if finding.code == event.findings[0].code]
