"""Finds a weights file that was saved under ZeRO without gathering."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.tags import tags_in
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates
from ckpt_doctor.loaders.layouts.weights import Reason

_ADAPTER_NAME = regex(r"(\.lora_[A-Za-z_]+)\.[^.]+")


def check_hollow(checkpoint: Checkpoint, files: FileCache) -> Iterator[Finding]:
    """Yield a fault if the weights are placeholders, or contradict the ZeRO shards beside them."""
    if checkpoint.lacks_weights(Reason.NOT_MERGED):
        return  # Its weights were set aside, not found empty.
    folder = checkpoint.model_folders[0] if checkpoint.model_folders else None
    model = _model_states_beside(folder, files) if folder else None
    reason = _placeholders(checkpoint)
    if reason is None and model is not None:
        reason = _contradiction(checkpoint, model)
    if reason is None:
        return
    if folder and model:
        help = Help(
            "take the weights from the ZeRO shards beside it", command("convert", folder.path, "--to", "safetensors")
        )
    else:
        help = Help("the weights were never in this file: convert the run's global_step folder, if it was kept")
    yield error(Code.HOLLOW_WEIGHTS, checkpoint.files[0].path, reason, help)


def _placeholders(checkpoint: Checkpoint) -> str | None:
    """How the weights themselves show that they were not gathered, if they do."""
    shapes = [tensor.shape for name, tensor in checkpoint.weights.items() if name.endswith(".weight")]
    if (empty := shapes.count((0,))) > 1:
        return f"{empty:,} weights have shape [0]: they are ZeRO-3's placeholders, saved without gathering"
    if not checkpoint.model_folders:  # Under any other name, these two can be meant.
        return None
    if not checkpoint.weights and not checkpoint.left_out and not checkpoint.key:
        return "it holds no tensors, as when a model or adapter is saved under ZeRO-3 without gathering"
    if shapes and set(shapes) == {(1,)}:
        return f"all {len(shapes):,} weights have shape [1]: they are ZeRO-3's placeholders, saved without gathering"
    return None


def _model_states_beside(folder: Folder, files: FileCache) -> ModelStates | None:
    """The model file of the newest tag. None if that is damaged, which its own loader reports."""
    for tag in reversed(tags_in(folder).values()):
        for name, source in tag.files.items():
            if names.ZERO_MODEL.fullmatch(name):
                try:
                    return ModelStates.of(files.load(source))
                except CheckpointError:
                    return None
    return None


def _contradiction(checkpoint: Checkpoint, model: ModelStates) -> str | None:
    """How the weights differ in shape or number from the parameters that the ZeRO shards list, if they do."""
    module, weights = model.entries["module"], checkpoint.weights
    if model.count("mp_world_size") not in (1, None) or not isinstance(module, dict) or checkpoint.key:
        return None
    trained = {name: shape for group in model.groups or () for name, shape in group.items()}
    for name, shape in trained.items():
        spelled = name if name in weights else _ADAPTER_NAME.sub(r"\1", name)
        if spelled in weights and weights[spelled].shape != shape:
            return f"{spelled} has shape {list(weights[spelled].shape)}, but the ZeRO shards have {list(shape)}"
    # safetensors takes views of ZeRO's flat buffer for duplicates, and drops them.
    kept = {model.shared.get(name, name) for name in weights}
    if all(name in module for name in weights) and (dropped := [n for n in trained if n in module and n not in kept]):
        return f"it lacks {listed(dropped)}, which the ZeRO shards have"
    return None
