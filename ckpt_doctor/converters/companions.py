"""The files that `from_pretrained` needs beside the weights."""

import re
from typing import Any

from ckpt_doctor.converters.writers.base import CopiedFile, OutputFile, SmallFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.dtypes import DType
from ckpt_doctor.loaders.formats.json_files import read_json_object

_NEEDED = re.compile(
    r"(?:\w+_)?config\.json|special_tokens_map\.json|added_tokens\.json|normalizer\.json|merges\.txt|bpe\.codes"
    r"|tokenizer[\w.]*\.(?:json|model)|tokenizer\.model\.v[0-9]+|tekken\.json|vocab\.(?:json|txt)|chat_template\.(?:jinja|json)"
    r"|(?:spiece|spm|sentencepiece(?:\.bpe)?)\.model|(?:source|target)\.spm|[\w.]+\.tiktoken"
    r"|(?:modeling|configuration|tokenization|processing|image_processing)_\w+\.py"
)
_DTYPE_KEYS = ("dtype", "torch_dtype")


def model_files(model_folders: list[Folder], dtype: DType | None, findings: list[Finding]) -> list[OutputFile]:
    sources = {
        name: file for home in reversed(model_folders) for name, file in home.files.items() if _NEEDED.fullmatch(name)
    }
    outputs: list[OutputFile] = []
    for name, source in sorted(sources.items()):
        try:
            source.read(0, 0)
            outputs.append(_config(source, dtype) if name == "config.json" and dtype else CopiedFile(name, source))
        except CheckpointError as failure:
            findings.append(failure.finding)
    return outputs


def _config(source: Source, dtype: DType) -> OutputFile:
    """`from_pretrained` casts to the config's dtype, whatever the file holds."""
    config = read_json_object(
        source, Code.CORRUPT, "it was left out: copy the base model's config.json into the output"
    )
    is_changed = False
    if "model_type" in config and not any(key in config for key in _DTYPE_KEYS):
        config["torch_dtype"] = None
    parts: list[dict[str, Any]] = [config, *(v for k, v in config.items() if isinstance(v, dict) and "model_type" in v)]
    for part in parts:
        for key in _DTYPE_KEYS:
            if key in part and part[key] != dtype.name:
                part[key], is_changed = dtype.name, True
    return SmallFile.of_json(source.name, config) if is_changed else CopiedFile(source.name, source)
