"""Lightning: one `.ckpt` file, or a folder of that name with DeepSpeed's or FSDP's shards."""

from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.values.numbers import as_count
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.loop import Resume, TrainingLoop
from ckpt_doctor.frameworks.loops.shortfalls import missing_state, no_optimizer
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.layouts.optimizer_state import has_optimizer_state

VERSION = "pytorch-lightning_version"
META = "meta.pt"
"""Under FSDP, all but the weights and the optimizer. It is written last."""


def is_saved_by_lightning(root: Value) -> bool:
    """Whether a file's tree is the dict in which Lightning records its release and its step."""
    return isinstance(root, dict) and VERSION in root


def _owns_folder(folder: Folder) -> bool:
    is_distributed = any(map(names.DCP_FILE.fullmatch, folder.files))
    if folder.name.endswith(".ckpt"):
        return is_distributed or "checkpoint" in folder.folders
    return is_distributed and META in folder.files


def _owns_file(loaded: Loaded) -> bool:
    return bool(_header(loaded))


def _header(loaded: Loaded) -> dict[Value, Value]:
    """The dict with Lightning's own entries. Empty if there is none."""
    roots = (file.root for file in loaded.files)
    return next((root for root in roots if is_saved_by_lightning(root)), {})


def _examine(loaded: Loaded) -> Resume:
    step = as_count(_header(loaded).get("global_step"))
    if step is None:
        step = next((each.step for each in loaded.checkpoints), None)
    world_size = next((each.world_size for each in loaded.checkpoints), None)
    folder = loaded.folder
    if folder is not None and not folder.folders and META not in folder.files:
        lost = [missing_state(folder, [META], "fails")]
        return Resume(step, world_size, obstacles=lost, findings=lost)
    if has_optimizer_state(loaded.files, loaded.checkpoints):
        return Resume(step, world_size)
    reason = "it holds no optimizer state, as when it is saved with save_weights_only"
    return Resume(step, world_size, obstacles=[no_optimizer(loaded.path, reason)])


LIGHTNING = TrainingLoop(
    "lightning",
    "Lightning",
    _examine,
    _owns_folder,
    _owns_file,
    resume_hint=lambda path: f"trainer.fit(model, ckpt_path={path!a})",
    export_target=lambda loaded: "lightning" if loaded.folder is not None and _header(loaded) else None,
)
