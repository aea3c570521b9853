"""The files that describe a model, such as its config and tokenizer, from its own folder and from `--config`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckpt_doctor.converters.model_files import model_file
from ckpt_doctor.converters.writers.base import SmallFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import InMemory, Source
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.frameworks.libraries.diffusers import DIFFUSERS
from ckpt_doctor.frameworks.libraries.library import Library
from ckpt_doctor.frameworks.libraries.peft import PEFT
from ckpt_doctor.frameworks.libraries.transformers import OTHER_FILES, TRANSFORMERS
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.names import CONFIG
from ckpt_doctor.loaders.discovery.survey import locate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object

_CHAT_TEMPLATES = "additional_chat_templates"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_NOT_THE_TOKENIZERS = regex(r"(?!tokenizer_)(?:\w+_)?config\.json|(?!tokenization_)\w+\.py")
_GIVE_CONFIG = "give --config a config.json, or the base model's folder or hf:// path"


@dataclass(frozen=True)
class Description:
    files: Mapping[str, Source]
    """By their names in the output."""
    folders: Sequence[Folder] = ()
    """Those that they were taken from."""

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """None if there is no config.json, or if it is bad, which is reported when it is copied."""
        with suppress(CheckpointError):
            return read_json_object(self.files[CONFIG], Code.BAD_CONFIG, "") if CONFIG in self.files else None
        return None

    @property
    def library(self) -> Library:
        """The library of a whole model with this config."""
        config = self.config or {}
        return DIFFUSERS if "_class_name" in config and "model_type" not in config else TRANSFORMERS

    def without(self, name: str) -> "Description":
        return Description({each: source for each, source in self.files.items() if each != name}, self.folders)

    def with_config(self, config: Mapping[str, Any], path: str) -> "Description":
        """The same files with another config.json, which messages call `path`."""
        source = InMemory(path, SmallFile.of_json(CONFIG, config).data)
        return Description({**self.files, CONFIG: source}, self.folders)

    def saved_names(self, files: FileCache) -> set[str]:
        """The names in the first safetensors model that lies beside the config. Empty if none can be read."""
        for folder in self.folders:
            if index := folder.files.get(f"{TRANSFORMERS.weights_file('safetensors')}.index.json"):
                tree = None
                with suppress(CheckpointError):
                    tree = read_json_object(index, Code.BAD_INDEX, "").get("weight_map")
            elif whole := folder.files.get(TRANSFORMERS.weights_file("safetensors")):
                tree = files.load(whole).root
            else:
                continue
            if isinstance(tree, dict) and tree:
                return {name for name in tree if isinstance(name, str)}
        return set()


def describe(model_folders: Sequence[Folder], given: str | None = None) -> Description:
    """Collect the files. Of two with one name, that of the earlier folder is taken. `given` is `--config`.

    The given config wins over the checkpoint's. The checkpoint's tokenizer stays, as the run may have added tokens.
    """
    own: dict[str, Source] = {}
    for home in reversed(model_folders):
        own |= _describing(home)
    if given is None:
        return Description(own, model_folders)
    folder, file = locate(given)
    if file is not None:
        return Description(own | {_kind_of_config(file): file}, model_folders)
    assert folder is not None
    offered = _describing(folder)
    name = PEFT.config if PEFT.config in offered else CONFIG
    if name not in offered:
        raise refusal(Code.MISSING_FILE, folder.join(CONFIG), "there is no such file", _GIVE_CONFIG)
    _kind_of_config(offered[name])
    if _TOKENIZER_CONFIG in own:
        offered = {each: source for each, source in offered.items() if _NOT_THE_TOKENIZERS.fullmatch(each)}
    return Description(offered | own | {name: offered[name]}, [folder, *model_folders])


def is_describing(name: str) -> bool:
    """Whether a file of this name, in a model's folder, says something about the weights there."""
    is_trainers = name in (names.TRAINER_STATE, names.TRAINING_ARGS_JSON)
    return model_file(name) is None and (is_trainers or bool(OTHER_FILES.fullmatch(name)))


def _describing(folder: Folder) -> dict[str, Source]:
    found = {name: source for name, source in folder.files.items() if OTHER_FILES.fullmatch(name)}
    if _CHAT_TEMPLATES in folder.folders:
        templates = folder.folders[_CHAT_TEMPLATES].files
        found |= {f"{_CHAT_TEMPLATES}/{name}": each for name, each in templates.items() if name.endswith(".jinja")}
    return found


def _kind_of_config(source: Source) -> str:
    """The name that a given config gets in the output. Refuses a file that is no config."""
    config = read_json_object(source, Code.BAD_CONFIG, _GIVE_CONFIG)
    if "peft_type" in config:
        return PEFT.config
    if "model_type" not in config and "_class_name" not in config:
        raise refusal(Code.BAD_CONFIG, source.path, "it names no model_type, so it is no model's config", _GIVE_CONFIG)
    return CONFIG
