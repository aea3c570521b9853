"""Everything that a checkpoint holds, without a pickle: the files under state/."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from ckpt_doctor.converters.saved_state.encoder import TreeEncoder
from ckpt_doctor.converters.saved_state.storages import StateStorages, WrittenWeights
from ckpt_doctor.converters.writers.base import OutputFile, SmallFile
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.recipes import Tensor
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.loaders.contents import joined_root, whole_root, whole_state
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.registry import DCP, is_universal, layout_of
from ckpt_doctor.loaders.discovery.steps import step_name
from ckpt_doctor.loaders.discovery.survey import Candidate
from ckpt_doctor.loaders.discovery.tags import LATEST, LATEST_UNIVERSAL, is_tag
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat, size_of
from ckpt_doctor.loaders.formats.json_files import read_small
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, starts_like_a_checkpoint
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.saved_state.reader import FORMAT, FORMAT_VERSION, MANIFEST, STATE, TENSORS_SUFFIX, TREE_SUFFIX

_SETTINGS = ("config.json", "params.json")
"""The output's copy names the dtype of the output's weights, which need not be the original's."""
_KEPT_FORMATS = (
    FileFormat.TORCH_ZIP,
    FileFormat.TORCH_LEGACY,
    FileFormat.TORCH_TAR,
    FileFormat.PICKLE,
    FileFormat.SAFETENSORS,
)
_BESIDE_THE_WEIGHTS = (names.STATE_FILE, names.MODEL_FILE, names.HUB_SHARD, names.HUB_INDEX, names.FSDP_MODEL)


@dataclass(frozen=True)
class SavedState:
    outputs: list[OutputFile]
    """The manifest is the last."""
    inputs: list[Source]
    passed_over: list[str]
    """The files and subfolders of the checkpoint's folder that are not kept."""
    remarks: list[str]


def plan_state(
    checkpoint: Checkpoint, files: FileCache, written: dict[str, Tensor], *, whole_folder: bool
) -> SavedState:
    """The files under state/. Bytes that `written` holds as they are, are not stored again.

    With `whole_folder`, the user gave the folder and not one file, so torch files of unknown purpose are kept too.
    """
    originals = _Originals(checkpoint, files, whole_folder)
    weights = WrittenWeights(written)
    outputs: list[OutputFile] = []
    remarks = [f"kept under {STATE}/: {listed(fold_numbers(originals.roots), 12)}", *originals.remarks]
    for name, root in originals.roots.items():
        storages = StateStorages(weights)
        with collector_paused():
            tree = TreeEncoder(root, storages, checkpoint.path)
        if tensors_file := storages.file(f"{STATE}/{name}{TENSORS_SUFFIX}"):
            outputs.append(tensors_file)
        outputs.append(SmallFile(f"{STATE}/{name}{TREE_SUFFIX}", tree.json()))
        if tree.redacted:
            remarks.append(f"{name}: {counted(len(tree.redacted), 'secret')} redacted, at {listed(tree.redacted)}")
    require_proportionate(sum(output.size for output in outputs), size_of(originals.files), checkpoint.path)
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "files": originals.kinds, "texts": originals.texts}
    outputs.append(SmallFile.of_json(f"{STATE}/{MANIFEST}", manifest))
    passed_over = [
        name for name in dict.fromkeys(originals.passed_over) if name not in originals.texts | originals.kinds
    ]
    return SavedState(outputs, [file.source for file in originals.files], passed_over, remarks)


class _Originals:
    """A checkpoint's own files and the training state beside them, by their names in the enclosing folder."""

    def __init__(self, checkpoint: Checkpoint, files: FileCache, whole_folder: bool) -> None:
        self.roots: dict[str, Value] = {}
        self.kinds: dict[str, dict[str, object]] = {}
        self.texts: dict[str, str] = {}
        self.passed_over: list[str] = []
        self.remarks: list[str] = []
        self.files = set(checkpoint.files)
        self._checkpoint, self._files, self._whole_folder = checkpoint, files, whole_folder
        self._own = {_place(file.source): file for file in checkpoint.files}
        self._unseen = dict(self._own)
        for folder in checkpoint.model_folders:
            self._take_model_folder(folder)
        if any(names.DCP_FILE.fullmatch(file.source.name) for file in self._unseen.values()):
            self._take_dcp(checkpoint.model_folders[0].name, self._own_dcp())
        else:
            for file in list(self._unseen.values()):
                self._take(file.source.name, file.source)

    def _take_model_folder(self, folder: Folder) -> None:
        for name, source in _listed(folder):
            if names.DCP_FILE.fullmatch(name):
                continue
            if name in _SETTINGS or _is_beside_the_weights(name) or _place(source) in self._own:
                self._take(name, source)
            else:
                self._take_unknown(name, source)
        for name, child in folder.folders.items():
            is_own = self._holds_own_files(child)
            if is_own or (_is_beside_the_weights(name) and not names.is_ignored_folder(name)):
                self._take_subfolder(name, child, is_own)
            elif not names.is_ignored_folder(name):
                self._take_unknown_folder(name, child)

    def _holds_own_files(self, folder: Folder) -> bool:
        try:
            return any(_place(source) in self._own for source in folder.files.values())
        except CheckpointError:  # It cannot be listed, like lost+found, so the checkpoint was not read from it.
            return False

    def _take_subfolder(self, name: str, folder: Folder, is_own: bool) -> None:
        """Take a DeepSpeed tag or a distributed checkpoint, and whatever else lies in it."""
        shards = {inner: source for inner, source in _listed(folder) if names.DCP_FILE.fullmatch(inner)}
        if shards and is_own:
            self._take_dcp(name, self._own_dcp())
        elif shards:
            self.files.update(File(source, FileFormat.DCP_DATA) for source in shards.values())
            self._take_dcp(name, joined_root(Candidate(DCP, folder.path, [folder], shards), self._files))
        for inner, source in _listed(folder):
            if inner in shards:
                continue
            if names.CHECKPOINT_FILE.fullmatch(inner):
                self._take(f"{name}/{inner}", source)
            else:
                self._take_unknown(f"{name}/{inner}", source)
            if is_own and layout_of(inner).has_tags:
                # Not a copy: the old one may name a tag that is not kept.
                self.texts[LATEST_UNIVERSAL if is_universal(folder) else LATEST] = name
        for inner, child in folder.folders.items():
            below = child.join("")
            if any(file.path.startswith(below) for file in self._unseen.values()):  # As in a universal checkpoint.
                self._take_subfolder(f"{name}/{inner}", child, is_own=False)
            elif not names.is_ignored_folder(inner):
                self.passed_over.append(f"{name}/{inner}/")

    def _own_dcp(self) -> Value:
        self._unseen.clear()
        return whole_state(self._checkpoint)

    def _take_dcp(self, name: str, root: Value) -> None:
        kept_as = f"{name}.pt"
        while kept_as in self.roots:  # A file beside the shards has that name.
            kept_as = f"joined-{kept_as}"
        self.roots[kept_as], self.kinds[kept_as] = root, {"format": "torch"}
        self.remarks.append(f"the distributed checkpoint {name} is kept whole, not rank by rank, as {kept_as}")

    def _take_unknown_folder(self, name: str, folder: Folder) -> None:
        """Keep the checkpoint files in a subfolder such as ema/, and else only name it."""
        files = dict(_listed(folder)) if self._whole_folder and _may_belong_to_the_save(name, folder) else {}
        if not any(map(self._is_worth_keeping, files.values())):
            self.passed_over.append(f"{name}/")
            return
        for inner, source in files.items():
            self._take_unknown(f"{name}/{inner}", source)
        self.passed_over += [f"{name}/{inner}/" for inner in folder.folders if not names.is_ignored_folder(inner)]

    def _take_unknown(self, name: str, source: Source) -> None:
        """Keep a file of unknown purpose if it is an intact checkpoint file, and else only name it."""
        if self._whole_folder and name not in self.roots and self._is_worth_keeping(source):
            self._take(name, source)
        else:
            self.passed_over.append(name)

    def _is_worth_keeping(self, source: Source) -> bool:
        """Whether a file is an intact torch file, pickle or safetensors file, whatever its name."""
        if not (names.CHECKPOINT_FILE.fullmatch(source.name) or _looks_like_a_checkpoint(source)):
            return False
        file = self._files.load(source)
        return not file.errors and file.format in _KEPT_FORMATS

    def _take(self, name: str, source: Source) -> None:
        """Keep a file. Raises `CheckpointError` if it is damaged."""
        self._unseen.pop(_place(source), None)
        if name in _SETTINGS or names.HUB_INDEX.fullmatch(source.name):
            self.texts[name] = read_small(source).decode(errors="replace")
        elif name not in self.roots:  # Every node of a run may hold a copy.
            file = self._own.get(_place(source)) or self._files.load(source)
            self.files.add(file)
            self.roots[name], self.kinds[name] = whole_root(file), {"format": "torch"}
            if file.format == FileFormat.SAFETENSORS:
                self.kinds[name] = {"format": "safetensors", "metadata": file.metadata}
            elif file.format == FileFormat.TORCHSCRIPT:
                self.remarks.append(f"{name} is TorchScript: its data is kept, and its code is not")
            elif file.format == FileFormat.PICKLE:
                self.remarks.append(f"{name} is a plain pickle: its data is kept, and comes back as a torch file")


def _may_belong_to_the_save(name: str, folder: Folder) -> bool:
    """Whether a subfolder can be listed, and is neither another save of the run nor an earlier output of ours."""
    try:
        return not (step_name(name) or is_tag(folder) or STATE in folder.folders)
    except CheckpointError:
        return False


def _looks_like_a_checkpoint(source: Source) -> bool:
    if names.PLAINLY_OTHER.fullmatch(source.name) or names.DCP_FILE.fullmatch(source.name):
        return False
    try:
        return starts_like_a_checkpoint(source.read(0, min(HEAD_SIZE, source.size)))
    except CheckpointError:
        return False  # It is named as left out.


def _listed(folder: Folder) -> Iterator[tuple[str, Source]]:
    """A folder's files, without backups and unfinished downloads."""
    for name, source in folder.files.items():
        if not names.is_leftover(name):
            yield name, source


def _is_beside_the_weights(name: str) -> bool:
    """Whether a file or folder is named like weights or training state."""
    # training_args.json and optimizer_config.yaml have the right stem, and are no checkpoint files.
    is_of_a_kind = "." not in name or names.CHECKPOINT_FILE.fullmatch(name) or name.endswith((".bin", ".index.json"))
    return bool(is_of_a_kind) and any(pattern.fullmatch(name) for pattern in _BESIDE_THE_WEIGHTS)


def _place(source: Source) -> str:
    """A path of the file that is the same however its folder was reached."""
    folder, name = os.path.split(source.path)
    return source.path if source.is_remote else os.path.join(os.path.realpath(folder), name)
