"""The commands that a scan may offer. Each is held against what was found, so that it works when it is pasted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpt_doctor.analyzer.examination import Examination
from ckpt_doctor.analyzer.safety.trust import trust_flags
from ckpt_doctor.analyzer.saves import good_saves, in_order, is_one_run
from ckpt_doctor.analyzer.summary import is_convertible
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.help import Command, Help, command
from ckpt_doctor.frameworks.libraries.adapters import find_adapter, is_whole_peft_model
from ckpt_doctor.frameworks.needed_objects import Need, find_need
from ckpt_doctor.loaders.discovery.registry import layout_of
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.weights import Reason

if TYPE_CHECKING:
    from ckpt_doctor.analyzer.scanning import Scan


def main_checkpoint(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """The one that stands for them all: the only one, or the shards beside a model file. None if there is no such."""
    sharded = [each for each in checkpoints if each.world_size is not None]
    if len(checkpoints) == 1:
        return checkpoints[0]
    if len(checkpoints) == 2 and len(sharded) == 1 and all(each.model_folders for each in checkpoints):
        folders = {each.model_folders[-1].path for each in checkpoints}
        return sharded[0] if len(folders) == 1 else None
    return None


def final_model(found: Examination) -> list[Checkpoint]:
    """The weights that a run left in its own folder, beside its saves."""
    if len(found.surveys) != 1 or not found.saves:
        return []
    saved = {checkpoint for save in found.saves for checkpoint in save.loaded.checkpoints}
    outside = (each for each in found.checkpoints if each not in saved and each.model_folders)
    return [each for each in outside if each.model_folders[-1].path == found.surveys[0].path]


def export_command(found: Examination, paths: list[str]) -> Command | None:
    """The command that gives the model, unless there is none to be had or it lies there as safetensors already."""
    checkpoints: Sequence[Checkpoint] = found.checkpoints
    saves = in_order(found.saves)
    if final := final_model(found):
        checkpoints = final
    elif len(saves) > 1:
        good = good_saves(saves)
        if not good or not is_one_run(saves):
            return None
        checkpoints, paths = good[-1].loaded.checkpoints, [good[-1].path]
    if any(
        finding.code == Code.DIVERGED and finding.path == each.path
        for finding in found.findings
        for each in checkpoints
    ):
        return None
    checkpoint = main_checkpoint(checkpoints)
    if checkpoint is None or not is_convertible(checkpoint, FileCache()):
        return None
    if checkpoint.world_size is None and checkpoint.files[0].format == FileFormat.SAFETENSORS:
        return None
    if checkpoint.files[0].format == FileFormat.PICKLE and not _names_torch(checkpoint.files[0]):
        return None  # The arrays of a scikit-learn model, for instance, are no model without their classes.
    failed = {finding.path for finding in found.findings if finding.severity is Severity.ERROR}
    if any(folder.join(LATEST) in failed for folder in checkpoint.model_folders if LATEST in folder.files):
        paths = [checkpoint.path]  # The folder above does not lead to the tag.
    return command("convert", *paths, "--to", _export_target(checkpoint, found))


def _names_torch(file: File) -> bool:
    return any(module.partition(".")[0] == "torch" for pickle in file.pickles for module, _ in pickle.globals)


def _export_target(checkpoint: Checkpoint, found: Examination) -> str:
    """The `--to` whose output opens where the checkpoint came from: in its training loop, or in its library."""
    for save in found.saves:
        if checkpoint in save.loaded.checkpoints and (target := save.loop.export_target(save.loaded)):
            return target
    # Imported here, since a scan that offers no export need not pay for the tables.
    from ckpt_doctor.frameworks.translation.foreign.registry import family_of

    if family := family_of(checkpoint.weights):
        from ckpt_doctor.frameworks.translation.saving import as_foreign_model

        return "hf" if as_foreign_model(checkpoint, family) else "safetensors"
    return "hf" if _is_model_of_a_library(checkpoint, found) else "safetensors"


def _is_model_of_a_library(checkpoint: Checkpoint, found: Examination) -> bool:
    """Whether a config lies with it, and nothing is known that would make `--to hf` refuse it."""
    homes = {folder.path for folder in checkpoint.model_folders}
    model = next((model for model in found.models if model.path in homes), None)
    if model is None:
        return False
    if any(finding.code == Code.BAD_CONFIG and finding.severity is Severity.ERROR for finding in model.findings):
        return False
    if adapter := find_adapter(checkpoint, FileCache()):
        return adapter.config is not None
    return model.is_adapter or not is_whole_peft_model(checkpoint.weights)


def loader_need(found: Examination) -> Need | None:
    """The objects that a framework's loader needs of some file, and that a rewritten copy would lose."""
    sharded = {file for each in found.checkpoints if each.world_size is not None for file in each.files}
    lone = (file for file in found.files if file.pickles and file not in sharded)
    return next(filter(None, (find_need(file.root) for file in lone)), None)


def allowlist_flags(scan: "Scan") -> list[str] | None:
    """The --trust flags with which `allowlist` makes every file load. None if it is not needed, or nothing would do."""
    files = scan.examination.files
    paths = {file.path for file in files}
    reports = [file for file in scan.report.files if file.path in paths]  # The rest were judged for risk only.
    verdicts = {file.verdict for file in reports}
    if verdicts - {"loads"} != {"needs-allowlist"}:
        return None
    risks = {each.risk for file in reports for each in file.globals} - {"known"}
    if not risks:
        return []
    flags = trust_flags(name for file in files for name in scan.judge.names_to_trust(file))
    if "dangerous" in risks or flags is None:
        return None

    from ckpt_doctor.analyzer.safety.allowlist.entries import choose_entries, is_covered

    judge = scan.judge.trusting(flags[1::2])
    entries = choose_entries(files, judge, stand_ins=False)
    return flags if all(is_covered(file, entries, judge) for file in files) else None


def with_working_command(finding: Finding, found: Examination, files: FileCache) -> Finding:
    """The finding, with the --key that its offer needs, or without an offer that would fail."""
    offer = finding.help.command
    if not isinstance(offer, Command):
        return finding
    if offer.verb == "repair" and finding.code == Code.TRUNCATED and _is_cut_share(finding.path, found):
        return replace(finding, help=Help("copy it again, or use an earlier checkpoint"))
    if offer != command("convert", finding.path, "--to", "safetensors"):
        return finding
    checkpoint = next(
        (each for each in found.checkpoints if any(file.path == finding.path for file in each.files)), None
    )
    if checkpoint is not None and is_convertible(checkpoint, files):
        return finding
    if checkpoint is not None and checkpoint.no_weights and checkpoint.lacks_weights(Reason.SEVERAL):
        return replace(finding, help=Help(finding.help.words, checkpoint.no_weights.finding.help.command))
    return replace(finding, help=finding.help.without_offer())


def _is_cut_share(path: str, found: Examination) -> bool:
    """Whether it is one rank's file that has lost data. That holds a share of every tensor, so none survives."""
    if not layout_of(path.rpartition("/")[2]).has_ranks:
        return False
    file = next((file for file in found.files if file.path == path), None)
    return file is not None and any(storage.lost for storage in file.get_storages())
