"""What the planners of `convert` start from, and the answers that they share."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.converters.best import best_checkpoint, mention_best
from ckpt_doctor.converters.destination import Destination, chosen, file_beside, folder_for_file, folder_for_folder
from ckpt_doctor.converters.options import ConvertOptions
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.discovery.survey import locate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.saved_state.reader import Manifest, read_manifest


@dataclass(frozen=True)
class Conversion:
    """The options, and what their paths hold. Each thing is read once, and only if it is asked for."""

    options: ConvertOptions
    files: FileCache = field(default_factory=FileCache)

    @cached_property
    def _located(self) -> tuple[Folder | None, Source | None]:
        return locate(self.options.paths[0])

    @property
    def folder(self) -> Folder | None:
        """The first path, or the folder that it lies in. None for a lone URL."""
        return self._located[0]

    @property
    def file(self) -> Source | None:
        """The first path, if it is a file."""
        return self._located[1]

    @cached_property
    def manifest(self) -> Manifest | None:
        """None unless the only path is an output of `--with-state`."""
        if self.folder is None or self.file is not None or len(self.options.paths) > 1:
            return None
        return read_manifest(self.folder)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        paths = self.options.paths
        if self.options.best:
            if self.folder is None or self.file is not None or len(paths) > 1:
                raise misuse("--best", "it chooses among the checkpoints of one run", "give the run's folder")
            paths = [best_checkpoint(self.folder, self.files).path]
        return choose(paths, self.files, replace(self.options.choice, is_config_given=self.options.config is not None))

    @property
    def remarks(self) -> list[str]:
        """The choices that were made for the user, and the one that was not."""
        remarks = list(self.checkpoint.remarks)
        if self.options.best:
            remarks.append(f"took {self.checkpoint.path}, which Trainer recorded as the best")
        elif self.folder is not None and self.file is None:
            remarks += mention_best(self.folder, self.checkpoint, self.files)
        return remarks

    def is_lone_file(self, *kinds: str) -> bool:
        """Whether the path is a file, and a whole checkpoint of one of these kinds."""
        return self.checkpoint.kind in kinds and self.file is not None

    @cached_property
    def destination(self) -> Destination:
        """Where the checkpoint's weights go: to `-o`, or to the default place."""
        options, checkpoint = self.options, self.checkpoint
        if options.output:
            destination = chosen(options.output, options.to)
            if destination.is_file and options.with_state:
                raise misuse("-o", "--with-state writes several files", "give a folder")
            if destination.is_file and options.config is not None:
                raise misuse("-o", "--config puts a config beside the weights", "give a folder")
            return destination
        is_one_file = options.to != "hf" and not (options.with_state or options.max_shard_size or options.config)
        if is_one_file and self.is_lone_file("torch", "pickle", "torchscript", "torch-export", "numpy"):
            return file_beside(checkpoint.files[0].source, options.to)
        stands_alone = self.file is not None and len(checkpoint.files) == 1 and not checkpoint.model_folders
        if stands_alone or self.folder is None:
            return folder_for_file(checkpoint.files[0].source, options.to)
        return folder_for_folder(self.folder, checkpoint.model_folders, options.to)


def inputs_of(checkpoint: Checkpoint, destination: Destination) -> list[Source]:
    """A checkpoint's files and those beside them, which no output may replace."""
    sources = [file.source for file in checkpoint.files]
    if len(sources) == 1 and destination.is_file:
        return sources  # The file beside a lone one may be its own earlier output.
    return sources + [source for folder in checkpoint.model_folders for source in folder.files.values()]
