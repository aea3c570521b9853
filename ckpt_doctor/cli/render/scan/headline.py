"""The first line of a scan's report, which answers the user's question and claims no more than was checked."""

from collections import Counter
from typing import NamedTuple

from ckpt_doctor.analyzer.advice import final_model
from ckpt_doctor.analyzer.coverage.ledger import Coverage
from ckpt_doctor.analyzer.report import FileReport, ScanReport
from ckpt_doctor.analyzer.saves import good_saves, in_order, is_one_run
from ckpt_doctor.analyzer.scanning import Scan
from ckpt_doctor.analyzer.waivers import as_found
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.text import counted
from ckpt_doctor.frameworks.libraries.library import Model
from ckpt_doctor.frameworks.loops.loop import Save
from ckpt_doctor.loaders.discovery.tags import is_tag
from ckpt_doctor.loaders.formats.file import FileFormat

_ABOUT_CODE = (Code.DANGEROUS_GLOBAL, Code.UNKNOWN_GLOBAL, Code.UNDETERMINED, Code.NOT_EXAMINED)
_CAUSES = {
    Code.BAD_CONFIG: "a config or tokenizer file is damaged",
    Code.BAD_INDEX: "the index of the shards is wrong",
    Code.BAD_TRAINER_STATE: "trainer_state.json is missing or unusable",
    Code.CHECKSUM_MISMATCH: "bytes changed after saving",
    Code.CORRUPT: "a file is corrupt",
    Code.DIVERGED: "the values are NaN or infinite",
    Code.HOLLOW_WEIGHTS: "weights were saved without their values",
    Code.MISSING_FILE: "a file is missing",
    Code.MISSING_RESUME_STATE: "part of the training state is missing",
    Code.MIXED_SHARDS: "its files are from different saves",
    Code.MODEL_MISMATCH: "the weights do not fit the config or the tokenizer",
    Code.NOT_A_CHECKPOINT: "a file is no checkpoint",
    Code.TRUNCATED: "a file is cut short",
    Code.UNFINISHED_SAVE: "the save did not finish",
}
_CAVEATS = {
    Code.UNFINISHED_SAVE: "A save did not finish",
    Code.NON_FINITE: "Some values are NaN or infinite",
    Code.PARTIAL_WEIGHTS: "Only part of the model is here",
}
_REFUSALS = {
    "needs-rewrite": "{torch} refuses {share} whatever is allowed",
    "needs-allowlist": "{torch} needs an allowlist to load {share}",
    "undetermined": "whether {torch} loads {share} is undetermined",
}


class _Answer(NamedTuple):
    words: str
    is_intact: bool = False
    """Whether it says that no fault was found."""
    promise: str = ""
    """What follows "OK:", if it starts so."""


def _ok(promise: str) -> _Answer:
    return _Answer(f"OK: {promise}.", is_intact=True, promise=promise)


def _intact(words: str) -> _Answer:
    return _Answer(words, is_intact=True)


def headline(scan: Scan) -> str:
    words = _as_far_as_examined(as_found(scan))
    # A waiver does not change what is true of the files, but it does change the exit code.
    errors = [finding for finding in scan.report.findings if finding.severity is Severity.ERROR]
    if errors and not scan.report.errors:
        return f"{words} {'This error is' if len(errors) == 1 else 'Every error is'} waived."
    return words


def _as_far_as_examined(scan: Scan) -> str:
    answer = _answer(scan)
    if answer.promise and any(survey.is_in_archive for survey in scan.examination.surveys):
        answer = _ok(f"{answer.promise}, once it is unpacked")
    if unexamined := [finding for finding in scan.report.findings if finding.code == Code.NOT_EXAMINED]:
        count = counted(len(unexamined), "file that could run code was", "files that could run code were")
        if answer.promise:
            return f"Cannot tell: {count} not examined. Apart from that, {answer.promise}."
        if answer.is_intact and all(finding.code == Code.NOT_EXAMINED for finding in scan.report.errors):
            return f"Cannot tell: {count} not examined."
    return answer.words


def _answer(scan: Scan) -> _Answer:
    report, found = scan.report, scan.examination
    if any(finding.code == Code.DANGEROUS_GLOBAL for finding in report.errors):
        return _Answer("Dangerous: loading this without weights_only could run code.")
    errors = [finding for finding in report.errors if finding.code not in _ABOUT_CODE]
    damage = [finding for finding in errors if not finding.is_about_access]
    if errors and not damage:
        return _Answer("Cannot tell: some of it could not be read.")
    saves = in_order(found.saves)
    final = [model for model in found.models if model.path == found.surveys[0].path] if final_model(found) else []
    if final and not damage and good_saves(saves) == saves:
        answer = _of_models(final)
    elif len(saves) > 1 and is_one_run(saves):
        answer = _of_run(saves, damage)
    elif len(saves) == 1 and (damage or _is_about_resuming(saves[0], report)):
        answer = _of_save(saves[0], damage)
    elif damage:
        answer = _of_damage(damage, report, found.models)
    elif found.models and not _caveat(report, found.models):
        answer = _of_models(found.models)
    else:
        return _of_files(report, found.models, scan.coverage)
    if answer.promise and any(finding.code != Code.NOT_EXAMINED for finding in report.errors):
        return _intact("Intact, but it names code that is not known to be harmless.")
    return answer


def _is_about_resuming(save: Save, report: ScanReport) -> bool:
    """Whether the user came to resume. Of a lone torch file or a tag, the first question is whether torch loads it."""
    if save.loaded.folder is not None and not is_tag(save.loaded.folder):
        return True
    return all(file.verdict == "loads" for file in for_torch_load(report)) and save.resumes is not False


def _of_run(saves: list[Save], damage: list[Finding]) -> _Answer:
    newest, good = saves[-1], good_saves(saves)
    if not good or good[-1] is not newest:
        label = _label_of(newest)
        last_good = f"the last good checkpoint is {good[-1].path}" if good else "no checkpoint is good"
        return _Answer(f"{label}: {last_good}.")
    if damage:
        return _Answer(f"Damaged in part, but {_can_resume(newest)}.")
    if newest.resumes is None:
        return _Answer(f"Cannot tell whether {newest.loop.title} resumes exactly from {newest.path}.")
    return _ok(_can_resume(newest))


def _label_of(save: Save) -> str:
    """One word for why a save is not good."""
    if save.diverged:
        return "Diverged"
    if not save.obstacles:
        return "Unreadable"
    return "Damaged" if save.obstacles[0].severity is Severity.ERROR else "Incomplete"


def _of_save(save: Save, damage: list[Finding]) -> _Answer:
    if save.diverged:
        return _Answer("Diverged: training cannot go on from these values.")
    if save.obstacles:
        return _Answer(f"Will not resume: {_cause(save.obstacles[0])}.")
    if damage:
        though = f", though {_can_resume(save)}" if save.resumes else ""
        return _Answer(f"Damaged: {_cause(damage[0])}{though}.")
    if save.resumes is None:
        return _Answer(f"Cannot tell whether {save.loop.title} resumes exactly from it.")
    return _ok(_can_resume(save))


def _can_resume(save: Save) -> str:
    step = "it" if save.step is None else f"step {save.step:,}"
    ranks = save.resume.world_size or 1
    return f"{save.loop.title} can resume from {step}" + (f" on {ranks:,} GPUs" if ranks > 1 else "")


def _of_damage(damage: list[Finding], report: ScanReport, models: list[Model]) -> _Answer:
    if all(finding.code == Code.DIVERGED for finding in damage):
        return _Answer("Diverged: the values are NaN or infinite.")
    if any(model.loads is False for model in models):
        return _Answer(f"Will not load: {_cause(damage[0])}.")
    if not report.files:
        return _Answer(f"Nothing to examine: {damage[0].message}.")
    is_readable = any(file.format != FileFormat.UNKNOWN for file in report.files)
    return _Answer(f"{'Damaged' if is_readable else 'Cannot be read'}: {_cause(damage[0])}.")


def _cause(finding: Finding) -> str:
    return _CAUSES.get(finding.code, finding.message)


def _of_models(models: list[Model]) -> _Answer:
    model, *others = models
    if any(each.loads is False for each in models):
        return _Answer("Will not load as it is: the weights have to be converted first.")
    if not all(each.loads for each in models):
        return _intact("No fault found, but only loading it would show whether it loads.")
    if (
        others
        and len({each.library for each in models}) > 1
        and all(each.path.startswith(model.path) for each in others)
    ):
        others = []  # The parts of a pipeline.
    return _ok(f"all {len(models):,} models load" if others else f"{model.library} can load it")


def _caveat(report: ScanReport, models: list[Model]) -> str | None:
    codes = {finding.code for finding in report.findings}
    if models:  # Their library has said whether anything is missing.
        codes.discard(Code.PARTIAL_WEIGHTS)
    return next((words for code, words in _CAVEATS.items() if code in codes), None)


def _of_files(report: ScanReport, models: list[Model], coverage: Coverage) -> _Answer:
    files, torch = for_torch_load(report), f"torch {report.torch}"
    verdicts = Counter(file.verdict for file in files)
    clauses = []
    for verdict, words in _REFUSALS.items():
        if verdicts[verdict]:
            share = "it" if len(files) == 1 else f"{verdicts[verdict]:,} of {counted(len(files), 'file')}"
            clauses.append(words.format(torch=torch, share=share))
    if any(finding.code == Code.UNKNOWN_GLOBAL for finding in report.errors):
        clauses.append("it names code that is not known to be harmless")
    if caveat := _caveat(report, models):
        return _Answer(", and ".join([caveat, *clauses]) + ".")
    if clauses:
        return _intact(f"Intact, but {', and '.join(clauses)}.")
    if any(finding.code == Code.UNDETERMINED for finding in report.errors):
        return _Answer("Cannot tell: a pickle could not be examined to its end.")
    aside = any(file.format.is_pickled for file in coverage.risk_only)
    if aside and not any(FileFormat(file.format).is_pickled for file in files):
        pickles = "the pickles that were read" if coverage.unread else "its pickles"
        return _intact(f"No fault found, and {pickles} name only code that is known or trusted.")
    if not report.files and not coverage.risk_only and coverage.unread:
        return _intact("No fault found, but no checkpoint was read.")
    if not files:
        return _intact("Intact." if any(not file.risk_only for file in report.files) else "No fault found.")
    if not any(FileFormat(file.format).is_pickled for file in report.files):
        return _intact(f"Intact, and nothing {'that was read' if coverage.unread else 'in it'} is pickled.")
    if coverage.unread:
        return _ok(f"{torch} loads {'the checkpoint' if len(files) == 1 else 'every checkpoint'} that was read")
    if aside:
        return _ok(f"{torch} loads {'the checkpoint' if len(files) == 1 else 'every checkpoint'} as it is")
    return _ok(f"{torch} loads {'it' if len(files) == 1 else 'every file'} as it is")


def for_torch_load(report: ScanReport) -> list[FileReport]:
    """The files that `torch.load` has a verdict on."""
    own = ((file, FileFormat(file.format)) for file in report.files if not file.risk_only)
    return [file for file, format in own if not (format.is_distributed or format.has_own_reader)]
