"""A saved state back to the files that it came from, for a training run to resume."""

from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.converters.writers.base import CopiedFile, OutputFile, SmallFile
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.torch.file import TorchFile
from ckpt_doctor.converters.writers.torch.objects import PickledTree
from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import fold_numbers
from ckpt_doctor.core.values.tree import Instance, Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.saved_state.reader import Manifest, is_weights_file

_SCALER_MOVED = (
    "optimizer_state_dict.loss_scaler: renamed to loss_scaler_state, since DeepSpeed cannot use a dict in its place. "
    "ZeRO-1 and 2 resume with a new scaler; for ZeRO-3, or to keep fp16's loss scale, add --restore-objects"
)


def restored_files(
    folder: Folder, manifest: Manifest, roots: dict[str, Value], release: Release, *, restores_objects: bool
) -> tuple[list[OutputFile], list[str]]:
    """Every file to write, and what had to change. `roots` is the decoded state, which is changed in place."""
    outputs: list[OutputFile] = [
        SmallFile(name, text.encode(errors="replace")) for name, text in manifest.texts.items()
    ]
    changed: dict[str, list[str]] = {}
    for name, root in roots.items():
        metadata = manifest.files[name]
        if metadata is not None:
            tensors = _only_tensors(root, name, manifest.path)
            outputs.append(SafetensorsFile(name, tensors, metadata, adds_format=False))
            continue
        if restores_objects:
            file, changes = _with_objects(name, root, folder.path)
        else:
            file, changes = _without_objects(name, root, release, folder.path)
        outputs.append(file)
        for change in changes:
            changed.setdefault(change, []).append(name)
    taken = {output.name for output in outputs}
    copies = [
        CopiedFile(name, source) for name, source in folder.files.items() if _is_copied(name) and name not in taken
    ]
    changes = [f"{label}: {change}" for change, where in changed.items() for label in fold_numbers(where)]
    return [*copies, *outputs], changes


def _with_objects(name: str, root: Value, path: str) -> tuple[OutputFile, list[str]]:
    pickled = PickledTree(root, path)
    reason = "became plain data, since only known classes that were used in a known way are written"
    return pickled.file(name), [f"{what} {reason}" for what in pickled.reduced]


def _without_objects(name: str, root: Value, release: Release, path: str) -> tuple[OutputFile, list[str]]:
    moved = [_SCALER_MOVED] if _move_loss_scaler(root) else []
    file = TorchFile(name, root, release, path)
    return file, [*moved, *file.changes]


def _is_copied(name: str) -> bool:
    """Whether a file beside state/ is copied back. What `convert` wrote in place of an original is not."""
    is_stand_in = is_weights_file(name) or names.HUB_INDEX.fullmatch(name) or name == names.TRAINING_ARGS_JSON
    return not (is_stand_in or names.is_ignored_file(name))


def _only_tensors(root: Value, name: str, path: str) -> dict[str, Tensor]:
    if isinstance(root, dict) and all(
        isinstance(key, str) and isinstance(tensor, Tensor) and tensor.dtype.safetensors for key, tensor in root.items()
    ):
        return root
    raise corrupt(path, f"{name} is listed as safetensors, but holds something else than named tensors")


def _move_loss_scaler(root: Value) -> bool:
    """Move DeepSpeed's loss scaler to a key that DeepSpeed ignores. Returns whether there was one."""
    match root:
        case {"optimizer_state_dict": {"loss_scaler": Instance(name)} as state} if name.startswith("deepspeed."):
            state["loss_scaler_state"] = state.pop("loss_scaler")
            return True
    return False
