"""The files beside the merged weights: the base's, but for the tokenizer if the adapter was saved with one."""

from collections.abc import Iterator, Mapping

from ckpt_doctor.converters.companions import copies_of
from ckpt_doctor.converters.description import Description, describe
from ckpt_doctor.converters.merging.base import Base
from ckpt_doctor.converters.merging.merge import Merged
from ckpt_doctor.converters.output_checks import as_warnings, check_model
from ckpt_doctor.converters.precision import main_dtype
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, warning
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.libraries.checks.fixed_weights import lost_fixed_weights
from ckpt_doctor.frameworks.libraries.peft import PEFT
from ckpt_doctor.frameworks.libraries.sentence_transformers import files_of_modules
from ckpt_doctor.loaders.discovery.names import CONFIG
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint


def further_modules(merged: Merged, base: Base, adapter: Checkpoint) -> dict[str, Source]:
    """The pooling and so on, if the adapter or else its base was saved by sentence-transformers."""
    keeps_class = merged.config.get("architectures") == base.config.get("architectures")
    folders = [*adapter.model_folders, *(base.checkpoint.model_folders if keeps_class else ())]
    return next(filter(None, map(files_of_modules, folders)), {})


def merged_files(
    merged: Merged, base: Base, adapter: Checkpoint, modules: Mapping[str, Source], output: str
) -> tuple[list[OutputFile], list[Finding]]:
    """The config, the tokenizer and so on, and what `scan` would find in them beside the merged weights."""
    description = _describe(merged, base, adapter).without(PEFT.config)
    outputs, findings = copies_of({**description.files, **modules}, main_dtype(merged.outline))
    findings += as_warnings(check_model(description, merged.outline, output))
    if merged.config.get("architectures") != base.config.get("architectures"):
        findings += _check_head(merged, adapter)
    if merged.has_new_tokens and not any("tokenizer_config.json" in folder.files for folder in adapter.model_folders):
        message = "the adapter has a vocabulary of another size than the base, and no tokenizer lies beside it"
        help = "save the tokenizer of the run into the output with save_pretrained"
        findings.append(warning(Code.MODEL_MISMATCH, adapter.path, message, help))
    return outputs, findings


def _check_head(merged: Merged, adapter: Checkpoint) -> Iterator[Finding]:
    """Find what the task's class has besides the base's weights, and PEFT did not save, such as DeBERTa's pooler."""
    if lost := lost_fixed_weights(merged.config, merged.weights):
        message = (
            f"neither it nor the base has {listed(lost)}, which the run started at random and PEFT did not save, "
            "so the output does not give the run's results"
        )
        help = "train with that module in modules_to_save"
        yield warning(Code.MODEL_MISMATCH, adapter.path, message, help)


def _describe(merged: Merged, base: Base, adapter: Checkpoint) -> Description:
    if base.folder is None:
        return describe([*adapter.model_folders, *base.checkpoint.model_folders])
    description = describe(adapter.model_folders, base.folder.path)
    source = base.folder.files[CONFIG]
    if merged.config != base.config:
        return description.with_config(merged.config, source.path)
    return Description({**description.files, CONFIG: source}, description.folders)
