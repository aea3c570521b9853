"""What is wrong with a file, and the errors that carry it."""

import os
from dataclasses import dataclass
from enum import Enum

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.help import Help

_ABOUT_ACCESS = frozenset(
    {
        Code.ACCESS_DENIED,
        Code.INPUT_CHANGED,
        Code.IO_ERROR,
        Code.MISSING_PACKAGE,
        Code.NETWORK_ERROR,
        Code.NO_RANGE_REQUESTS,
        Code.OVER_LIMIT,
    }
)


class Severity(str, Enum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault: `message` says what is wrong, `help` the command or edit that cures it."""

    code: Code
    severity: Severity
    path: str
    message: str
    help: Help
    waived: bool = False
    """Whether the user has accepted it, so that it fails nothing."""

    @property
    def is_about_access(self) -> bool:
        """Whether we could not read the file, which says nothing of what it holds."""
        return self.code in _ABOUT_ACCESS

    @property
    def spoils_save(self) -> bool:
        """Whether the save that it was found in cannot count as complete."""
        return self.severity is Severity.ERROR or self.code == Code.UNFINISHED_SAVE


class _DanglingLink(Finding):
    """The link's target may only be unmounted, so this says nothing of what it holds."""

    __slots__ = ()

    @property
    def is_about_access(self) -> bool:
        return True


def error(code: Code, path: str, message: str, help: str) -> Finding:
    return Finding(code, Severity.ERROR, path, message, Help.of(help))


def warning(code: Code, path: str, message: str, help: str) -> Finding:
    return Finding(code, Severity.WARNING, path, message, Help.of(help))


def note(code: Code, path: str, message: str, help: str) -> Finding:
    return Finding(code, Severity.NOTE, path, message, Help.of(help))


class CheckpointError(Exception):
    """The work cannot be done. `finding` says where, why and what to do next."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding.path}: {self.finding.message}\n{self.finding.help}"


class UsageError(CheckpointError, ValueError):
    """An argument is wrong, whatever the checkpoint holds."""


def refusal(code: Code, path: str, message: str, help: str) -> CheckpointError:
    return CheckpointError(error(code, path, message, help))


def misuse(argument: str, message: str, help: str) -> UsageError:
    return UsageError(error(Code.USAGE, argument, message, help))


def corrupt(path: str, message: str) -> CheckpointError:
    return refusal(Code.CORRUPT, path, message, "copy or download the file again, or use another checkpoint")


def os_failure(path: str, failure: OSError) -> CheckpointError:
    if isinstance(failure, FileNotFoundError) and os.path.islink(path):
        message, help = (
            "it is a link whose target is not there",
            Help("mount or restore the target, or delete the link"),
        )
        return CheckpointError(_DanglingLink(Code.MISSING_FILE, Severity.ERROR, path, message, help))
    if isinstance(failure, FileNotFoundError):
        help = Help("check the path")
        return refusal(Code.MISSING_FILE, path, "no such file or folder", help)
    help = Help("check the permissions and the free space there, then run the command again")
    return refusal(Code.IO_ERROR, path, failure.strerror or str(failure), help)
