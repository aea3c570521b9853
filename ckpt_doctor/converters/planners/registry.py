"""Which kind of output a conversion asks for, and the planner of each. A new kind is one module and one row."""

from collections.abc import Callable
from enum import Enum, auto

from ckpt_doctor.converters.options import ConvertOptions
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion
from ckpt_doctor.converters.planners.json import is_json_export, plan_json
from ckpt_doctor.converters.planners.lightning import plan_lightning
from ckpt_doctor.converters.planners.merge import plan_merge
from ckpt_doctor.converters.planners.parts import plan_parts, root_of_parts
from ckpt_doctor.converters.planners.restore import plan_restore
from ckpt_doctor.converters.planners.rewrite import plan_rewrite
from ckpt_doctor.converters.planners.weights import plan_weights
from ckpt_doctor.core.findings import os_failure
from ckpt_doctor.core.values.descent import collector_paused


class Mode(Enum):
    MERGE = auto()
    """A LoRA adapter added to its base, as a folder for `from_pretrained`."""
    LIGHTNING = auto()
    """One file that Lightning's `load_from_checkpoint` opens."""
    WEIGHTS = auto()
    """A state dict, with the files that describe it and perhaps the training state."""
    REWRITE = auto()
    """All of one torch file, so that it needs no allowlist."""
    JSON = auto()
    """Trainer's state or arguments, as one JSON file."""
    PARTS = auto()
    """A model of several parts, such as a pipeline, with its tree."""
    RESTORE = auto()
    """The output of `--with-state`, back as the files that it was made from."""


_PLANNERS: dict[Mode, Callable[[Conversion], Plan]] = {
    Mode.MERGE: plan_merge,
    Mode.LIGHTNING: plan_lightning,
    Mode.WEIGHTS: plan_weights,
    Mode.REWRITE: plan_rewrite,
    Mode.JSON: plan_json,
    Mode.PARTS: plan_parts,
    Mode.RESTORE: plan_restore,
}


def make_plan(options: ConvertOptions) -> Plan:
    conversion = Conversion(options)
    try:
        with collector_paused():
            return _PLANNERS[mode_of(conversion)](conversion)
    except OSError as failure:
        raise os_failure(str(failure.filename or options.output or "."), failure) from failure


def mode_of(conversion: Conversion) -> Mode:
    if conversion.options.merge_into is not None:
        return Mode.MERGE
    if conversion.options.to == "lightning":
        return Mode.LIGHTNING
    wants_all_as_torch = conversion.options.to == "torch" and conversion.options.takes_everything
    if wants_all_as_torch and conversion.manifest is not None:
        return Mode.RESTORE
    if root_of_parts(conversion) is not None:
        return Mode.PARTS
    if is_json_export(conversion):
        return Mode.JSON
    if wants_all_as_torch and conversion.is_lone_file("torch", "pickle"):
        return Mode.REWRITE
    return Mode.WEIGHTS
