"""Find out what is wrong with a PyTorch checkpoint, and cure it. No code from the file runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckpt_doctor.api.allowlist import allowlist
    from ckpt_doctor.api.convert import convert
    from ckpt_doctor.api.diff import diff
    from ckpt_doctor.api.latest import latest
    from ckpt_doctor.api.load import load, open_checkpoint
    from ckpt_doctor.api.repair import repair
    from ckpt_doctor.api.reshard import reshard
    from ckpt_doctor.api.sanitize import sanitize
    from ckpt_doctor.api.scan import scan
    from ckpt_doctor.core.findings import CheckpointError, Finding
    from ckpt_doctor.training.callback import DoctorCallback
    from ckpt_doctor.training.saving import save_model

__version__ = "0.2.0"
__all__ = [
    "CheckpointError",
    "DoctorCallback",
    "Finding",
    "allowlist",
    "convert",
    "diff",
    "latest",
    "load",
    "open_checkpoint",
    "repair",
    "reshard",
    "sanitize",
    "save_model",
    "scan",
]

_NOT_IN_ITS_OWN_API_MODULE = {
    "CheckpointError": "core.findings",
    "Finding": "core.findings",
    "DoctorCallback": "training.callback",
    "save_model": "training.saving",
    "open_checkpoint": "api.load",
}


def __getattr__(name: str) -> Any:
    """Exports are imported on first use, so that a scan pays for neither numpy nor transformers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NOT_IN_ITS_OWN_API_MODULE.get(name, f'api.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
