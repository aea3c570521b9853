"""Goes through all that lies under a scan's paths, and hands on each file that the examination has not read."""

from collections import defaultdict

from ckpt_doctor.analyzer.coverage.inspection import Inspector, why_harmless
from ckpt_doctor.analyzer.coverage.ledger import EXCLUDED, PLAIN_ARRAY, Coverage
from ckpt_doctor.analyzer.examination import Examination
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.parallel import REQUESTS_AT_ONCE, in_threads
from ckpt_doctor.loaders.discovery import names, tooling
from ckpt_doctor.loaders.discovery.datasets import is_bulk, is_data
from ckpt_doctor.loaders.discovery.exclusions import Exclusions
from ckpt_doctor.loaders.discovery.survey import Survey
from ckpt_doctor.loaders.formats.containers.arrays import end_of_plain_array
from ckpt_doctor.loaders.formats.containers.folder import ArchiveFolder
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE

_ENVIRONMENT = "a Python environment, which only --strict reads"
_CACHE = "a tool's cache, which only --strict reads"
_BY_NAME = "a dataset's file by its name, and remote, so only --strict reads it"


def cover(found: Examination, files: FileCache, excluded: Exclusions, *, strict: bool) -> Coverage:
    """Account for every file: it was examined, is judged for risk here, or is listed with a reason."""
    coverage = Coverage(strict)
    seen: set[str] = set()
    examined = {file.path: file for file in found.files}
    for survey in found.surveys:
        inspector = Inspector(coverage, files, excluded, survey.path, examined)
        if survey.file is not None and excluded.has_file(survey.file.path, survey.path):
            coverage.pass_over(survey.file.path, EXCLUDED)
        elif survey.file is not None:
            inspector.inspect_examined(survey.file.path)
        else:
            _Walk(survey, coverage, inspector, excluded, seen).run()
    return coverage


class _Walk:
    def __init__(
        self, survey: Survey, coverage: Coverage, inspector: Inspector, excluded: Exclusions, seen: set[str]
    ) -> None:
        self._survey, self._coverage, self._inspector, self._excluded = survey, coverage, inspector, excluded
        self._seen, self._surveyed = seen, set(survey.folders)
        self._surveyed_identities = {folder.identity for folder in survey.folders}
        self._reported = {finding.path for finding in survey.findings if finding.is_about_access}

    def run(self) -> None:
        assert self._survey.folder is not None
        pending = [self._survey.folder]
        while pending:
            folder = pending.pop()
            is_alias = folder not in self._surveyed and folder.identity in self._surveyed_identities
            if folder.identity in self._seen or is_alias:
                continue
            try:
                if reason := self._reason_to_pass_over(folder):
                    self._coverage.pass_over(folder.path, reason)
                    continue  # It is not seen: it may be a link to a folder that is not passed over.
                self._seen.add(folder.identity)
                pending += reversed(self._folders_to_enter(folder))
            except CheckpointError as failure:
                if folder.path not in self._reported:
                    self._coverage.not_examined(folder.path, failure.finding.message, failure.finding.help)
                continue
            self._take_files(folder)

    def _reason_to_pass_over(self, folder: Folder) -> str | None:
        if folder is self._survey.folder:
            return None
        if self._excluded.has_folder(folder.path, self._survey.path):
            return EXCLUDED
        if isinstance(folder, ArchiveFolder):
            return None
        if folder.name == tooling.GIT:
            return "git's own folder"
        if self._coverage.is_strict:
            return None
        if folder.name in tooling.CACHES:
            return _CACHE
        return _ENVIRONMENT if tooling.is_conda_environment(folder) else None

    def _folders_to_enter(self, folder: Folder) -> list[Folder]:
        inside = folder.folders
        if self._coverage.is_strict or isinstance(folder, ArchiveFolder) or not tooling.is_virtual_environment(folder):
            return list(inside.values())
        self._coverage.pass_over(folder.path, _ENVIRONMENT)
        return [child for name, child in inside.items() if name not in tooling.ENVIRONMENT_FOLDERS]

    def _take_files(self, folder: Folder) -> None:
        harmless: dict[str, list[str]] = defaultdict(list)
        wanted = self._not_yet_accounted_for(folder)
        is_remote = bool(wanted) and folder.files[wanted[0]].is_remote
        if is_remote and not self._coverage.is_strict:
            by_name = {name: None for name in wanted if is_data(name) and is_bulk(folder, name)}
            harmless[_BY_NAME], wanted = list(by_name), [name for name in wanted if name not in by_name]
            if by_name:
                self._coverage.unread.append(folder.path)

        def head_of(name: str) -> bytes | CheckpointError:
            try:
                return folder.head(name, HEAD_SIZE)
            except CheckpointError as failure:
                return failure

        heads = in_threads(head_of, wanted, REQUESTS_AT_ONCE) if is_remote else map(head_of, wanted)
        for name, head in zip(wanted, heads, strict=True):
            reason = why_harmless(name, head) if isinstance(head, bytes) else None
            if reason := reason or self._look_closer(folder, name, head):
                harmless[reason].append(name)
        harmless["a pipe or a device"] = list(folder.special_files)
        self._coverage.count(folder.path, harmless)

    def _not_yet_accounted_for(self, folder: Folder) -> list[str]:
        """The names of the files that are neither excluded nor examined. Those that are, are dealt with here."""
        prefix, examined, rest = folder.join(""), self._inspector.examined, []
        has_exclusions = bool(self._excluded)
        for name in folder.files:
            if has_exclusions and self._excluded.has_file(prefix + name, self._survey.path):
                self._coverage.pass_over(prefix + name, EXCLUDED)
            elif prefix + name in examined:
                self._inspector.inspect_examined(prefix + name)
            else:
                rest.append(name)
        return rest

    def _look_closer(self, folder: Folder, name: str, head: bytes | CheckpointError) -> str | None:
        if isinstance(head, CheckpointError):
            return self._inspector.could_not_read(folder.join(name), head.finding)
        if (end := end_of_plain_array(head)) and end == folder.files[name].size:
            return PLAIN_ARRAY
        is_backup = names.is_ignored_file(name) or bool(names.UNFINISHED.fullmatch(name))
        is_aside = is_backup or folder not in self._surveyed
        return self._inspector.inspect(folder.files[name], head, is_aside=is_aside, is_bulk=is_bulk(folder, name))
