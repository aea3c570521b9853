"""`repair`: plan the cures, apply them if asked, and scan the result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckpt_doctor.analyzer.examination import examine
from ckpt_doctor.analyzer.report import SCHEMA_VERSION
from ckpt_doctor.analyzer.resumable import newest_resumable
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.api.scan import scan
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, misuse, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder, LocalFolder
from ckpt_doctor.core.limits import applying
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery.names import TRAINER_STATE
from ckpt_doctor.loaders.discovery.survey import PathLike, locate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.trainer.fields import Version
from ckpt_doctor.loaders.trainer.folder import TrainerFolder, checkpoints_in, named_step, parse_version
from ckpt_doctor.loaders.trainer.log import TrainingLog, read_training_log
from ckpt_doctor.repairs.apply.in_place import apply_in_place
from ckpt_doctor.repairs.apply.to_copy import copy_file, copy_folder, place_of_copy
from ckpt_doctor.repairs.cure import Cure, RepairJob
from ckpt_doctor.repairs.plan import plan


@dataclass(frozen=True)
class CureReport:
    code: str
    path: str
    action: str
    status: str
    """planned, applied or needs-allow-lossy."""
    sources: dict[str, str]
    """For a rebuilt trainer state: where each field came from."""
    notes: list[str]
    loses: list[str]
    backups: list[str]
    """Names, in the same folder."""


@dataclass(frozen=True)
class RepairReport:
    schema_version: int
    path: str
    output: str | None
    """Where the result lies. None for a plan."""
    cures: list[CureReport]
    remarks: list[str]
    findings: list[Finding]
    """From a scan of the result; for a plan, of the input as it is."""
    resume_from: str | None
    """The newest checkpoint of the run that is whole."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]


def repair(
    path: PathLike,
    *,
    output: PathLike | None = None,
    in_place: bool = False,
    log: PathLike | None = None,
    allow_lossy: bool = False,
    transformers: str | None = None,
    torch: str | None = None,
    trust: Sequence[str] = (),
    limits: Mapping[str, int] | None = None,
    progress: Progress | None = None,
) -> RepairReport:
    """Without `output` or `in_place`, only plan. `log` is the console output of the run."""
    if output is not None and in_place:
        raise misuse("--in-place", "it cannot be combined with -o", "give one of the two")
    with applying(limits):
        version, release = _version(transformers), choose_release(torch)[0]
        source = _local(os.fspath(path))
        copy = None if output is None else place_of_copy(source, os.path.expanduser(output))
        files = FileCache()
        case = RepairJob(source, examine([source], files), files, release, _log(log), version, copy, allow_lossy)
        cures = plan(case)
        if not (cures or case.examination.files):
            raise CheckpointError(case.examination.findings[0])
        permitted = [cure for cure in cures if case.permits(cure)]
        backups = apply_in_place(permitted, case.folders, progress) if in_place else {}
        result = _in_place_result(case, permitted) if in_place else _copied(case, permitted, progress)
        status = "planned" if result is None else "applied"
        reports = [_report(c, status if c in permitted else "needs-allow-lossy", backups.get(c, [])) for c in cures]
        findings = scan(result or source, torch=torch, trust=trust).findings
        return RepairReport(SCHEMA_VERSION, source, result, reports, case.remarks, findings, _whole(result or source))


def _version(flag: str | None) -> Version | None:
    version = parse_version(flag)
    if flag is not None and version is None:
        raise misuse("--transformers", f"{flag!r} is no release", "give it as X.Y, such as 4.38")
    return version


def _local(path: str) -> str:
    if "://" in path:
        raise misuse("PATH", "repair needs files on a disk, not a URL", "download the checkpoint first")
    above, name = os.path.split(os.path.expanduser(path).rstrip("/") or path)
    renamed = os.path.join(above, name.removeprefix("tmp-"))
    if named_step(name) is not None and not os.path.lexists(os.path.join(above, name)) and os.path.isdir(renamed):
        return renamed  # By an earlier run of the same command.
    if name in (TRAINER_STATE, "latest") and not os.path.lexists(os.path.join(above, name)):
        help = Help("to have it rebuilt, give its folder", command("repair", above or "."))
        raise refusal(Code.MISSING_FILE, path, "no such file", help)
    folder, file = locate(path)
    return file.path if file else folder.path if folder else path


def _log(path: PathLike | None) -> TrainingLog | None:
    if path is None:
        return None
    _, source = locate(os.fspath(path))
    if source is None:
        raise misuse("--log", f"{os.fspath(path)} is a folder", "give the file with the run's console output")
    log = read_training_log(source)
    if not log.entries:
        message = "it has no line as Trainer prints them, such as {'loss': 1.02, 'epoch': 0.5}"
        raise refusal(Code.BAD_LOG, source.path, message, "give the file that has the run's stdout, or leave --log out")
    return log


def _in_place_result(case: RepairJob, cures: list[Cure]) -> str:
    new_name = next((cure.new_name for cure in cures if cure.new_name and cure.folder is case.folders[0]), "")
    if new_name and os.path.basename(case.path).startswith("tmp-"):
        return os.path.join(os.path.dirname(case.path), new_name)
    return case.path


def _copied(case: RepairJob, cures: list[Cure], progress: Progress | None) -> str | None:
    file = case.examination.surveys[0].file
    if case.output and file:
        copy_file(file, cures, case.output, progress)
    elif case.output:
        copy_folder(case.folders[0], cures, case.output, progress)
    return case.output


def _report(cure: Cure, status: str, backups: list[str]) -> CureReport:
    return CureReport(cure.code, cure.path, cure.action, status, cure.sources, cure.notes, cure.loses, backups)


def _whole(path: str) -> str | None:
    """The result itself if Trainer can resume from it, else the newest such checkpoint in it or beside it."""
    folder = LocalFolder(path if os.path.isdir(path) else os.path.dirname(path) or ".")
    files = FileCache()
    runs: list[Folder] = [folder] if TrainerFolder(folder, files).is_checkpoint or checkpoints_in(folder) else []
    if named_step(folder.name) is not None and folder.parent:
        runs.append(folder.parent)
    return next(filter(None, (newest_resumable(run, files)[0] for run in runs)), None)
