"""One folder while a library's checks look at it: its weights, its JSON files, and what has been found so far."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.frameworks.loaded import Loaded, LoadedIndex
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.registry import layout_of
from ckpt_doctor.loaders.formats.json_files import read_strict_json
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

RESTORE = "copy or download it again, or take it from another save or the base model"
_NO_OBSTACLE = (Code.SECRET, Code.NON_FINITE, Code.DIVERGED)


class ModelFolder:
    """Checks report here. The model loads if none of them found a fault or had a doubt."""

    def __init__(self, folder: Folder, index: LoadedIndex | None = None) -> None:
        """Without an `index` of what the loaders found, it has only the weights that it is given."""
        self.folder = folder
        self._index = index
        self.weights: Mapping[str, AnyTensor] = {}
        """Empty if there are none that the library could open."""
        self.weights_path = folder.path
        self.convert_path = folder.path
        """The path by which `convert` takes just these weights."""
        self.key = ""
        """Where in their file the weights sit, if not at the top."""
        self.has_weights = False
        """Whether it holds a model in any form, even a damaged or a sharded one."""
        self.findings: list[Finding] = []
        self.loads: bool | None = True

    def give(self, weights: Mapping[str, AnyTensor], path: str) -> None:
        self.weights, self.weights_path, self.has_weights = weights, path, True

    def open_weights(self, weights_files: Sequence[str]) -> None:
        """Take the weights that a library would, given the names that it looks for in order."""
        if self._index is None:
            return
        loaded = self._index.in_folder(self.folder)
        present = list(dict.fromkeys(map(_opened_as, self.folder.files)))
        plain = [name for name in weights_files if name in present]
        variants = [name for name in present if _without_variant(name) in weights_files]
        if plain or variants:
            _take_weights(self, loaded, [*plain, *variants][0])
        elif any(_is_sharded_save(each, self.folder) for each in loaded.checkpoints):
            self.has_weights, self.loads = True, False
        if not plain:
            self.doubt()  # A variant loads only if it is asked for.

    def part(self, folder: Folder) -> "ModelFolder":
        """A subfolder to check by itself, and then to `include`."""
        return ModelFolder(folder, self._index)

    def include(self, part: "ModelFolder") -> None:
        self.findings += part.findings
        self.loads = all_load([self.loads, part.loads])

    def doubt(self) -> None:
        """Record that something could not be checked, or looks odd but may be right."""
        if self.loads:
            self.loads = None

    def report(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.weigh(finding)

    def weigh(self, finding: Finding) -> None:
        """Let a finding count, without reporting it again."""
        if finding.is_about_access or finding.code == Code.MIXED_SHARDS:
            self.doubt()
        elif finding.severity is Severity.ERROR and finding.code not in _NO_OBSTACLE:
            self.loads = False

    def mismatch(self, message: str, help: str, *, is_certain: bool = True) -> None:
        """Report that the weights disagree with the other files. Unless that is certain, it is only a doubt."""
        if is_certain:
            self.report(error(Code.MODEL_MISMATCH, self.weights_path, message, help))
        else:
            self.doubt()

    def converting(self, words: str, *flags: str) -> Help:
        """The help that writes these weights anew."""
        return Help(words, command("convert", self.convert_path, "--to", "safetensors", *flags))

    def read(self, name: str, kind: type = dict) -> Any:
        """The content of a JSON file. None if it is absent, or if it is bad, which is reported."""
        if name not in self.folder.files:
            return None
        try:
            return read_strict_json(self.folder.files[name], kind, Code.BAD_CONFIG, RESTORE)
        except CheckpointError as failure:
            self.report(failure.finding)
            return None


def all_load(answers: Iterable[bool | None]) -> bool | None:
    """Whether a model loads, given whether each of its parts does."""
    distinct = set(answers)
    if False in distinct:
        return False
    return None if None in distinct else True


def has_weights_file(folder: Folder, weights_files: Sequence[str]) -> bool:
    """Whether one of these lies in the folder: whole, in shards, or as a variant such as `model.fp16.safetensors`."""
    return any(_without_variant(_opened_as(name)) in weights_files for name in folder.files)


def size_in(config: Mapping[str, Any], *fields: str) -> int | None:
    """The first of these fields that is a whole number above 0."""
    return next((config[field] for field in fields if type(config.get(field)) is int and config[field] > 0), None)


def _take_weights(model: ModelFolder, loaded: Loaded, name: str) -> None:
    def is_part(path: str) -> bool:
        own_name = path.rpartition("/")[2]
        return path == model.folder.join(own_name) and _opened_as(own_name) == name

    model.has_weights = True
    for finding in loaded.findings:
        if is_part(finding.path):
            model.weigh(finding)
    checkpoint = next((each for each in loaded.checkpoints if any(is_part(file.path) for file in each.files)), None)
    if checkpoint is None:
        model.doubt()
        return
    for finding in (*checkpoint.faults, *checkpoint.findings):
        model.weigh(finding)
        if finding.code == Code.UNSUPPORTED_LAYOUT:  # It holds slices under the names of whole tensors.
            model.loads = False
    if checkpoint.faults or not checkpoint.weights or model.loads is False:
        model.doubt()
        return
    if checkpoint.left_out or any(file.torch_refuses for file in checkpoint.files):
        model.doubt()
    model.give(checkpoint.weights, checkpoint.path)
    model.key = checkpoint.key
    if len(loaded.checkpoints) > 1:
        model.convert_path = checkpoint.files[-1].path  # The one file, or the index of the shards.


def _opened_as(name: str) -> str:
    return names.unsharded_name(name) or name


def _without_variant(name: str) -> str:
    parts = name.split(".")
    return f"{parts[0]}.{parts[2]}" if len(parts) == 3 else name


def _is_sharded_save(checkpoint: Checkpoint, folder: Folder) -> bool:
    """Whether it is this folder's model, in files that only the training loop opens."""
    if checkpoint.path == folder.join("pytorch_model_fsdp.bin"):
        return True
    is_here = any(each.path == folder.path for each in checkpoint.model_folders)
    return is_here and any(layout_of(file.source.name).has_ranks for file in checkpoint.files)
