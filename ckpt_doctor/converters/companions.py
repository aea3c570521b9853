"""The files that `from_pretrained` needs beside the weights."""

import os
from collections.abc import Mapping, Sequence

from ckpt_doctor.converters.description import Description, describe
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
from ckpt_doctor.frameworks.libraries.transformers import with_sub_configs
from ckpt_doctor.loaders.discovery.names import CONFIG, TRAINER_STATE, TRAINING_ARGS
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.json_files import read_json_object

_DTYPE_KEYS = ("dtype", "torch_dtype")


def companions_of(
    model_folders: Sequence[Folder],
    tensors: Mapping[str, AnyTensor],
    destination: Destination,
    files: FileCache,
    description: Description | None = None,
) -> tuple[list[OutputFile], list[Finding]]:
    """The config, the tokenizer and Trainer's files for these tensors, and why any of them cannot be had.

    An output that is one file gets none. One that goes into the model's own folder gets only what is not there.
    """
    if destination.is_file:
        return [], []
    sources = (description or describe(model_folders)).files
    has_config = any(name.rpartition("/")[2] == CONFIG for name in sources)
    dtype = main_dtype(tensors) if has_config else None
    if lies_in(destination, model_folders):
        absent = {name: source for name, source in sources.items() if not os.path.lexists(destination.path / name)}
        return copies_of(absent, dtype)
    outputs, findings = copies_of(sources, dtype)
    for folder in model_folders:
        if TRAINER_STATE in folder.files or TRAINING_ARGS in folder.files:
            written, problems = trainer_files(folder, files)
            return [*outputs, *written], findings + problems
    return outputs, findings


def lies_in(destination: Destination, folders: Sequence[Folder]) -> bool:
    """Whether the output folder is one of these."""
    return os.path.realpath(destination.path) in (folder.identity for folder in folders)


def copies_of(sources: Mapping[str, Source], dtype: DType | None) -> tuple[list[OutputFile], list[Finding]]:
    """Copy files to these names, with the weights' dtype in a config.json. One that cannot be read gives a finding."""
    outputs: list[OutputFile] = []
    findings = []
    for name, source in sorted(sources.items()):
        try:
            source.read(0, 0)  # A file that cannot be opened is left out now, and does not fail the stream.
            is_config = name.rpartition("/")[2] == CONFIG
            outputs.append(_config(name, source, dtype) if is_config and dtype else CopiedFile(name, source))
        except CheckpointError as failure:
            findings.append(failure.finding)
    return outputs, findings


def _config(name: str, source: Source, dtype: DType) -> OutputFile:
    """The config with the weights' dtype in it, since `from_pretrained` casts to that whatever the file holds."""
    help = "it was left out: copy the base model's config.json into the output"
    config = read_json_object(source, Code.CORRUPT, help)
    if "model_type" in config and not any(key in config for key in _DTYPE_KEYS):
        config["torch_dtype"] = None
    is_changed = False
    for part in with_sub_configs(config):
        for key in _DTYPE_KEYS:
            if key in part and part[key] != dtype.name:
                part[key] = dtype.name
                is_changed = True
    return SmallFile.of_json(name, config) if is_changed else CopiedFile(name, source)
