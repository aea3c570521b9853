"""Cures that draw on DeepSpeed's shards: for a missing or wrong `latest`, and for hollow or damaged weights."""

from collections.abc import Iterator
from dataclasses import replace

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.converters.precision import as_held
from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.torch.file import TorchFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Ordered
from ckpt_doctor.frameworks.libraries.adapters import adapter_weights
from ckpt_doctor.frameworks.trainer.folder import TrainerFolder, checkpoints_in
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.steps import step_name, subfolders_of
from ckpt_doctor.loaders.discovery.tags import LATEST, read_latest, tags_in
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.reading import StrictTrainerFolder, ignoring_damage, require_read

_GATHER = (
    "The next save will be hollow too. Under ZeRO-3, set stage3_gather_16bit_weights_on_model_save, and save"
    " with trainer.save_model() on every rank."
)


class _FilesAfterCures(FileCache):
    """The files as the planned cures will leave them. A zip that only gets its directory back has every tensor."""

    def __init__(self, job: RepairJob, planned: list[Cure]) -> None:
        super().__init__()
        self._now = job.files
        self._cured = job.cured_by(planned)

    def load(self, source: Source) -> File:
        file = self._now.load(source)
        if source.path not in self._cured:
            return file
        return replace(file, findings=[finding for finding in file.findings if finding.code != Code.TRUNCATED])


def _whole_checkpoint(job: RepairJob, tag: Folder, planned: list[Cure]) -> Checkpoint | None:
    """What a tag holds after the planned cures, or None if it stays damaged. Raises if it could not be read."""
    errors = job.errors_left(tag, planned)
    require_read(errors)
    if errors:
        return None
    with ignoring_damage():
        checkpoint = choose([tag.path], _FilesAfterCures(job, planned), WeightChoice())
        require_read(checkpoint.faults)
        if not checkpoint.faults:
            return checkpoint
    return None


def _newest_whole(job: RepairJob, folder: Folder, planned: list[Cure]) -> tuple[Folder, Checkpoint] | None:
    """The whole tag with the highest step. Raises if a folder that may be a later one could not be listed."""
    require_read(job.errors_at(child.path for name, child in subfolders_of(folder).items() if step_name(name)))
    whole = []
    for tag in tags_in(folder).values():
        checkpoint = _whole_checkpoint(job, tag, planned)
        if checkpoint is not None:
            whole.append((tag, checkpoint))
    return max(reversed(whole), key=lambda each: each[1].step or 0, default=None)


def cure_latest(job: RepairJob, folder: Folder, planned: list[Cure]) -> Cure | None:
    """Point `latest` at the tag that it was meant to name or, if that is gone or damaged, at the newest whole one."""
    tags = tags_in(folder)
    if not tags:
        return None
    named, meant = read_latest(folder) or ("", "")
    errors = job.errors_at([folder.join(LATEST)])
    if meant in tags and _whole_checkpoint(job, tags[meant], planned):
        return None if named == meant else _pointing_latest(folder, meant, "which it was meant to name", errors)
    if meant in folder.folders:
        errors += job.errors_left(folder.folders[meant], planned)
    elif meant in folder.files:
        folder.files[meant].read(0, 0)  # Raises for a link whose target may only be unmounted.
    require_read(errors)
    newest = _newest_whole(job, folder, planned)
    if newest is None:
        return None
    cure = _pointing_latest(folder, newest[0].name, "the newest complete tag", errors)
    if meant in tags:
        cure.loses.append(f"the steps up to {meant}, which is damaged")
    return cure


def _pointing_latest(folder: Folder, tag: str, reason: str, errors: list[Finding]) -> Cure:
    code = errors[0].code if errors else Code.MISSING_FILE
    return Cure(code, folder, folder.join(LATEST), f"point it at {tag}, {reason}", [SmallFile(LATEST, tag.encode())])


def damaged_models(job: RepairJob, folder: Folder) -> Iterator[tuple[str, list[str]]]:
    """Each hollow or damaged model, as the name that it would have in one file, and the files that it has."""
    models: dict[str, list[str]] = {}
    for name in folder.files:
        unsharded_name = names.unsharded_name(name) or name
        if names.MODEL_FILE.fullmatch(unsharded_name):
            models.setdefault(unsharded_name, []).append(name)
    for name, members in models.items():
        if _damage(job, folder, [name, *members]):
            yield name, members


def _damage(job: RepairJob, folder: Folder, members: list[str]) -> list[Finding]:
    """The errors of a model's files. A bad index alone is cured without touching the weights."""
    return [error for error in job.errors_at(map(folder.join, members)) if error.code != Code.BAD_INDEX]


def refill_weights(job: RepairJob, folder: Folder, name: str, members: list[str], planned: list[Cure]) -> Cure | None:
    """Write a model again from the ZeRO shards beside it or, for a run's final model, those of the last checkpoint."""
    save = folder if tags_in(folder) else next(reversed(checkpoints_in(folder)), folder)
    checkpoint = _checkpoint_to_resume(job, save, planned)
    if checkpoint is None or checkpoint.no_weights:
        return None
    damage = _damage(job, folder, [name, *members])
    require_read(damage)
    is_adapter = name.startswith("adapter_")
    if not is_adapter and any(finding.code == Code.PARTIAL_WEIGHTS for finding in checkpoint.findings):
        job.remarks.append(f"{folder.join(name)} cannot be refilled: the shards lack the frozen weights.")
        return None
    weights = as_held(checkpoint)
    if is_adapter:
        weights = adapter_weights(checkpoint, weights) or {}
    tensors = {key: tensor for key, tensor in weights.items() if isinstance(tensor, Tensor)}
    if not tensors or len(tensors) < len(weights):
        return None
    output: OutputFile
    if name.endswith(".safetensors"):
        output = SafetensorsFile(name, tensors, job.files.load(folder.files[members[0]]).metadata)
    else:
        output = TorchFile(name, Ordered(tensors), job.judge.release, checkpoint.path)
    action = f"refill it with {counted(len(tensors), 'tensor')} from the shards in {checkpoint.path}"
    cure = Cure(damage[0].code, folder, folder.join(name), action, [output])
    if damage[0].code == Code.HOLLOW_WEIGHTS:
        cure.prevention = _GATHER
    cure.removes = [member for member in members if member != name]
    if save is not folder and not _is_final(StrictTrainerFolder(save, job.files)):
        cure.loses.append(f"what the final model has beyond {save.name}")
    return cure


def _checkpoint_to_resume(job: RepairJob, folder: Folder, planned: list[Cure]) -> Checkpoint | None:
    """That of the tag which `latest` names or, if it names none, the newest whole one."""
    tags = tags_in(folder)
    if not tags:
        return None
    latest = read_latest(folder)
    if latest is not None and latest.meant in folder.folders:
        return _whole_checkpoint(job, tags[latest.meant], planned) if latest.meant in tags else None
    newest = _newest_whole(job, folder, planned)
    return newest[1] if newest else None


def _is_final(trainer: TrainerFolder) -> bool:
    """Whether a checkpoint has the weights with which the run ended."""
    max_steps = trainer.state.fields.get("max_steps", trainer.args.get("max_steps"))
    return trainer.step == as_count(max_steps) and not trainer.args.get("load_best_model_at_end")
