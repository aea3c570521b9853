"""Cures that draw on DeepSpeed's shards: a missing or wrong `latest`, and hollow-weights."""

from collections.abc import Iterator
from contextlib import suppress

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.torch.file import TorchFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Severity
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Ordered
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_small
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.peft import adapter_weights
from ckpt_doctor.loaders.trainer.folder import TrainerFolder, checkpoints_in
from ckpt_doctor.repairs.cure import Cure, RepairJob

_LATEST = "latest"


def _tags(folder: Folder) -> list[Folder]:
    inside = (tag for name, tag in folder.folders.items() if not names.is_ignored_folder(name))
    return [tag for tag in inside if any((names.group_of(name) or ("",))[0] == "deepspeed" for name in tag.files)]


def _whole_tags(case: RepairJob, folder: Folder, planned: list[Cure]) -> dict[str, Checkpoint]:
    """Those that are whole once the planned cures are applied, oldest first."""
    whole = {}
    for tag in (tag for tag in _tags(folder) if not case.errors_left(tag, planned)):
        with suppress(CheckpointError):
            checkpoint = choose([tag.path], _as_cured(case, tag, planned), WeightChoice())
            if not checkpoint.faults:
                whole[tag.name] = checkpoint
    return dict(sorted(whole.items(), key=lambda each: each[1].step or 0))


def _as_cured(case: RepairJob, tag: Folder, planned: list[Cure]) -> FileCache:
    """A zip that only gets its directory back has all of its tensors already."""
    cured = case.cured_by(planned)
    if not (sources := [source for source in tag.files.values() if source.path in cured]):
        return case.files
    files = FileCache()
    for file in files.load_all(sources):
        file.findings.clear()
    return files


def _named_tag(folder: Folder) -> str:
    """As DeepSpeed reads it."""
    source = folder.files.get(_LATEST)
    return read_small(source).decode(errors="replace").strip().rstrip("/") if source else ""


def cure_latest(case: RepairJob, folder: Folder, planned: list[Cure]) -> Cure | None:
    whole = _whole_tags(case, folder, planned)
    if not whole or (named := _named_tag(folder)) in whole:
        return None
    # An editor may have put a byte order mark before a good name, or saved it as UTF-16.
    meant = named.replace("\0", "").strip("\ufeff\ufffd \r\n")
    tag = meant if meant in whole else list(whole)[-1]
    action = f"point it at {tag}, {'which it was meant to name' if tag == meant else 'the newest complete tag'}"
    cure = Cure(Code.MISSING_FILE, folder, folder.join(_LATEST), action, [SmallFile(_LATEST, tag.encode())])
    if tag != meant and meant in (each.name for each in _tags(folder)):
        cure.loses.append(f"the steps up to {meant}, which is damaged")
    return cure


def damaged_weights(case: RepairJob, folder: Folder) -> Iterator[tuple[str, list[str]]]:
    """Each hollow or damaged model, as the name that one file of it would have and the files that it has."""
    errors = (finding for finding in case.examination.findings if finding.severity is Severity.ERROR)
    damaged = {finding.path for finding in errors if finding.code != Code.BAD_INDEX}
    groups: dict[str, list[str]] = {}
    for name in folder.files:
        layout, whole_name = names.group_of(name) or ("hub-shards", name)
        if layout == "hub-shards" and names.MODEL_FILE.fullmatch(whole_name):
            groups.setdefault(whole_name, []).append(name)
    for name, members in groups.items():
        if not damaged.isdisjoint(map(folder.join, members)):
            yield name, members


def refill_weights(case: RepairJob, folder: Folder, name: str, members: list[str], planned: list[Cure]) -> Cure | None:
    """From the ZeRO shards of the same step; for a run's final model, from those of its last checkpoint."""
    home = folder if _tags(folder) else next(reversed(checkpoints_in(folder)), folder)
    whole, named = _whole_tags(case, home, planned), _named_tag(home)
    checkpoint = whole.get(named) if named in home.folders else next(reversed(whole.values()), None)
    if checkpoint is None or checkpoint.undecided:
        return None
    is_adapter = name.startswith("adapter_")
    if not is_adapter and any(finding.code == Code.PARTIAL_WEIGHTS for finding in checkpoint.findings):
        case.remarks.append(f"{folder.join(name)} cannot be refilled: the shards lack the frozen weights.")
        return None
    weights = (adapter_weights(checkpoint) or {}) if is_adapter else checkpoint.weights
    tensors = {key: _as_trained(checkpoint, t) for key, t in weights.items() if isinstance(t, Tensor)}
    if not tensors or len(tensors) < len(weights):
        return None
    output: OutputFile = (
        SafetensorsFile(name, tensors)
        if name.endswith(".safetensors")
        else TorchFile(name, Ordered(tensors), case.release, checkpoint.path)
    )
    action = f"refill it with {counted(len(tensors), 'tensor')} from the shards in {checkpoint.path}"
    cure = Cure(Code.HOLLOW_WEIGHTS, folder, folder.join(name), action, [output], [m for m in members if m != name])
    if home is not folder and not _is_final(TrainerFolder(home, case.files)):
        cure.loses.append(f"what the final model has beyond {home.name}")
    return cure


def _as_trained(checkpoint: Checkpoint, tensor: Tensor) -> Tensor:
    """The masters, rounded as the model held them: that is what the save would have written."""
    is_master = any("optim_states" in piece.storage.source.name for piece in tensor.pieces[:1])
    return tensor.cast(checkpoint.training_dtype) if is_master and checkpoint.training_dtype else tensor


def _is_final(trainer: TrainerFolder) -> bool:
    max_steps = trainer.text.fields.get("max_steps", trainer.args.get("max_steps"))
    return trainer.step == as_count(max_steps) and not trainer.args.get("load_best_model_at_end")
