"""One model's weights as the files that its library opens. The planners of whole outputs are built on this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.converters.description import Description
from ckpt_doctor.converters.options import ConvertOptions
from ckpt_doctor.converters.output_checks import as_warnings, check_live_names, check_model, check_values
from ckpt_doctor.converters.precision import as_held
from ckpt_doctor.converters.selection import Selected, require_data, require_fit, select
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.sharding import sharded
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.values.tree import Ordered
from ckpt_doctor.frameworks.libraries.adapters import Adapter
from ckpt_doctor.frameworks.translation.foreign.family import Family
from ckpt_doctor.frameworks.translation.foreign.registry import family_of
from ckpt_doctor.frameworks.translation.saving import saved_model
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint


@dataclass
class Export:
    selected: Selected
    description: Description
    """As it was given, unless the config had to change with the tensors."""
    outputs: list[OutputFile] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_foreign: bool = False
    """Whether the tensors keep another trainer's names, which no config describes."""


def export_weights(
    checkpoint: Checkpoint,
    name: str,
    description: Description,
    options: ConvertOptions,
    files: FileCache,
    *,
    adapter: Adapter | None = None,
    may_shard: bool = True,
) -> Export:
    """Select, translate and check the weights, and lay them out as the file `name` or its shards."""
    checkpoint.require_weights()
    if options.to == "hf" and options.selection.dtype is None:
        checkpoint = replace(checkpoint, weights=as_held(checkpoint))
    export = Export(select(checkpoint, options.selection, adapter, hints_at_wrappers=options.to != "hf"), description)
    selected = export.selected
    require_data(selected, checkpoint.path)
    if options.to == "hf":
        saved = saved_model(checkpoint, selected.tensors, description.config, description.saved_names(files))
        selected.tensors = saved.tensors
        selected.left_out += saved.left_out
        selected.remarks += saved.remarks
        export.findings += saved.findings
        if saved.config is not None and saved.config != description.config:
            export.description = description.with_config(saved.config, checkpoint.path)
    elif family := family_of(selected.tensors, description.config):
        export.findings.append(_foreign_names(family, checkpoint, description, options))
        export.is_foreign = True
    elif options.to == "safetensors" and adapter is None:
        export.findings += check_live_names(description, selected.tensors, checkpoint.path, options)
    if not export.is_foreign:
        export.findings += _check(checkpoint, selected, export.description, options)
    export.findings += check_values(checkpoint, files)

    _lay_out(export, checkpoint, name, options.shard_size if may_shard else None, options)
    return export


def dense(tensors: Mapping[str, AnyTensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _foreign_names(
    family: Family, checkpoint: Checkpoint, description: Description, options: ConvertOptions
) -> Finding:
    message = f"the tensors keep {family.title}'s names and fusions, so from_pretrained cannot open the output"
    help = Help("for a Hugging Face model, give --to hf")
    if description.config is None and not checkpoint.settings:
        help = Help("for a Hugging Face model, give --to hf, and --config with the base model's folder")
    elif len(options.paths) == 1 and options.takes_everything:  # Otherwise our command would lack the other flags.
        config = () if options.config is None else ("--config", options.config)
        help = Help("write a Hugging Face model", command("convert", checkpoint.path, "--to", "hf", *config))
    return warning(Code.LIVE_NAMES, checkpoint.path, message, help)


def _check(
    checkpoint: Checkpoint, selected: Selected, description: Description, options: ConvertOptions
) -> list[Finding]:
    """Warn of what `scan` would find in the output. Refuse only a `--config` that does not fit the whole model."""
    findings = check_model(description, selected.tensors, checkpoint.path)
    if options.config is not None and not options.selection.narrows:
        for finding in findings:
            if finding.code == Code.MODEL_MISMATCH and finding.severity is Severity.ERROR:
                message = f"--config {options.config} does not fit these weights: {finding.message}"
                raise CheckpointError(replace(finding, message=message))
    return as_warnings(findings)


def _lay_out(export: Export, checkpoint: Checkpoint, name: str, most: int | None, options: ConvertOptions) -> None:
    selected = export.selected
    if options.to != "torch":
        require_fit(selected, checkpoint.path)
        metadata = _metadata(checkpoint) | selected.dropped_ties
        export.outputs = sharded(name, dense(selected.tensors), most, partial(SafetensorsFile, metadata=metadata))
        return
    from ckpt_doctor.converters.writers.torch.file import TorchFile

    release, _, warnings = choose_release(options.torch)
    export.outputs = sharded(
        name,
        selected.tensors,
        most,
        lambda shard, tensors: TorchFile(shard, Ordered(tensors), release, checkpoint.path),
    )
    export.changes = [change for each in export.outputs if isinstance(each, TorchFile) for change in each.changes]
    export.findings += warnings


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """All the metadata of one safetensors file. Of shards only the format, as other entries may describe one shard."""
    if len(checkpoint.files) == 1:
        return checkpoint.files[0].metadata
    formats = [file.metadata["format"] for file in checkpoint.files if "format" in file.metadata]
    return {"format": formats[0]} if formats else {}
