"""Everything that a scan finds under some paths, but for the verdicts on pickles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ckpt_doctor.analyzer.checks.latest_file import check_latest
from ckpt_doctor.analyzer.checks.secrets import check_secrets
from ckpt_doctor.analyzer.checks.trainer import check_trainer_folder
from ckpt_doctor.analyzer.checks.zip_headers import check_zip_headers
from ckpt_doctor.analyzer.choice import nothing_to_examine
from ckpt_doctor.analyzer.consistency import load_checked
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, UsageError, error, warning
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.multi_node import join_nodes
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey, survey
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.registry import load_files


@dataclass
class Examination:
    surveys: list[Survey] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def examine(paths: list[str], files: FileCache, *, deep: bool = False, progress: Progress | None = None) -> Examination:
    found = Examination()
    for path in dict.fromkeys(paths):
        try:
            found.surveys.append(survey(path))
        except UsageError:
            raise
        except CheckpointError as failure:
            found.findings.append(failure.finding)
    join_nodes(found.surveys)
    members = _load_candidates(found, files)
    for each in found.surveys:
        inside = [file for candidate in each.candidates for file in _asked_for(each, members[candidate])]
        found.files += inside
        findings = [*each.findings, *_check_folders(each, files)]
        found.findings += findings if inside or findings else [nothing_to_examine(each.path)]
    found.files = list({file.path: file for file in found.files}.values())
    _check_files(found)
    if deep:
        from ckpt_doctor.analyzer.checks.deep import check_deeply

        with_weights = {file for checkpoint in found.checkpoints for file in checkpoint.files}
        state_files = [file for file in found.files if file not in with_weights and file.pickles]
        found.findings += check_deeply(found.files, found.checkpoints, state_files, progress)
    found.findings = list(dict.fromkeys(found.findings))
    return found


def files_at(paths: list[str], files: FileCache) -> list[File]:
    """Only the files, with no check across them. Raises `CheckpointError` for a path that has none."""
    loaded: dict[str, File] = {}
    for each in map(survey, paths):
        inside = [file for candidate in each.candidates for file in _asked_for(each, load_files(candidate, files))]
        if not inside:
            raise CheckpointError(nothing_to_examine(each.path))
        loaded |= {file.path: file for file in inside}
    return list(loaded.values())


def _asked_for(found: Survey, members: list[File]) -> list[File]:
    """One rank's file is checked with its whole set, but only it is listed."""
    if found.file is None or found.file.name.endswith(".json"):
        return members
    return [file for file in members if file.path == found.file.path] or members


def _load_candidates(found: Examination, files: FileCache) -> dict[Candidate, list[File]]:
    candidates = dict.fromkeys(candidate for each in found.surveys for candidate in each.candidates)
    files.load_all(source for c in candidates if c.layout == "file" for source in c.sources.values())
    members: dict[Candidate, list[File]] = {}
    for candidate in candidates:
        if candidate.layout in ("file", "trainer-state"):
            members[candidate] = load_files(candidate, files)
            if candidate.is_training_state or not members[candidate] or members[candidate][0].format == "unknown":
                continue
        checkpoint = load_checked(candidate, files, WeightChoice())
        members[candidate] = checkpoint.files
        if _is_spare_index(candidate, checkpoint, candidates):
            message = "none of its shards is here, but the folder has the model in another form"
            help = "nothing needs it unless that form is asked for: delete it, or download its shards"
            found.findings.append(warning(Code.MISSING_FILE, checkpoint.files[0].path, message, help))
            continue
        found.findings += checkpoint.faults + checkpoint.findings
        holds_none = checkpoint.undecided and checkpoint.undecided.code == Code.NO_WEIGHTS and not checkpoint.faults
        is_listed = any(other.path == checkpoint.path for other in found.checkpoints if candidate.layout == "file")
        if not (holds_none or candidate.is_training_state or is_listed):
            found.checkpoints.append(checkpoint)
    return members


def _is_spare_index(candidate: Candidate, checkpoint: Checkpoint, candidates: Iterable[Candidate]) -> bool:
    """Downloading only *.json and *.safetensors of a repository leaves the index of its .bin shards."""
    is_alone = candidate.layout == "hub-shards" and len(candidate.sources) == 1
    if not is_alone or checkpoint.files[0].format != "shard-index" or checkpoint.files[0].errors:
        return False
    return any(
        other.folders == candidate.folders
        and other.model_name != candidate.model_name
        and names.MODEL_FILE.fullmatch(other.model_name)
        and other.model_name.endswith(".safetensors")
        and other.model_name.startswith("adapter") == candidate.model_name.startswith("adapter")
        and not all(map(names.HUB_INDEX.fullmatch, other.sources))
        for other in candidates
    )


def _check_files(found: Examination) -> None:
    secrets: dict[tuple[int, ...], list[Finding]] = {}
    for file in found.files:
        file.findings += check_zip_headers(file)
        found.findings += file.findings
        if file.pickles:
            pickles = tuple(map(id, file.pickles))
            if pickles not in secrets:
                secrets[pickles] = list(check_secrets(file))
            found.findings += [replace(finding, path=file.path) for finding in secrets[pickles]]


def _check_folders(found: Survey, files: FileCache) -> Iterator[Finding]:
    tags = {folder: c for c in found.candidates if c.layout == "deepspeed" for folder in c.folders}
    for folder in found.folders:
        inside = {name: tags[child] for name, child in folder.folders.items() if child in tags}
        # Of several nodes, only rank 0's has `latest` and Trainer's files.
        if all(tag.folders[0] is folder.folders[name] for name, tag in inside.items()):
            yield from check_latest(folder, list(inside))
            yield from check_trainer_folder(folder, files)
    for candidate in found.candidates:
        if candidate.layout == "hub-shards" and names.MODEL_FILE.fullmatch(name := candidate.model_name):
            single = candidate.folders[0].files.get(name)
            if single and name not in candidate.sources:
                message = "it lies beside shards or an index of the same name, and from_pretrained takes it silently"
                yield error(Code.MIXED_SHARDS, single.path, message, "move the older of the two forms away")
