"""The files beside the ZeRO shards: Trainer's, accelerate's, the config and the tokenizer."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction

from ckpt_doctor.converters.resharding.config import cannot_reshard
from ckpt_doctor.converters.resharding.saved_run import SavedRun
from ckpt_doctor.converters.resharding.schedules import rescaled
from ckpt_doctor.converters.writers.base import CopiedFile, OutputFile
from ckpt_doctor.converters.writers.torch.copy import checked_copy
from ckpt_doctor.converters.writers.torch.objects import PickledTree
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, warning
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.frameworks.loaded import Loaded
from ckpt_doctor.frameworks.loops.accelerate import ACCELERATE, RANDOM_STATES
from ckpt_doctor.frameworks.loops.loop import TrainingLoop
from ckpt_doctor.frameworks.loops.trainer import TRAINER
from ckpt_doctor.frameworks.trainer.folder import LONE_RNG_FILE, RNG_FILE, TrainerFolder
from ckpt_doctor.loaders.contents import whole_root
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.tags import LATEST, LATEST_UNIVERSAL, is_tag, read_latest
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.trainer.state import load_trainer_state

_SCHEDULER = regex(r"scheduler(?:_[0-9]+)?\.bin")
_OF_ONE_RANK = regex(r"(?<!expp_)(?<!mp_)rank[_-]?[0-9]|^dl_state_dict")


@dataclass(repr=False)
class Beside:
    """The folder above the tag, joined over all nodes."""

    run: SavedRun
    files: FileCache
    folder: Folder | None = None
    """That of rank 0's node."""
    loop: TrainingLoop | None = None
    """Trainer or accelerate, if one of them saved it."""
    sources: dict[str, Source] = field(default_factory=dict)
    """All that belongs to the save besides the tag and `latest`, by relative name."""
    left_out: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def is_peft(self) -> bool:
        return self.loop is TRAINER and any(name.endswith(names.ADAPTER_CONFIG) for name in self.sources)

    def root(self, name: str) -> Value:
        return whole_root(self.files.load(self.sources[name]))

    def copy(self, name: str, source: Source) -> OutputFile:
        """A copy of a file, with its CRCs checked on the way. Damage stops it only where the resume would meet it."""
        if not names.CHECKPOINT_FILE.fullmatch(source.name):
            return CopiedFile(name, source)
        file = self.files.load(source)
        if names.STATE_FILE.fullmatch(source.name) and source.name != names.TRAINING_ARGS:
            file.require_intact()
        if not file.errors:
            return checked_copy(name, file)
        self.findings.append(replace(file.errors[0], severity=Severity.WARNING))
        return CopiedFile(name, source)

    def outputs(self, world_size: int, *, without: Iterable[str] = ()) -> list[OutputFile]:
        """The files for a run on `world_size` GPUs, but for those that the caller writes or drops."""
        skipped = set(without)
        outputs = []
        for name, source in self.sources.items():
            if name in skipped or RNG_FILE.fullmatch(name) or RANDOM_STATES.fullmatch(name):
                continue
            if self.loop is ACCELERATE and _SCHEDULER.fullmatch(name):
                outputs.append(self._scheduler(name, world_size))
            else:
                outputs.append(self.copy(name, source))
        for rank, source in enumerate(self._of_each_rank(RNG_FILE, world_size)):
            name = f"rng_state_{rank}.pth" if world_size > 1 else LONE_RNG_FILE
            if name not in skipped:
                outputs.append(self.copy(name, source))
        for rank, source in enumerate(self._of_each_rank(RANDOM_STATES, world_size)):
            outputs.append(self.copy(f"random_states_{rank}.pkl", source))
        return outputs

    def _of_each_rank(self, pattern: re.Pattern[str], world_size: int) -> list[Source]:
        """A random state for each new rank: its own, or else that of one of the old ranks in turn."""
        matches = filter(None, map(pattern.fullmatch, self.sources))
        saved = {int(match[1] or 0): self.sources[match.string] for match in matches}
        in_turn = [saved[rank] for rank in sorted(saved)]
        return [saved.get(rank) or in_turn[rank % len(in_turn)] for rank in range(world_size)] if saved else []

    def _scheduler(self, name: str, world_size: int) -> OutputFile:
        """accelerate advances a prepared scheduler once for each process, and scripts scale its lengths to match."""
        state, source, old = self.root(name), self.sources[name], self.run.world_size
        position = state.get("last_epoch") if isinstance(state, dict) else None
        steps = (self.run.checkpoint.step, self.run.topology.model.optimizer_steps)
        if world_size == old or not position or type(position) is not int:
            return self.copy(name, source)
        if position % old or position // old not in steps:
            if position not in steps:
                message = f"its position {position:,} is neither the step nor {old} times the step, so it was kept"
                help = "if it advances once for each process, check the learning rate after resuming"
                self.findings.append(warning(Code.UNDETERMINED, source.path, message, help))
            return self.copy(name, source)
        state = rescaled(state, Fraction(world_size, old), source.path)
        self.remarks.append(
            f"{name} was moved from position {position:,} to {state['last_epoch']:,}, as accelerate advances "
            "a prepared scheduler once for each process; the script must scale its lengths by the number of processes"
        )
        return PickledTree.exactly(state, source.path).file(name)

    def warn_of_best_checkpoint(self) -> None:
        """Trainer loads its best checkpoint as the run ends, and that has the old layout."""
        if self.loop is not TRAINER or self.folder is None:
            return
        trainer = TrainerFolder(self.folder, self.files)
        if trainer.args.get("load_best_model_at_end") is True and trainer.best_step not in (None, trainer.step):
            best = f"checkpoint-{trainer.best_step}"
            message = f"unless it finds a better one, the resumed run loads {best} as it ends, which has the old layout"
            help = f"reshard that too, into {best} in the resumed run's output_dir, or turn load_best_model_at_end off"
            self.findings.append(warning(Code.MOVED_BEST_CHECKPOINT, self.folder.path, message, help))

    def in_the_tag(self, tag: str) -> list[OutputFile]:
        """The tag's files that are not cut by rank, such as experts and pipeline layers."""
        sources: dict[str, Source] = {}
        for folder in reversed(self.run.checkpoint.tag_folders):
            sources |= _files_under(folder)
        kept = [
            name for name in sources if not (names.ZERO_MODEL.fullmatch(name) or names.ZERO_OPTIMIZER.fullmatch(name))
        ]
        self.warn_of_rank_files(kept)
        return [self.copy(f"{tag}/{name}", sources[name]) for name in kept]

    def warn_of_rank_files(self, copied: Iterable[str]) -> None:
        if suspects := [name for name in copied if _OF_ONE_RANK.search(name)]:
            message = f"{listed(fold_numbers(suspects))} may depend on the number of GPUs, and went unchanged"
            help = "check what your script does with that at the new size"
            self.findings.append(warning(Code.UNDETERMINED, self.run.path, message, help))


def read_beside(run: SavedRun, files: FileCache, output: str) -> Beside:
    """Refuses a save that its training loop could not resume. `output` is the real path of the output folder."""
    tags = run.checkpoint.tag_folders
    homes = [tag.parent for tag in tags if tag.parent is not None]
    beside = Beside(run, files, homes[0] if homes else None)
    if beside.folder is None:
        return beside
    beside.loop = next((loop for loop in (TRAINER, ACCELERATE) if loop.owns_folder(beside.folder)), None)
    latest = read_latest(beside.folder)
    if beside.loop is None and latest is None:
        return beside  # The tag lies in a folder that has nothing to do with it.
    if beside.loop is TRAINER and latest is not None and latest.meant != tags[0].name:
        reason = f"Trainer's files beside it belong to {latest.meant}, which latest names"
        raise cannot_reshard(run.path, reason, "reshard that tag")
    for home in reversed(homes):
        beside.sources |= {name: each for name, each in _own_files(home) if name not in (LATEST, LATEST_UNIVERSAL)}
        for name, child in home.folders.items():
            if names.is_ignored_folder(name) or child.identity in (output, *(tag.identity for tag in tags)):
                continue
            if beside.loop is None or is_tag(child):
                beside.left_out.append(f"{name}/")
            else:
                beside.sources |= _files_under(child, f"{name}/")
    beside.warn_of_rank_files(beside.sources)
    if models := [name for name in beside.left_out if names.MODEL_TAG.fullmatch(name.rstrip("/"))]:
        message = f"accelerate also loads {listed(models)}, which the output lacks"
        help = "run the command again for each, with its --tag, the same -o and --force"
        beside.findings.append(warning(Code.MISSING_RESUME_STATE, beside.folder.path, message, help))
    if beside.loop is not None:
        _require_resumable(beside, beside.loop, beside.folder)
    return beside


def _require_resumable(beside: Beside, loop: TrainingLoop, folder: Folder) -> None:
    checkpoint = beside.run.checkpoint
    if names.TRAINER_STATE in beside.sources:
        load_trainer_state(beside.sources[names.TRAINER_STATE]).require_intact()
    resume = loop.examine(Loaded(folder.path, folder, [checkpoint], [], checkpoint.files, [], beside.files))
    for finding in resume.findings if resume else ():
        if finding.spoils_save:
            raise CheckpointError(finding)
        beside.findings.append(finding)


def _own_files(folder: Folder) -> Iterator[tuple[str, Source]]:
    for name, source in folder.files.items():
        if not names.is_leftover(name):
            yield name, source


def _files_under(folder: Folder, prefix: str = "", above: tuple[str, ...] = ()) -> dict[str, Source]:
    """The files in a folder and below it. A link back to a folder above is not followed."""
    found = {prefix + name: source for name, source in _own_files(folder)}
    above = (*above, folder.identity)
    for name, child in folder.folders.items():
        if not names.is_ignored_folder(name) and child.identity not in above:
            found |= _files_under(child, f"{prefix}{name}/", above)
    return found
