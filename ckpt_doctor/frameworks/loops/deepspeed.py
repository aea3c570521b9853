"""DeepSpeed's own engine: each tag folder that `save_checkpoint` wrote is one save."""

import os

from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.loop import Resume, TrainingLoop
from ckpt_doctor.frameworks.loops.shortfalls import no_optimizer
from ckpt_doctor.loaders.discovery.tags import is_tag
from ckpt_doctor.loaders.layouts.optimizer_state import has_optimizer_state

_LOAD_UNIVERSAL = '"checkpoint": {"load_universal": true} in DeepSpeed\'s config'


def _examine(loaded: Loaded) -> Resume | None:
    own = (each for each in loaded.checkpoints if each.kind != "hub-shards")  # An export may lie in the tag's folder.
    checkpoint = next((each for each in own if each.path == loaded.path), None)
    if checkpoint is None:  # Another node's folder has rank 0's files.
        return None
    has_optimizer = has_optimizer_state(checkpoint.files, [checkpoint])
    obstacles = [*checkpoint.faults, *([] if has_optimizer else [no_optimizer(loaded.path)])]
    setting = _LOAD_UNIVERSAL if checkpoint.kind == "universal" else None
    return Resume(checkpoint.step, checkpoint.world_size, obstacles=obstacles, setting=setting)


def _resume_hint(path: str) -> str:
    folder, tag = os.path.split(os.path.normpath(path))
    return f"engine.load_checkpoint({folder or '.'!a}, tag={tag!a})"


DEEPSPEED = TrainingLoop("deepspeed", "DeepSpeed", _examine, owns_folder=is_tag, resume_hint=_resume_hint)
