"""Where a conversion goes, what it may replace there, and in which order."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpt_doctor.converters.outputs import OutputFile
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.folders import LocalFolder
from ckpt_doctor.core.sources import LocalFile
from ckpt_doctor.core.staging import Stage
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders import names
from ckpt_doctor.loaders.checkpoint import Checkpoint
from ckpt_doctor.loaders.hub_shards import load_index
from ckpt_doctor.loaders.saved_state import MANIFEST, STATE, TENSORS_SUFFIX, TREE_SUFFIX, read_manifest

_MANIFEST = f"{STATE}/{MANIFEST}"
SUFFIXES = {"safetensors": (".safetensors",), "torch": (".pt", ".pth", ".bin", ".ckpt")}


@dataclass(frozen=True)
class Destination:
    path: Path
    is_file: bool


def stem_of(name: str) -> str:
    return Path(name.removesuffix(".tar")).stem


def default_file(checkpoint: Checkpoint, to: str) -> Destination:
    source = checkpoint.files[0].source
    stem = stem_of(source.name)
    name = f"{stem}.weights.pt" if to == "torch" else f"{'model' if stem == 'pytorch_model' else stem}.safetensors"
    return Destination(Path(name) if source.is_remote else Path(source.path).with_name(name), is_file=True)


def default_folder(path: str, checkpoint: Checkpoint, to: str) -> Destination:
    """Never inside the run folder: Trainer rotates and uploads what lies there."""
    if "://" in path:
        return Destination(
            Path(f"{to}-{stem_of(checkpoint.path.partition('?')[0].rstrip('/').rpartition('/')[2])}"), is_file=False
        )
    given = Path(os.path.abspath(os.path.expanduser(path)))
    is_lone_file = given.is_file() and len(checkpoint.files) == 1 and not checkpoint.homes
    folder = given if given.is_dir() else given.parent
    name = f"{to}-{stem_of(given.name) if is_lone_file else folder.name}"
    homes = [
        Path(home.identity)
        for home in checkpoint.homes
        if "latest" in home.files or names.STEP_FOLDER.fullmatch(home.name)
    ]
    run = min([folder.resolve(), *homes], key=lambda each: len(each.parts))
    if names.STEP_FOLDER.fullmatch(run.name) and "checkpoint" in run.name:
        run = run.parent
    stands_inside = not is_lone_file and Path.cwd().is_relative_to(run) and run != run.parent
    return Destination(Path(os.path.relpath(run.parent / name)) if stands_inside else Path(name), is_file=False)


@dataclass
class Commit:
    """Replaces only the files that we write, in an order that never leaves a loadable mixture."""

    destination: Destination
    outputs: Sequence[OutputFile]
    weights: str
    """The name that the weights are loaded by, such as model.safetensors, whether they are sharded or not."""

    def require_free(self, checkpoint: Checkpoint, force: bool) -> None:
        path = self.destination.path
        if path.exists() and path.is_dir() == self.destination.is_file:
            message = f"it is a {'folder' if path.is_dir() else 'file'}, and the output is not"
            raise refusal("output-exists", str(path), message, "choose another output with -o")
        touched = [output.name for output in self.outputs] + self._old_weights() + self._old_state()
        targets = [path] if self.destination.is_file else [path / name for name in dict.fromkeys(touched)]
        existing = [target for target in targets if os.path.lexists(target)]
        inputs = [file.source for file in checkpoint.files]
        if len(inputs) > 1 or not self.destination.is_file:  # A lone file's output may replace its earlier self.
            inputs += [source for home in checkpoint.homes for source in home.files.values()]
        protected = {os.path.realpath(source.path) for source in inputs if not source.is_remote} if existing else set()
        for target in existing:
            if os.path.realpath(target) in protected:
                raise refusal("output-exists", str(target), "it is one of the inputs", "choose another output with -o")
        if existing and not force:
            message = (
                "it is there already"
                if self.destination.is_file
                else f"it already has {listed(t.name for t in existing)}"
            )
            raise refusal(
                "output-exists", str(path), message, "choose another output with -o, or replace it with --force"
            )

    def _old_weights(self) -> list[str]:
        """Both forms, index first: a single file that stayed would win over new shards."""
        folder, index = self.destination.path, f"{self.weights}.index.json"
        if self.destination.is_file or not folder.is_dir() or not self.weights:
            return []
        present = os.listdir(folder)
        named = set((load_index(LocalFile.at(str(folder / index))).root or {}).values()) if index in present else set()
        # Shards without an index are left by a run that was killed while it committed.
        shards = [
            name
            for name in present
            if name != index and name.endswith(Path(self.weights).suffix)
            if name in named or (not named and names.group_of(name) == ("hub-shards", self.weights))
        ]
        return [name for name in (index, self.weights) if name in present] + sorted(shards)

    def _old_state(self) -> list[str]:
        """An earlier `--with-state`, manifest first: it refers to the bytes of the weights that are being replaced."""
        folder = self.destination.path
        if self.destination.is_file or not (folder / _MANIFEST).exists() or not read_manifest(LocalFolder(str(folder))):
            return []
        parts = (path for suffix in (TREE_SUFFIX, TENSORS_SUFFIX) for path in (folder / STATE).rglob(f"*{suffix}"))
        return [_MANIFEST, *(str(path.relative_to(folder)) for path in parts)]

    def perform(self, stage: Stage) -> None:
        if self.destination.is_file:
            stage.commit_file()
            return
        index, old = f"{self.weights}.index.json", self._old_weights()
        is_sharded = any(output.name == index for output in self.outputs)
        before = [name for name in old if name != self.weights] if is_sharded else []
        stage.commit_folder(before=self._old_state() + before, last=[self.weights, index, _MANIFEST], after=old)
