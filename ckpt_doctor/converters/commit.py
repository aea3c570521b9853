"""What a conversion may replace at its destination, and in which order."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpt_doctor.converters.destination import Destination
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.io.folders import LocalFolder
from ckpt_doctor.core.io.sources import LocalFile
from ckpt_doctor.core.io.staging import Stage
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.hub_shards import load_index
from ckpt_doctor.loaders.saved_state.reader import MANIFEST, STATE, TENSORS_SUFFIX, TREE_SUFFIX, read_manifest

_MANIFEST = f"{STATE}/{MANIFEST}"
_ELSEWHERE = "choose another output with -o"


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
            raise refusal(Code.OUTPUT_EXISTS, str(path), message, _ELSEWHERE)
        existing = [target for target in self._targets() if os.path.lexists(target)]
        if not existing:
            return
        protected = self._inputs(checkpoint)
        for target in existing:
            if os.path.realpath(target) in protected:
                raise refusal(Code.OUTPUT_EXISTS, str(target), "it is one of the inputs", _ELSEWHERE)
        if not force:
            inside = listed(target.name for target in existing)
            message = "it is there already" if self.destination.is_file else f"it already has {inside}"
            raise refusal(Code.OUTPUT_EXISTS, str(path), message, f"{_ELSEWHERE}, or replace it with --force")

    def _targets(self) -> list[Path]:
        """All that would be replaced or removed."""
        if self.destination.is_file:
            return [self.destination.path]
        touched = [output.name for output in self.outputs] + self._old_weights() + self._old_state()
        return [self.destination.path / name for name in dict.fromkeys(touched)]

    def _inputs(self, checkpoint: Checkpoint) -> set[str]:
        sources = [file.source for file in checkpoint.files]
        if len(sources) > 1 or not self.destination.is_file:  # A lone file's output may replace its earlier self.
            sources += [source for home in checkpoint.model_folders for source in home.files.values()]
        return {os.path.realpath(source.path) for source in sources if not source.is_remote}

    def _old_weights(self) -> list[str]:
        """Both forms, index first: a single file that stayed would win over new shards."""
        folder, index = self.destination.path, f"{self.weights}.index.json"
        if not folder.is_dir() or not self.weights:
            return []
        present = os.listdir(folder)
        weight_map = load_index(LocalFile.at(str(folder / index))).root if index in present else None
        if weight_map:
            shards = set(weight_map.values())
        else:  # Shards without an index are left by a run that was killed while it committed.
            shards = {name for name in present if names.group_of(name) == ("hub-shards", self.weights)}
        old_shards = sorted(name for name in shards.intersection(present) if name.endswith(Path(self.weights).suffix))
        return [name for name in (index, self.weights) if name in present] + old_shards

    def _old_state(self) -> list[str]:
        """An earlier `--with-state`, manifest first: it refers to the bytes of the weights that are being replaced."""
        folder = self.destination.path
        if not (folder / _MANIFEST).exists() or not read_manifest(LocalFolder(str(folder))):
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
