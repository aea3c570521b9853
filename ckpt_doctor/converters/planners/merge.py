"""Plans a LoRA adapter added to its base model, as a folder for `from_pretrained`."""

from dataclasses import replace

from ckpt_doctor.converters.commit_order import model_order
from ckpt_doctor.converters.companions import lies_in
from ckpt_doctor.converters.options import ConvertOptions
from ckpt_doctor.converters.output_checks import check_values
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion, inputs_of
from ckpt_doctor.converters.precision import as_held
from ckpt_doctor.converters.selection import Selection
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.sharding import sharded
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.frameworks.libraries.adapters import Adapter, find_adapter
from ckpt_doctor.loaders.discovery.names import ADAPTER_CONFIG
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_WEIGHTS = "model.safetensors"


def plan_merge(conversion: Conversion) -> Plan:
    # These import numpy, which a plain copy does without.
    from ckpt_doctor.converters.merging.base import open_base
    from ckpt_doctor.converters.merging.files import further_modules, merged_files
    from ckpt_doctor.converters.merging.merge import merge
    from ckpt_doctor.converters.merging.settings import read_settings

    options, checkpoint, destination = conversion.options, conversion.checkpoint, conversion.destination
    _require_whole_model(options)
    checkpoint.require_weights()
    adapter = find_adapter(checkpoint, conversion.files)
    config = _adapter_config(checkpoint, adapter)
    settings = read_settings(config)
    tensors, inputs = checkpoint.weights, [config]
    if adapter:
        adapter.require_whole()
        tensors = adapter.tensors(as_held(checkpoint))
        if adapter.frozen_source:
            inputs.append(adapter.frozen_source)
    base = open_base(options.merge_into or "", conversion.files)
    if lies_in(destination, [*checkpoint.model_folders, *base.checkpoint.model_folders]):
        message = "it is the folder of the adapter or of the base, which a merge never changes"
        raise refusal(Code.OUTPUT_EXISTS, str(destination.path), message, "choose another output with -o")

    merged = merge(tensors, settings, base, options.selection.dtype, checkpoint.path)
    weights = sharded(_WEIGHTS, merged.weights, options.shard_size, SafetensorsFile)
    modules = further_modules(merged, base, checkpoint)
    companions, problems = merged_files(merged, base, checkpoint, modules, str(destination.path))
    problems += check_values(checkpoint, conversion.files)
    outputs = [*weights, *companions]
    inputs += modules.values()
    copied = {f"{name.partition('/')[0]}/" for name in modules if "/" in name}
    remarks = [*conversion.remarks, *base.checkpoint.remarks]
    remarks = [each for each in remarks if copied.isdisjoint(each.replace(",", "").split())]  # They were taken.
    return Plan(
        source=checkpoint.path,
        inputs=[*inputs_of(checkpoint, destination), *inputs_of(base.checkpoint, destination), *inputs],
        destination=destination,
        outputs=outputs,
        order=model_order(outputs, _WEIGHTS),
        tensors=merged.outline,
        left_out=merged.left_out,
        changes=merged.changes,
        remarks=[*remarks, *base.remarks(settings.base)],
        findings=[*checkpoint.all_findings, *base.checkpoint.all_findings, *settings.findings, *problems],
    )


def _require_whole_model(options: ConvertOptions) -> None:
    if not options.merge_into:
        raise misuse("--merge-into", "it is empty", "give the base model's folder, or its hf:// path")
    if options.config is not None:
        raise misuse("--config", "--merge-into takes the config of the base", "leave it out")
    if replace(options.selection, dtype=None, drop_tied=False) != Selection():
        message = "it writes the whole model under the base's names, so no flag can select or rename weights"
        raise misuse("--merge-into", message, "merge first, then convert the result")


def _adapter_config(checkpoint: Checkpoint, adapter: Adapter | None) -> Source:
    if adapter and adapter.config:
        return adapter.config
    for folder in checkpoint.model_folders:
        if ADAPTER_CONFIG in folder.files:
            return folder.files[ADAPTER_CONFIG]
    message = f"no {ADAPTER_CONFIG} lies beside it, and only that file gives a LoRA's scale"
    help = f"give the adapter as PATH and its base after --merge-into, or copy the run's {ADAPTER_CONFIG} here"
    raise refusal(Code.MISSING_FILE, checkpoint.path, message, help)
