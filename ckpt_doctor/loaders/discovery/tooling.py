"""The folders that tools make, which a scan passes over: git's, Python's environments, and caches."""

from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder

GIT = ".git"
CACHES = frozenset({"__pycache__", "node_modules", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"})
ENVIRONMENT_FOLDERS = frozenset({"bin", "etc", "include", "lib", "lib64", "share", "Include", "Lib", "Scripts"})
"""What a virtual environment has. Anything else in its folder was put there by someone."""


def is_virtual_environment(folder: Folder) -> bool:
    """A pyvenv.cfg alone makes none: there has to be a Python, or a place for packages."""
    if "pyvenv.cfg" not in folder.files:
        return False
    inside = folder.folders
    try:
        programs = [name for each in ("bin", "Scripts") if each in inside for name in inside[each].files]
        libraries = [each for name in ("lib", "Lib") if name in inside for each in _with_children(inside[name])]
        return any(name.startswith("python") for name in programs) or any(
            "site-packages" in each.folders for each in libraries
        )
    except CheckpointError:
        return False


def is_conda_environment(folder: Folder) -> bool:
    try:
        return "conda-meta" in folder.folders and "history" in folder.folders["conda-meta"].files
    except CheckpointError:
        return False


def _with_children(folder: Folder) -> list[Folder]:
    return [folder, *folder.folders.values()]
