"""Everything that a scan finds under some paths, but for the verdicts on pickles."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ckpt_doctor.analyzer.checks.damage import Damage, with_damage
from ckpt_doctor.analyzer.checks.devices import check_devices
from ckpt_doctor.analyzer.checks.format_entry import check_format_entry
from ckpt_doctor.analyzer.checks.latest_file import check_latest
from ckpt_doctor.analyzer.checks.megatron_tracker import check_trackers
from ckpt_doctor.analyzer.checks.secrets import check_secrets
from ckpt_doctor.analyzer.checks.zip_headers import check_zip_headers
from ckpt_doctor.analyzer.choice import nothing_to_examine
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, UsageError, error, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.parallel import Progress
from ckpt_doctor.frameworks.divergence import sample_values
from ckpt_doctor.frameworks.libraries.confirmation import confirmed
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.loop import Save
from ckpt_doctor.frameworks.loops.registry import find_saves
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.exclusions import NONE, Exclusions
from ckpt_doctor.loaders.discovery.multi_node import join_nodes
from ckpt_doctor.loaders.discovery.registry import HUB_SHARDS, SINGLE_FILE
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey, survey
from ckpt_doctor.loaders.discovery.tags import tags_in
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.loading import load_checked, load_files
from ckpt_doctor.loaders.layouts.weights import Reason

if TYPE_CHECKING:
    from ckpt_doctor.frameworks.libraries.library import Model


@dataclass(frozen=True)
class Examination:
    """All that was found under the paths, before anything is judged for risk."""

    surveys: list[Survey]
    checkpoints: list[Checkpoint]
    """Those that hold weights, or would if they were whole."""
    files: list[File]
    findings: list[Finding]
    models: list["Model"]
    saves: list[Save]
    sampled: set[str]
    """The paths of the checkpoints of which some values were read."""


class _Outcome(NamedTuple):
    """What one candidate turned out to be."""

    files: list[File]
    checkpoint: Checkpoint | None = None
    findings: Sequence[Finding] = ()
    state: Checkpoint | None = None
    """In place of `checkpoint`, if it holds no weights."""


def examine(
    paths: list[str],
    files: FileCache,
    *,
    deep: bool = False,
    progress: Progress | None = None,
    excluded: Exclusions = NONE,
) -> Examination:
    """Load and check all that lies under the paths. A path that cannot be reached becomes a finding."""
    surveys, findings = _survey_all(paths, excluded)
    candidates = list(dict.fromkeys(candidate for each in surveys for candidate in each.candidates))
    files.load_all(source for each in candidates if each.layout is SINGLE_FILE for source in each.sources.values())
    loaded = {candidate: _load(candidate, candidates, files, deep) for candidate in candidates}
    findings += [finding for each in loaded.values() for finding in each.findings]

    by_path: dict[str, File] = {}
    for each in surveys:
        inside = [file for candidate in each.candidates for file in _asked_for(each, loaded[candidate].files)]
        by_path |= {file.path: file for file in inside}
        about_folders = [*each.findings, *_check_folders(each)]
        findings += about_folders if inside or about_folders else [nothing_to_examine(each.path)]
    examined, checkpoints = list(by_path.values()), _distinct_checkpoints(loaded)

    for file in examined:
        findings += [*file.findings, *check_format_entry(file), *check_devices(file)]
    findings += check_secrets(*examined)
    states = [each.state for each in loaded.values() if each.state]
    whole = Loaded("", None, checkpoints, states, examined, findings, files)
    damage = [found for file in whole.files for found in check_zip_headers(file)]
    if not deep:
        return _asking_frameworks(surveys, _with_damage(whole, damage), None)
    from ckpt_doctor.analyzer.checks.deep import check_deeply  # It brings numpy.

    found = check_deeply(whole, progress)
    return _asking_frameworks(surveys, _with_damage(whole, damage + found.damage), found.finite)


def _with_damage(whole: Loaded, damage: list[Damage]) -> Loaded:
    """Add the damage that lies in the data of the files."""
    checkpoints = [with_damage(checkpoint, damage) for checkpoint in whole.checkpoints]
    return replace(whole, checkpoints=checkpoints, findings=[*whole.findings, *(each.finding for each in damage)])


def _asking_frameworks(surveys: list[Survey], whole: Loaded, finite: Set[Storage] | None) -> Examination:
    """Add whether the values have diverged, whether each model loads, and whether each save resumes."""
    folders = list({folder.path: folder for each in surveys for folder in _leading_folders(each)}.values())
    sampled = sample_values(whole, finite)
    models = _models_in(folders, whole)
    findings = [*whole.findings, *sampled.findings, *(finding for model in models for finding in model.findings)]
    saves = find_saves(folders, replace(whole, findings=findings), sampled.paths)
    findings += [finding for save in saves for finding in save.resume.findings]
    checkpoints, files = list(whole.checkpoints), list(whole.files)
    return Examination(surveys, checkpoints, files, list(dict.fromkeys(findings)), models, saves, sampled.paths)


def _models_in(folders: list[Folder], whole: Loaded) -> list["Model"]:
    """Every library knows its models by a JSON file, so without one their checks need not be imported."""
    if not any(name.endswith(".json") for folder in folders for name in folder.files):
        return []
    from ckpt_doctor.frameworks.libraries.registry import find_models

    return find_models(folders, whole)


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
    """The files to list. One rank's file is checked with its whole set, but only it is listed."""
    if found.file is None or found.file.name.endswith(".json"):
        return members
    return [file for file in members if file.path == found.file.path] or members


def _survey_all(paths: list[str], excluded: Exclusions) -> tuple[list[Survey], list[Finding]]:
    """The surveys with their nodes joined, and why the other paths have none."""
    surveys, findings = [], []
    for path in dict.fromkeys(paths):
        try:
            surveys.append(survey(path, excluded))
        except UsageError:
            raise
        except CheckpointError as failure:
            findings.append(failure.finding)
    join_nodes(surveys)
    return surveys, findings


def _load(candidate: Candidate, candidates: list[Candidate], files: FileCache, deep: bool) -> _Outcome:
    if candidate.layout is SINGLE_FILE or not candidate.layout.holds_weights:
        members = load_files(candidate, files)
        if candidate.is_training_state or not members or members[0].format == FileFormat.UNKNOWN:
            return _Outcome(members)
    checkpoint = confirmed(load_checked(candidate, files, WeightChoice(is_metadata_only=not deep)))
    members = list(checkpoint.files)
    if _is_spare_index(candidate, checkpoint, candidates):
        message = "none of its shards is here, but the folder has the model in another form"
        help = "nothing needs it unless that form is asked for: delete it, or download its shards"
        return _Outcome(members, findings=[warning(Code.MISSING_FILE, members[0].path, message, help)])
    holds_none = candidate.is_training_state or checkpoint.lacks_weights(Reason.NONE)
    findings = [*checkpoint.faults, *checkpoint.findings]
    if holds_none:
        return _Outcome(members, findings=findings, state=checkpoint)
    return _Outcome(members, checkpoint, findings)


def _distinct_checkpoints(loaded: dict[Candidate, _Outcome]) -> list[Checkpoint]:
    """A file that two of the paths lead to counts once."""
    distinct: dict[object, Checkpoint] = {}
    for candidate, (_, checkpoint, _, _) in loaded.items():
        if checkpoint is not None:
            distinct.setdefault(checkpoint.path if candidate.layout is SINGLE_FILE else candidate, checkpoint)
    return list(distinct.values())


def _is_spare_index(candidate: Candidate, checkpoint: Checkpoint, candidates: Iterable[Candidate]) -> bool:
    """Whether it is an index without shards, beside the same model in safetensors.

    Downloading only *.json and *.safetensors of a repository leaves the index of its .bin shards.
    """
    is_alone = candidate.layout is HUB_SHARDS and len(candidate.sources) == 1
    if not is_alone or checkpoint.files[0].format != FileFormat.SHARD_INDEX or checkpoint.files[0].errors:
        return False
    return any(
        other.folders == candidate.folders
        and other.model_name != candidate.model_name
        and names.MODEL_FILE.fullmatch(other.model_name)
        and other.model_name.endswith(".safetensors")
        and other.model_name.startswith("adapter") == candidate.model_name.startswith("adapter")
        and not other.is_lone_index
        for other in candidates
    )


def _leading_folders(found: Survey) -> Iterator[Folder]:
    """The surveyed folders, but for those of further nodes: only rank 0's has `latest`, the config and the state."""
    further = {folder for candidate in found.candidates for folder in candidate.folders[1:]}
    for folder in found.folders:
        if folder not in further and further.isdisjoint(folder.folders.values()):
            yield folder


def _check_folders(found: Survey) -> Iterator[Finding]:
    """Find a `latest` that leads nowhere, and a model that lies there both whole and in shards."""
    for folder in _leading_folders(found):
        yield from check_latest(folder, list(tags_in(folder)))
        yield from check_trackers(folder)
    for candidate in found.candidates:
        if candidate.layout is HUB_SHARDS and names.MODEL_FILE.fullmatch(name := candidate.model_name):
            single = candidate.folders[0].files.get(name)
            if single and name not in candidate.sources:
                message = "it lies beside shards or an index of the same name, and from_pretrained takes it silently"
                yield error(Code.MIXED_SHARDS, single.path, message, "move the older of the two forms away")
