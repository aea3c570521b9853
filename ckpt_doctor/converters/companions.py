"""The files that `from_pretrained` needs beside the weights."""

import os
import re
from collections.abc import Mapping, Sequence

from ckpt_doctor.converters.destination import Destination
from ckpt_doctor.converters.precision import main_dtype
from ckpt_doctor.converters.trainer_files import trainer_files
from ckpt_doctor.converters.writers.base import CopiedFile, OutputFile, SmallFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.loaders.discovery.names import TRAINER_STATE, TRAINING_ARGS
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object

_NEEDED = re.compile(
    r"(?:\w+_)?config\.json|special_tokens_map\.json|added_tokens\.json|normalizer\.json|merges\.txt|bpe\.codes"
    r"|tokenizer[\w.]*\.(?:json|model)|tokenizer\.model\.v[0-9]+|tekken\.json|vocab\.(?:json|txt)|chat_template\.(?:jinja|json)"
    r"|(?:spiece|spm|sentencepiece(?:\.bpe)?)\.model|(?:source|target)\.spm|[\w.]+\.tiktoken"
    r"|(?:modeling|configuration|tokenization|processing|image_processing)_\w+\.py"
)
_DTYPE_KEYS = ("dtype", "torch_dtype")


def companions_of(
    model_folders: Sequence[Folder], tensors: Mapping[str, AnyTensor], destination: Destination, files: FileCache
) -> tuple[list[OutputFile], list[Finding]]:
    """The config, the tokenizer and Trainer's files for these tensors, and why any of them cannot be had.

    An output that is one file gets none, and neither does one that goes into their own folder.
    """
    if destination.is_file or lies_in(destination, model_folders):
        return [], []
    outputs, findings = _model_files(model_folders, main_dtype(tensors))
    for folder in model_folders:
        if TRAINER_STATE in folder.files or TRAINING_ARGS in folder.files:
            written, problems = trainer_files(folder, files)
            return [*outputs, *written], findings + problems
    return outputs, findings


def lies_in(destination: Destination, folders: Sequence[Folder]) -> bool:
    """Whether the output folder is one of these."""
    return os.path.realpath(destination.path) in (folder.identity for folder in folders)


def _model_files(model_folders: Sequence[Folder], dtype: DType | None) -> tuple[list[OutputFile], list[Finding]]:
    """The config and the tokenizer. Of two files with one name, that of the earlier folder is taken."""
    sources: dict[str, Source] = {}
    for folder in reversed(model_folders):
        sources |= {name: source for name, source in folder.files.items() if _NEEDED.fullmatch(name)}
    outputs: list[OutputFile] = []
    findings = []
    for name, source in sorted(sources.items()):
        try:
            source.read(0, 0)  # A file that cannot be opened is left out now, and does not fail the stream.
            outputs.append(_config(source, dtype) if name == "config.json" and dtype else CopiedFile(name, source))
        except CheckpointError as failure:
            findings.append(failure.finding)
    return outputs, findings


def _config(source: Source, dtype: DType) -> OutputFile:
    """The config with the weights' dtype in it, since `from_pretrained` casts to that whatever the file holds."""
    help = "it was left out: copy the base model's config.json into the output"
    config = read_json_object(source, Code.CORRUPT, help)
    if "model_type" in config and not any(key in config for key in _DTYPE_KEYS):
        config["torch_dtype"] = None
    sub_configs = [value for value in config.values() if isinstance(value, dict) and "model_type" in value]
    is_changed = False
    for part in (config, *sub_configs):
        for key in _DTYPE_KEYS:
            if key in part and part[key] != dtype.name:
                part[key] = dtype.name
                is_changed = True
    return SmallFile.of_json(source.name, config) if is_changed else CopiedFile(source.name, source)
