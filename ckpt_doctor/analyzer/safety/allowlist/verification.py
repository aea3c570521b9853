"""The one place where files are really loaded, under `weights_only=True` and only when the user asks."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_doctor.analyzer.safety.allowlist.entries import Entries, choose_entries
from ckpt_doctor.analyzer.safety.judge import Judge, rewrite_help
from ckpt_doctor.analyzer.safety.releases import Release, active_environments
from ckpt_doctor.backends.torch.real_load import try_loading
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error, misuse, refusal, warning
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.formats.file import File


@dataclass(frozen=True)
class Verification:
    python: str
    torch: str
    loaded: list[str]
    failed: list[str]


def refuse_wildcards(
    entries: Entries, files: list[File], release: Release, trust: Sequence[str], *, stand_ins: bool
) -> None:
    """Refuse to really load the files if they would call a name that only a wildcard trusts."""
    by_name = Judge(release, [pattern for pattern in trust if set(pattern).isdisjoint("*?[")])
    strict = choose_entries(files, by_name, stand_ins=stand_ins)
    if loosely_trusted := (entries.allowed - strict.allowed) | (entries.imported - strict.imported):
        message = f"it would let the files call {listed(sorted(map(str, loosely_trusted)))}, trusted only by a wildcard"
        raise refusal(Code.WILDCARD_TRUST, "--verify", message, "give --trust each full name, or use --stand-ins")


def verify_code(
    code: str, files: list[File], release: Release, python: str | None
) -> tuple[Verification, list[Finding]]:
    """Run the code in a subprocess, then load `files`, which are those that it is promised to load."""
    files = [file for file in files if file.pickles]
    if remote := next((file for file in files if file.source.is_remote), None):
        raise misuse("--verify", f"torch.load cannot open {remote.path}", "download it, then verify the copy")
    if member := next((file for file in files if file.source.enclosure), None):
        raise misuse("--verify", f"torch.load cannot open {member.path}", "unpack it, then verify the copy")
    python = python or users_python()
    paths = [file.path for file in files]
    if not paths:
        return Verification(python, "", [], []), []
    trial = try_loading(python, code, paths)
    if trial.setup:
        help = "install what is missing, put your own modules on PYTHONPATH, or use --stand-ins or --python"
        finding = error(Code.VERIFY_FAILED, python, f"the code does not run there: {trial.setup}", help)
        return Verification(python, trial.torch, [], paths), [finding]
    findings = [
        error(Code.VERIFY_FAILED, path, f"the real load failed: {reason}", rewrite_help(path, release))
        for path, reason in trial.failures.items()
    ]
    if trial.torch.split(".")[:2] != release.name.split("."):
        message = f"the code is for torch {release.name}, but was tried with {trial.torch}"
        findings.append(warning(Code.OTHER_TORCH, python, message, "give the same release to --torch"))
    loaded = [path for path in paths if path not in trial.failures]
    return Verification(python, trial.torch, loaded, list(trial.failures)), findings


def users_python() -> str:
    """The Python of the active environment, or else our own."""
    candidates = (os.path.join(prefix, "bin", "python") for prefix in active_environments())
    return next(filter(os.path.exists, candidates), sys.executable)
