"""Which checkpoint a path stands for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckpt_doctor.analyzer.checks.latest_file import check_latest
from ckpt_doctor.analyzer.checks.megatron_tracker import check_trackers
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error, misuse, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.libraries.confirmation import confirmed
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.registry import loop_of
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.megatron import iterations_in, read_trackers
from ckpt_doctor.loaders.discovery.multi_node import join_nodes
from ckpt_doctor.loaders.discovery.registry import UNIVERSAL
from ckpt_doctor.loaders.discovery.steps import series, step_name, subfolders_of
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey, survey
from ckpt_doctor.loaders.discovery.tags import LATEST, LATEST_UNIVERSAL, read_latest
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import FileFormat
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.loading import load_checked
from ckpt_doctor.loaders.layouts.weights import Reason


def choose(paths: list[str], files: FileCache, choice: WeightChoice) -> Checkpoint:
    """Raises `CheckpointError` if there is no checkpoint or no telling which. One with faults is returned."""
    surveys = [survey(path) for path in paths]
    join_nodes(surveys)
    return choose_among(surveys, files, choice)


def choose_among(surveys: list[Survey], files: FileCache, choice: WeightChoice) -> Checkpoint:
    """As `choose`, for paths that have been surveyed and joined."""
    if choice.weights not in ("auto", "master", "module"):
        raise misuse("--weights", f"it is {choice.weights!r}", "give auto, master or module")
    chooser = _Chooser(max(surveys, key=_count_first_nodes), files, choice)
    checkpoint, candidate = chooser.choose()
    for other in surveys:
        if candidate not in other.candidates:
            message = f"it holds no further part of the checkpoint in {checkpoint.path}"
            help = "several PATHs must be the nodes' folders of one checkpoint; take others one at a time"
            raise refusal(Code.AMBIGUOUS, other.path, message, help)
    if not chooser.met_tags and (choice.tag or choice.weights == "master"):
        flag = "--tag" if choice.tag else "--weights master"
        message = f"{flag} needs DeepSpeed's shards, and none are here"
        raise refusal(Code.NO_WEIGHTS, checkpoint.path, message, "leave it out")
    return checkpoint


def nothing_to_examine(path: str) -> Finding:
    help = "check the path; for a checkpoint inside an archive, give the archive"
    return error(Code.NOT_A_CHECKPOINT, path, "there is no checkpoint in this folder", help)


def _count_first_nodes(found: Survey) -> int:
    """How many checkpoints have rank 0's folder under this path. The path with the most has `latest` and the config."""
    return sum(candidate.folders[0] in found.folders for candidate in found.candidates if candidate.folders)


class _Chosen(NamedTuple):
    checkpoint: Checkpoint
    candidate: Candidate

    def remarking(self, *remarks: str) -> "_Chosen":
        return self._replace(checkpoint=self.checkpoint.adding(remarks=remarks))


class _Chooser:
    def __init__(self, found: Survey, files: FileCache, choice: WeightChoice) -> None:
        self._survey, self._files, self._choice = found, files, choice
        self._surveyed = set(found.folders)
        self._unreadable = {finding.path: finding for finding in found.findings if finding.is_about_access}
        self._by_folder: dict[str, list[Candidate]] = {}
        for candidate in found.candidates:
            for folder in candidate.folders:
                self._by_folder.setdefault(folder.identity, []).append(candidate)
        self.met_tags = False

    def choose(self) -> _Chosen:
        found = self._survey
        if found.file is not None or found.folder is None:
            return self._from_shards(found.candidates[0])
        if chosen := self._in_folder(found.folder):
            return chosen
        if not all(candidate.is_guess for candidate in found.candidates):
            help = Help("see what it holds, and give one file", command("scan", found.path))
            raise refusal(Code.NO_WEIGHTS, found.path, "this folder holds training state, but no weights", help)
        raise CheckpointError(next(iter(self._unreadable.values()), nothing_to_examine(found.path)))

    def _directly_in(self, folder: Folder) -> list[Candidate]:
        return [each for each in self._by_folder.get(folder.identity, ()) if not each.is_training_state]

    def _subfolders(self, folder: Folder) -> Iterator[Folder]:
        """Those with weights somewhere below. A save that cannot be listed counts, or an older one would be taken."""
        for child in subfolders_of(folder).values():
            if child.path in self._unreadable:
                if step_name(child.name):
                    yield child
            elif child in self._surveyed and (self._directly_in(child) or any(self._subfolders(child))):
                yield child

    def _load(self, candidate: Candidate) -> _Chosen:
        self.met_tags |= candidate.layout.has_tags
        checkpoint = load_checked(candidate, self._files, self._choice)
        return _Chosen(checkpoint if self._choice.is_config_given else confirmed(checkpoint), candidate)

    def _in_folder(self, folder: Folder) -> _Chosen | None:
        """Shards in it come first, then its tags, then the model that `from_pretrained` opens, then the rest."""
        if folder.path in self._unreadable:
            raise CheckpointError(self._unreadable[folder.path])
        own = self._directly_in(folder)
        if sharded := [candidate for candidate in own if candidate.layout.has_ranks]:
            _require_one(folder, [next(iter(each.sources.values())).path for each in sharded])
            return self._from_shards(sharded[0])
        subfolders = list(self._subfolders(folder))
        tags = {child.name: each for child in subfolders for each in self._directly_in(child) if each.layout.has_tags}
        if tags:
            return self._from_tags(folder, tags, subfolders)
        if iteration := self._tracked_iteration(folder):
            return iteration
        # --tag and --weights master ask for shards, which a run's final model has none of.
        if subfolders and (self._choice.tag or self._choice.weights == "master"):
            return self._among(folder, [], subfolders)
        if model := self._model_file(folder):
            return _mentioning_subfolders(model, subfolders)
        return self._among(folder, list(filter(_may_hold_weights, map(self._load, own))), subfolders)

    def _among(self, folder: Folder, loose: list[_Chosen], subfolders: list[Folder]) -> _Chosen | None:
        """Choose in a folder with no model of its own: a run, or one that holds one file or subfolder of weights."""
        kinds = {each.checkpoint.kind for each in loose}
        # A plain pickle beside a run's checkpoints is a label encoder, a vocabulary or the like.
        if kinds <= {"pickle"} and (saves := series(subfolders)):
            return self._newest_complete(saves)
        _require_one(folder, [each.checkpoint.path for each in loose] + [child.path for child in subfolders])
        if loose:
            checkpoint, candidate = loose[0]
            return _Chosen(replace(checkpoint, model_folders=checkpoint.model_folders or [folder]), candidate)
        return self._in_folder(subfolders[0]) if subfolders else None

    def _from_shards(self, candidate: Candidate) -> _Chosen:
        tag = self._choice.tag
        if candidate.layout.has_tags and tag not in (None, LATEST, candidate.folders[0].name):
            message = f"the path is the tag {candidate.folders[0].name}, but --tag asks for {tag}"
            raise refusal(Code.AMBIGUOUS, candidate.path, message, "give the folder above it, or leave out --tag")
        return self._load(candidate)

    def _from_tags(self, folder: Folder, tags: dict[str, Candidate], subfolders: list[Folder]) -> _Chosen:
        if self._choice.tag and self._choice.tag != LATEST:
            return self._named_tag(folder, tags, self._choice.tag.rstrip("/"))
        if not self._choice.tag:
            _require_one_model(folder, tags)
        chosen = self._latest_tag(folder, tags, subfolders)
        # ZeRO-3's only 16-bit copy is the gathered file beside the tags, and it belongs to the latest one.
        lacks_copy = chosen.checkpoint.is_gathered_beside and chosen.checkpoint.lacks_weights(*Reason)
        if lacks_copy and not self._choice.key and (gathered := self._model_file(folder)):
            return gathered.remarking(f"this is the 16-bit copy in {gathered.checkpoint.path}, not the fp32 masters")
        return chosen

    def _named_tag(self, folder: Folder, tags: dict[str, Candidate], tag: str) -> _Chosen:
        if tag in tags:
            return self._load(tags[tag])
        if folder.join(tag) in self._unreadable:
            raise CheckpointError(self._unreadable[folder.join(tag)])
        raise refusal(Code.MISSING_FILE, folder.join(tag), "there is no such tag", f"the tags are {listed(tags, 12)}")

    def _latest_tag(self, folder: Folder, tags: dict[str, Candidate], subfolders: list[Folder]) -> _Chosen:
        """The tag that `latest` names or, without that file, the newest complete one."""
        latest = read_latest(folder)
        if all(each.layout is UNIVERSAL for each in tags.values()):
            return self._universal_tag(folder, tags)
        if latest is None:
            tags = {name: each for name, each in tags.items() if each.layout is not UNIVERSAL}
            if len(set(map(_series_of, tags))) > 1:
                _require_one(folder, [candidate.path for candidate in tags.values()])
            saves = [child for child in subfolders if child.name in tags or child.path in self._unreadable]
            checkpoint, candidate = self._newest_complete(saves)
            return _Chosen(checkpoint.adding(findings=check_latest(folder, list(tags))), candidate)
        if latest.meant not in tags and folder.join(latest.meant) not in self._unreadable:
            raise CheckpointError(next(check_latest(folder, list(tags))))
        chosen = self._named_tag(folder, tags, latest.meant)
        if others := [name for name in tags if _series_of(name) != _series_of(latest.meant)]:
            return chosen.remarking(
                f"took {latest.meant}, which latest names, and not {listed(others)}; --tag chooses another"
            )
        return chosen

    def _universal_tag(self, folder: Folder, tags: dict[str, Candidate]) -> _Chosen:
        """The universal checkpoint that `latest_universal` names or, without that file, the only one."""
        latest = read_latest(folder, LATEST_UNIVERSAL)
        if latest and latest.meant in tags:
            return self._load(tags[latest.meant])
        _require_one(folder, [each.path for each in tags.values()])
        ((name, only),) = tags.items()
        return self._load(only).remarking(f"took {name}, the only universal checkpoint here")

    def _tracked_iteration(self, folder: Folder) -> _Chosen | None:
        """The iteration that Megatron would load. None if the folder has none, as in a run of verl."""
        if problem := next(check_trackers(folder), None):
            raise refusal(problem.code, problem.path, problem.message, problem.help)
        iterations = iterations_in(folder)
        if not iterations or not (trackers := read_trackers(folder)):
            return None
        *_, (tracker, name) = trackers.items()
        chosen = self._in_folder(subfolders_of(folder)[name])
        if chosen is None:
            message = f"{tracker} names it, but it holds no weights"
            raise refusal(
                Code.MISSING_FILE, folder.join(name), message, f"give {folder.join(iterations[-1])} as the path"
            )
        return chosen.remarking(f"took {name}, which {tracker} names") if len(iterations) > 1 else chosen

    def _model_file(self, folder: Folder) -> _Chosen | None:
        """The weights that `from_pretrained` would open."""
        own = self._directly_in(folder)
        name = next((name for name in names.MODEL_FILES if any(each.model_name == name for each in own)), None)
        if name is None:
            return None
        forms = [self._load(candidate) for candidate in own if candidate.model_name == name]
        # An index with none of its shards is left from an earlier save.
        forms = [form for form in forms if form.checkpoint.files[0].format != FileFormat.SHARD_INDEX] or forms
        _require_one(folder, [form.checkpoint.files[-1].path for form in forms])
        (model,) = forms
        if others := [candidate.model_name for candidate in own if candidate.model_name != name]:
            model = model.remarking(f"took {name}, as from_pretrained would, and not {listed(others)}")
        if LATEST in folder.files and not any(self._subfolders(folder)):
            model = model.remarking(f"the ZeRO shards are gone, so this is the copy in {name}, not the fp32 masters")
        return model

    def _newest_complete(self, saves: list[Folder]) -> _Chosen:
        """The newest complete save, else the newest with whole weights, else the newest. `saves` has that last."""
        passed_over: list[tuple[Folder, _Chosen | None, Finding]] = []
        for folder in reversed(saves):
            chosen, flaw = self._with_flaw(folder)
            if chosen and not flaw:
                reasons = (f"passed over {each.name}: {why.path}: {why.message}" for each, _, why in passed_over)
                return chosen.remarking(f"took {folder.name}, the newest complete checkpoint", *reasons)
            passed_over.append((folder, chosen, flaw or nothing_to_examine(folder.path)))
        for folder, chosen, _ in passed_over:
            if chosen and not chosen.checkpoint.faults:
                return chosen.remarking(f"none is complete; took {folder.name}, the newest with whole weights")
        _, newest, flaw = passed_over[0]
        if newest is None:
            raise CheckpointError(flaw)
        return newest

    def _with_flaw(self, folder: Folder) -> tuple[_Chosen | None, Finding | None]:
        """A save's checkpoint, and why the save is not complete. Raises where that cannot be told."""
        try:
            chosen = self._in_folder(folder)
        except CheckpointError as failure:
            if failure.finding.code == Code.AMBIGUOUS or failure.finding.is_about_access:
                raise
            return None, failure.finding
        faults = chosen.checkpoint.faults if chosen else []
        if faults and all(fault.is_about_access for fault in faults):
            raise CheckpointError(faults[0])
        found = [chosen.checkpoint] if chosen else []
        loaded = Loaded(folder.path, folder, found, [], found[0].files if found else [], faults, self._files)
        loop = loop_of(folder)
        resume = loop.examine(loaded) if loop else None
        findings = [*faults, *(resume.findings if resume else ())]
        return chosen, next((finding for finding in findings if finding.spoils_save), None)


def _series_of(tag: str) -> str:
    """Equal for the tags of one model at different steps."""
    return tag.rstrip("0123456789")


def _require_one(folder: Folder, paths: list[str]) -> None:
    if len(paths) > 1:
        inside = [path.removeprefix(folder.join("")) for path in paths]
        message = f"it holds {len(paths)} separate checkpoints: {listed(inside, 12)}"
        raise refusal(Code.AMBIGUOUS, folder.path, message, f"give the one you want as the path, such as {paths[-1]}")


def _require_one_model(folder: Folder, tags: dict[str, Candidate]) -> None:
    """Refuse accelerate's save of several models. Each is a tag, and `latest` merely names the last one written."""
    models = [name for name in tags if names.MODEL_TAG.fullmatch(name)]
    if len(models) > 1 and "pytorch_model" in models:
        message = f"it holds {len(models)} models, in the order in which they were prepared: {listed(models, 12)}"
        help = Help(
            "choose one with --tag, as in", command("convert", folder.path, "--to", "safetensors", "--tag", models[0])
        )
        raise refusal(Code.AMBIGUOUS, folder.path, message, help)


def _mentioning_subfolders(model: _Chosen, subfolders: list[Folder]) -> _Chosen:
    """Name the weights below a model: its run's checkpoints, or further parts such as a head or a second adapter."""
    saves = [child for child in subfolders if step_name(child.name)]
    if others := [f"{child.name}/" for child in subfolders if child not in saves]:
        model = model.remarking(f"the weights in {listed(others)} were not taken; give each as the path")
    if not saves:
        return model
    checkpoint = model.checkpoint.adding(remarks=[f"took the run's final model, {model.checkpoint.path}"])
    if checkpoint.faults and not checkpoint.faults[0].is_about_access:
        first, *rest = checkpoint.faults
        help = Help("take the run's last checkpoint", command("convert", saves[-1].path, "--to", "safetensors"))
        checkpoint = replace(checkpoint, faults=[replace(first, help=help), *rest])
    return model._replace(checkpoint=checkpoint)


def _may_hold_weights(chosen: _Chosen) -> bool:
    checkpoint, candidate = chosen
    if checkpoint.faults:
        return not (candidate.is_guess and checkpoint.kind in ("unknown", "pickle"))
    return not checkpoint.lacks_weights(Reason.NONE)
