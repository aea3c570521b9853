"""A folder that Trainer wrote: its step, its arguments, its release and its neighbours."""

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.values.tree import Instance, Symbol, Value
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.steps import named_step, series
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object
from ckpt_doctor.loaders.trainer.fields import Version
from ckpt_doctor.loaders.trainer.outline import StateOutline, outline_of

INCOMPLETE_MARK = "checkpoint-is-incomplete.txt"
LOSSES_HEADING = b"ckpt-doctor repair --allow-lossy gave up what follows. Delete this file to accept that.\n"
RNG_FILE = regex(r"rng_state(?:_([0-9]{1,6}))?\.pth")
LONE_RNG_FILE = "rng_state.pth"
"""Its name in a run of one process."""
SCHEDULER = "scheduler.pt"
_OPTIMIZER = regex(r"(?:rank[0-9]+-of-[0-9]+-)?optimizer(?:\.pt(?:_.*)?|\.bin|_[0-9]+)")
_ENUM_VALUES = {"ADAMW_BNB": "adamw_bnb_8bit", "PAGED_ADAMW": "paged_adamw_32bit", "PAGED_LION": "paged_lion_32bit"}


def enum_value(value: Value) -> Value:
    """The value of a pickled enum member. Anything else stays as it is."""
    match value:
        case Instance("builtins.getattr", [Symbol(owner), str(member)]):
            # Python 3.11 pickles the member's name. In transformers, the value is that in lower case.
            return _ENUM_VALUES.get(member, member.lower()) if owner.startswith("transformers.") else member
        case Instance(_, [str() | int() | float() as plain], kwargs, None, items, []) if not kwargs and not items:
            return plain
    return value


def parse_version(text: object) -> Version | None:
    match = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})(?![0-9])", text) if isinstance(text, str) else None
    return (int(match[1]), int(match[2])) if match else None


def checkpoints_in(run: Folder) -> list[Folder]:
    """The folders that Trainer named, oldest first."""
    return series(folder for name, folder in run.folders.items() if named_step(name) is not None)


def is_written_by_trainer(folder: Folder) -> bool:
    """Whether Trainer wrote the folder, going by the names in it. A sharded FSDP save has no training_args.bin."""
    if names.TRAINER_STATE in folder.files or names.TRAINING_ARGS in folder.files:
        return True
    if SCHEDULER not in folder.files:
        return False
    has_random_state = any(map(RNG_FILE.fullmatch, folder.files))
    return "pytorch_model_fsdp_0" in folder.folders or (has_random_state and named_step(folder.name) is not None)


class TrainerFolder:
    """Reads each file when first asked. A file that is damaged counts as absent: its loader reports it."""

    def __init__(self, folder: Folder, files: FileCache, state_name: str = names.TRAINER_STATE) -> None:
        self.folder, self.files, self.state_name = folder, files, state_name

    @property
    def is_checkpoint(self) -> bool:
        """Whether Trainer saved it to be resumed."""
        return is_written_by_trainer(self.folder) and self.is_for_resuming

    @property
    def is_for_resuming(self) -> bool:
        """Whether it is more than a final model. Under ZeRO-3 even that has shards, so they prove nothing."""
        present = [*self.folder.files, *self.folder.folders]
        has_state = SCHEDULER in present or any(
            RNG_FILE.fullmatch(name) or _OPTIMIZER.fullmatch(name) for name in present
        )
        return has_state or named_step(self.folder.name) is not None

    @cached_property
    def tags(self) -> list[Folder]:
        """DeepSpeed's folders, as Trainer names them."""
        return [folder for name, folder in self.folder.folders.items() if re.fullmatch("global_step[0-9]+", name)]

    @property
    def has_optimizer(self) -> bool:
        return bool(self.tags) or any(map(_OPTIMIZER.fullmatch, [*self.folder.files, *self.folder.folders]))

    @property
    def may_have_weights(self) -> bool:
        """A subclass of Trainer can save them under any name, or in a folder."""
        return not all(map(_is_never_weights, [*self.folder.files, *self.folder.folders]))

    @property
    def is_salvaged(self) -> bool:
        """Whether the mark of an incomplete save is the list of losses that `repair` leaves."""
        mark = self.folder.files.get(INCOMPLETE_MARK)
        with suppress(CheckpointError):
            return mark is not None and mark.read(0, len(LOSSES_HEADING)) == LOSSES_HEADING
        return False

    @cached_property
    def state(self) -> StateOutline:
        with suppress(CheckpointError):
            if source := self.folder.files.get(self.state_name):
                return outline_of(source, self.files)
        return StateOutline()

    def root(self, name: str) -> Value:
        source = self.folder.files.get(name)
        return self.files.load(source).root if source else None

    @cached_property
    def args(self) -> dict[Value, Value]:
        """The fields of `training_args.bin`."""
        root = self.root(names.TRAINING_ARGS)
        fields = root.fields if isinstance(root, Instance) else root if isinstance(root, dict) else {}
        return {name: enum_value(value) for name, value in fields.items()}

    @cached_property
    def version(self) -> Version | None:
        """The transformers release that saved the folder, if a config records it."""
        for name in (names.CONFIG, "generation_config.json"):
            with suppress(CheckpointError):
                config = (
                    read_json_object(self.folder.files[name], Code.CORRUPT, "") if name in self.folder.files else {}
                )
                if version := parse_version(config.get("transformers_version")):
                    return version
        return None

    @property
    def step(self) -> int | None:
        return self.state.step(self.folder.name)

    @property
    def best_step(self) -> int | None:
        """The step of the checkpoint that the state records as the best so far."""
        recorded = self.state.fields.get("best_model_checkpoint")
        parts = _parts(recorded) if isinstance(recorded, str) else ()
        return named_step(parts[-1]) if parts else None

    def best_folder(self, recorded: str, step: int | None) -> Folder | None:
        """Where the checkpoint that `best_model_checkpoint` names lies now."""
        name = _parts(recorded)[-1:]
        for folder in (self.folder, self.folder.parent):
            with suppress(CheckpointError):
                if name and folder and name[0] in folder.folders:
                    return folder.folders[name[0]]
        return self.folder if name and step is not None and named_step(name[0]) == step else None


def _is_never_weights(name: str) -> bool:
    if name == LATEST or names.is_ignored_file(name):
        return True
    return bool(names.STATE_FILE.fullmatch(name) or names.PLAINLY_OTHER.fullmatch(name))


def _parts(path: str) -> tuple[str, ...]:
    """The names in a path from any system. An absolute one starts with an empty name."""
    first, *rest = path.replace("\\", "/").split("/")
    return tuple(name for name in (first, *filter(None, rest)) if name not in (".", ".."))


def still_leads_to(recorded: Any, path: str | None) -> bool:
    """Whether a path that the run recorded can mean the folder at `path` or, without one, any folder."""
    if not isinstance(recorded, str) or "\0" in recorded:
        return False
    if path is None:
        return os.path.isdir(recorded)
    # We do not know the run's working directory, so a relative path only has to fit the end.
    parts = _parts(recorded)
    ends = (_parts(full(path))[-len(parts) :] for full in (os.path.abspath, os.path.realpath))
    with suppress(ValueError, FileNotFoundError):  # The latter if our own working directory is gone.
        return parts in ends or os.path.realpath(recorded) == os.path.realpath(path)
    return False
