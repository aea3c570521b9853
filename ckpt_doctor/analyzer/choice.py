"""Which checkpoint a path stands for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ckpt_doctor.analyzer.checks.latest_file import check_latest, read_latest
from ckpt_doctor.analyzer.checks.trainer import check_trainer_folder
from ckpt_doctor.analyzer.consistency import load_checked
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, error, misuse, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.multi_node import join_nodes
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey, survey
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice

_PREFERRED_NAMES = (
    *("model.safetensors", "adapter_model.safetensors", "diffusion_pytorch_model.safetensors"),
    *("pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin"),
)


def choose(paths: list[str], files: FileCache, choice: WeightChoice) -> Checkpoint:
    """Raises `CheckpointError` if there is no checkpoint or no telling which. One with faults is returned."""
    surveys = [survey(path) for path in paths]
    join_nodes(surveys)
    return choose_among(surveys, files, choice)


def choose_among(surveys: list[Survey], files: FileCache, choice: WeightChoice) -> Checkpoint:
    if choice.weights not in ("auto", "master", "module"):
        raise misuse("--weights", f"it is {choice.weights!r}", "give auto, master or module")
    chooser = _Chooser(max(surveys, key=_leads), files, choice)
    checkpoint = chooser.choose()
    for other in surveys:
        if chooser.chosen[checkpoint] not in other.candidates:
            message = f"it holds no further part of the checkpoint in {checkpoint.path}"
            help = "several PATHs must be the nodes' folders of one checkpoint; take others one at a time"
            raise refusal(Code.AMBIGUOUS, other.path, message, help)
    is_deepspeed = any(candidate.layout == "deepspeed" for candidate in chooser.chosen.values())
    if not is_deepspeed and (choice.tag or choice.weights == "master"):
        flag = "--tag" if choice.tag else "--weights master"
        message = f"{flag} needs DeepSpeed's shards, and none are here"
        raise refusal(Code.NO_WEIGHTS, checkpoint.path, message, "leave it out")
    return checkpoint


def _leads(found: Survey) -> int:
    """How many checkpoints have their first node here."""
    return sum(candidate.folders[0] in found.folders for candidate in found.candidates if candidate.folders)


def nothing_to_examine(path: str) -> Finding:
    return error(Code.NOT_A_CHECKPOINT, path, "there is no checkpoint in this folder", "check the path")


class _Chooser:
    def __init__(self, found: Survey, files: FileCache, choice: WeightChoice) -> None:
        self._survey, self._files, self._choice = found, files, choice
        self.chosen: dict[Checkpoint, Candidate] = {}

    def choose(self) -> Checkpoint:
        found = self._survey
        if found.file is not None or found.folder is None:
            return self._from_shards(found.candidates[0])
        checkpoint = self._in_folder(found.folder)
        if checkpoint is None and found.candidates:
            help = Help("see what it holds, and give one file", command("scan", found.path))
            raise refusal(Code.NO_WEIGHTS, found.path, "this folder holds training state, but no weights", help)
        if checkpoint is None:
            raise CheckpointError(nothing_to_examine(found.path))
        return checkpoint

    @cached_property
    def _by_folder(self) -> dict[str, list[Candidate]]:
        grouped: dict[str, list[Candidate]] = {}
        for candidate in self._survey.candidates:
            for folder in candidate.folders:
                grouped.setdefault(folder.identity, []).append(candidate)
        return grouped

    def _directly_in(self, folder: Folder) -> list[Candidate]:
        return [c for c in self._by_folder.get(folder.identity, ()) if not c.is_training_state]

    def _subfolders(self, folder: Folder) -> Iterator[Folder]:
        """Those with weights somewhere below."""
        for child in folder.folders.values():
            if child in self._survey.folders and (self._directly_in(child) or any(self._subfolders(child))):
                yield child

    def _load(self, candidate: Candidate) -> Checkpoint:
        checkpoint = load_checked(candidate, self._files, self._choice)
        self.chosen[checkpoint] = candidate
        return checkpoint

    def _in_folder(self, folder: Folder) -> Checkpoint | None:
        own = self._directly_in(folder)
        if sharded := [candidate for candidate in own if candidate.layout not in ("file", "hub-shards")]:
            _require_one(folder, [next(iter(each.sources.values())).path for each in sharded])
            return self._from_shards(sharded[0])
        subfolders = list(self._subfolders(folder))
        tags = {c.name: each for c in subfolders for each in self._directly_in(c) if each.layout == "deepspeed"}
        if tags:
            return self._from_tags(folder, tags)
        # --tag and --weights master ask for shards, which a run's final model has none of.
        if subfolders and (self._choice.tag or self._choice.weights == "master"):
            return self._among(folder, [], subfolders)
        if model := self._model_file(folder):
            _mention_subfolders(model, subfolders)
            return model
        loaded = [self._load(candidate) for candidate in own]
        return self._among(folder, [each for each in loaded if _may_hold_weights(each, self.chosen[each])], subfolders)

    def _among(self, folder: Folder, loose: list[Checkpoint], subfolders: list[Folder]) -> Checkpoint | None:
        """A folder with no model of its own: a run, or one that holds one file or subfolder of weights."""
        # A plain pickle beside a run's checkpoints is a label encoder, a vocabulary or the like.
        if all(each.kind == "pickle" for each in loose) and (series := _newest_first(subfolders)):
            return self._newest_complete(series)
        if loose and not subfolders and all(each.kind == "llama-slices" for each in loose):
            return loose[0]
        _require_one(folder, [each.path for each in loose] + [child.path for child in subfolders])
        if loose:
            loose[0].model_folders = loose[0].model_folders or [folder]
            return loose[0]
        return self._in_folder(subfolders[0]) if subfolders else None

    def _from_shards(self, candidate: Candidate) -> Checkpoint:
        tag = self._choice.tag
        if candidate.layout == "deepspeed" and tag not in (None, "latest", candidate.folders[0].name):
            message = f"the path is the tag {candidate.folders[0].name}, but --tag asks for {tag}"
            raise refusal(Code.AMBIGUOUS, candidate.path, message, "give the folder above it, or leave out --tag")
        return self._load(candidate)

    def _from_tags(self, folder: Folder, tags: dict[str, Candidate]) -> Checkpoint:
        asked = None if self._choice.tag == "latest" else self._choice.tag
        tag = asked.rstrip("/") if asked else read_latest(folder)
        if asked and tag not in tags:
            help = f"the tags are {listed(tags, 12)}"
            raise refusal(Code.MISSING_FILE, folder.join(asked), "there is no such tag", help)
        if tag is not None and tag not in tags:
            raise CheckpointError(next(check_latest(folder, list(tags))))
        if tag is None:
            if len({name.rstrip("0123456789") for name in tags}) > 1:
                _require_one(folder, [candidate.path for candidate in tags.values()])
            checkpoint = self._newest_complete([folder.folders[name] for name in reversed(tags)])
            checkpoint.findings += check_latest(folder, list(tags))
        else:
            checkpoint = self._load(tags[tag])
        # ZeRO-3's only 16-bit copy is the gathered file beside the tags, and it belongs to the latest one.
        lacks_copy = checkpoint.kind == "deepspeed-zero3" and checkpoint.undecided and not checkpoint.faults
        if lacks_copy and not self._choice.key and not asked and (gathered := self._model_file(folder)):
            gathered.remarks.append(f"this is the 16-bit copy in {gathered.path}, not the fp32 masters")
            return gathered
        return checkpoint

    def _model_file(self, folder: Folder) -> Checkpoint | None:
        """What `from_pretrained` would open."""
        own = self._directly_in(folder)
        for name in _PREFERRED_NAMES:
            forms = [self._load(candidate) for candidate in own if candidate.model_name == name]
            # An index with none of its shards is left from an earlier save.
            forms = [form for form in forms if form.files and form.files[0].format != "shard-index"] or forms
            if not forms:
                continue
            _require_one(folder, [form.files[-1].path for form in forms])
            (model,) = forms
            if others := [candidate.model_name for candidate in own if candidate.model_name != name]:
                model.remarks.append(f"took {name}, as from_pretrained would, and not {listed(others)}")
            if "latest" in folder.files and not any(self._subfolders(folder)):
                model.remarks.append(f"the ZeRO shards are gone, so this is the copy in {name}, not the fp32 masters")
            return model
        return None

    def _newest_complete(self, folders: list[Folder]) -> Checkpoint:
        """Failing that, the newest whose weights are whole; failing that, the newest."""
        passed_over: list[tuple[Folder, Checkpoint | None, Finding]] = []
        for folder in folders:
            checkpoint, flaw = self._with_flaw(folder)
            if checkpoint and not flaw:
                checkpoint.remarks.append(f"took {folder.name}, the newest complete checkpoint")
                checkpoint.remarks += [f"passed over {f.name}: {why.path}: {why.message}" for f, _, why in passed_over]
                return checkpoint
            passed_over.append((folder, checkpoint, flaw or nothing_to_examine(folder.path)))
        for folder, checkpoint, _ in passed_over:
            if checkpoint and not checkpoint.faults:
                checkpoint.remarks.append(f"none is complete; took {folder.name}, the newest with whole weights")
                return checkpoint
        _, newest, flaw = passed_over[0]
        if newest is None:
            raise CheckpointError(flaw)
        return newest

    def _with_flaw(self, folder: Folder) -> tuple[Checkpoint | None, Finding | None]:
        try:
            checkpoint = self._in_folder(folder)
        except CheckpointError as failure:
            if failure.finding.code == Code.AMBIGUOUS:
                raise
            return None, failure.finding
        findings = [*(checkpoint.faults if checkpoint else ()), *check_trainer_folder(folder, self._files)]
        flaws = (f for f in findings if f.severity is Severity.ERROR or f.code == Code.UNFINISHED_SAVE)
        return checkpoint, next(flaws, None)


def _require_one(folder: Folder, paths: list[str]) -> None:
    if len(paths) > 1:
        inside = [path.removeprefix(folder.join("")) for path in paths]
        message = f"it holds {len(paths)} separate checkpoints: {listed(inside, 12)}"
        raise refusal(Code.AMBIGUOUS, folder.path, message, f"give the one you want as the path, such as {paths[-1]}")


def _newest_first(folders: list[Folder]) -> list[Folder]:
    """Empty unless they are one series, such as checkpoint-500 and checkpoint-1000."""
    steps = {folder: match for folder in folders if (match := names.STEP_FOLDER.fullmatch(folder.name))}
    if len(steps) < len(folders) or len({match["stem"] for match in steps.values()}) > 1:
        return []
    return sorted(steps, key=lambda folder: (-int(steps[folder]["step"]), folder.name.startswith("tmp-")))


def _mention_subfolders(model: Checkpoint, subfolders: list[Folder]) -> None:
    """The weights below a model: its run's checkpoints, or further parts such as a head or a second adapter."""
    steps = [child for child in subfolders if names.STEP_FOLDER.fullmatch(child.name)]
    if others := [f"{child.name}/" for child in subfolders if child not in steps]:
        model.remarks.append(f"the weights in {listed(others)} were not taken; give each as the path")
    if steps:
        model.remarks.append(f"took the run's final model, {model.path}")
    if steps and model.faults:
        cure = command("convert", steps[-1].path, "--to", "safetensors")
        model.faults[0] = replace(model.faults[0], help=Help("take the run's last checkpoint", cure))


def _may_hold_weights(checkpoint: Checkpoint, candidate: Candidate) -> bool:
    if checkpoint.faults:
        return not (candidate.is_guess and checkpoint.kind in ("unknown", "pickle"))
    return not (checkpoint.undecided and checkpoint.undecided.code == Code.NO_WEIGHTS)
