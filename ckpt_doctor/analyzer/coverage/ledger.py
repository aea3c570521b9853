"""The account of all files beside the checkpoints."""

from dataclasses import dataclass, field

from ckpt_doctor.analyzer.report import SkippedReport
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error, warning
from ckpt_doctor.loaders.formats.file import File

NO_PICKLE = "not a pickle, a checkpoint or an archive"
PLAIN_ARRAY = "a numpy array without objects"
EXCLUDED = "excluded with --exclude"
_MOST_LISTED_ONE_BY_ONE = 16


@dataclass
class Coverage:
    is_strict: bool = False
    files: list[File] = field(default_factory=list)
    """Checkpoint files that only their content gave away, among a dataset's. They are judged like any other."""
    risk_only: list[File] = field(default_factory=list)
    parts: list[File] = field(default_factory=list)
    """Further pickles of a torch file, such as TorchScript's debug tables. They are listed only if they hold a risk."""
    skipped: list[SkippedReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """The skipped paths whose content is not known, as the text report names them."""

    def add(self, file: File, *, is_aside: bool) -> None:
        """Record a file to be judged. Damage in one that is `aside` is no concern, but a part left unread is."""
        if is_aside:
            self.risk_only.append(file)
            self.findings += (finding for finding in file.errors if finding.code == Code.UNDETERMINED)
        else:
            self.files.append(file)
            self.findings += file.findings

    def add_part(self, file: File) -> None:
        """Record a further pickle of a file that has its own entry."""
        self.parts.append(file)
        self.findings += (finding for finding in file.errors if finding.code == Code.UNDETERMINED)

    def refuse(self, limit: Finding) -> None:
        """Record that the rest of a file was not read, because of a limit."""
        self.skipped.append(SkippedReport(limit.path, limit.message, could_run_code=True))
        self.unread.append(limit.path)
        self.findings.append(limit)

    def pass_over(self, path: str, reason: str) -> None:
        """Record a file or folder that is left unread on purpose."""
        self.skipped.append(SkippedReport(path, reason, could_run_code=False))
        self.unread.append(path)

    def not_examined(self, path: str, reason: str, help: str) -> None:
        """Record something that could run code, and that we cannot judge."""
        self.skipped.append(SkippedReport(path, reason, could_run_code=True))
        self.unread.append(path)
        report = error if self.is_strict else warning
        self.findings.append(
            report(Code.NOT_EXAMINED, path, f"it could run code, and was not examined: {reason}", help)
        )

    def count(self, place: str, names_by_reason: dict[str, list[str]]) -> None:
        """Record the harmless files of a folder or an archive: each by itself, or all as one entry if they are many."""
        prefix = "" if place == "." else f"{place.rstrip('/')}/"
        for reason, names in names_by_reason.items():
            if len(names) > _MOST_LISTED_ONE_BY_ONE:
                self.skipped.append(SkippedReport(place, f"{len(names):,} files, each {reason}", could_run_code=False))
            else:
                self.skipped += (SkippedReport(prefix + name, reason, could_run_code=False) for name in names)
