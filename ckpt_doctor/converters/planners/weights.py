"""Plans a checkpoint's weights as one model, with the files that describe it and perhaps the training state."""

from dataclasses import replace

from ckpt_doctor.converters.commit_order import model_order, whole_models_in
from ckpt_doctor.converters.companions import companions_of, lies_in
from ckpt_doctor.converters.description import Description, describe
from ckpt_doctor.converters.model_files import ModelFile, model_file
from ckpt_doctor.converters.output_checks import check_wholeness
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion, inputs_of
from ckpt_doctor.converters.planners.export import dense, export_weights
from ckpt_doctor.converters.precision import DTYPE_FLAGS, main_dtype
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity, misuse, refusal, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckpt_doctor.core.text import fold_numbers, listed, quote
from ckpt_doctor.frameworks.libraries.adapters import Adapter, find_adapter, is_whole_peft_model
from ckpt_doctor.frameworks.libraries.peft import PEFT
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.names import CONFIG
from ckpt_doctor.loaders.discovery.tags import LATEST
from ckpt_doctor.loaders.layouts.weights import Reason


def plan_weights(conversion: Conversion) -> Plan:
    checkpoint, destination = conversion.checkpoint, conversion.destination
    description = describe(checkpoint.model_folders, conversion.options.config)
    plan = Plan(
        source=checkpoint.path,
        inputs=[*inputs_of(checkpoint, destination), *description.files.values()],
        destination=destination,
        outputs=[],
        remarks=conversion.remarks,
        findings=checkpoint.all_findings,
    )
    weights_name = ""
    if not _is_state_only(conversion):
        checkpoint.require_weights()
        plan = replace(plan, findings=[*plan.findings, *check_wholeness(description, checkpoint)])
        adapter = _adapter(conversion, description)
        file = _model_file(conversion, description, adapter)
        description = _description_for(file, description, adapter, conversion)
        weights_name = destination.path.name if destination.is_file else file.name
        plan, description = _with_weights(plan, conversion, file, description, adapter)
    companions, problems = companions_of(
        checkpoint.model_folders, plan.tensors, destination, conversion.files, description
    )
    if conversion.options.with_state:
        plan = _with_state(plan, conversion, companions)
    elif not destination.is_file and not lies_in(destination, checkpoint.model_folders):
        plan = replace(plan, left_out=[*plan.left_out, *_not_carried_over(conversion, companions)])
    outputs = [*plan.outputs, *companions]
    # A file that is left out is no fault of the output as well.
    unusable = {problem.path for problem in problems}
    findings = [each for each in plan.findings if each.path not in unusable]
    return replace(plan, outputs=outputs, order=model_order(outputs, weights_name), findings=[*findings, *problems])


def _is_state_only(conversion: Conversion) -> bool:
    """Whether only the state is written. With `--with-state` a file needs no weights, and several sets are all kept."""
    options, checkpoint = conversion.options, conversion.checkpoint
    if not options.with_state or options.choice.key or checkpoint.state is None:
        return False
    return checkpoint.lacks_weights(Reason.NONE, Reason.SEVERAL)


def _adapter(conversion: Conversion, description: Description) -> Adapter | None:
    """Without an adapter's config, a PEFT model stays whole if one file, its state or certain names are asked for."""
    options = conversion.options
    given = description.files.get(PEFT.config) if options.config is not None else None
    adapter = find_adapter(conversion.checkpoint, conversion.files, given)
    if adapter is None or adapter.config is not None:
        return adapter
    is_by_name = bool(options.selection.include or options.selection.exclude or options.selection.renaming.parts)
    return None if conversion.destination.is_file or options.with_state or is_by_name else adapter


def _model_file(conversion: Conversion, description: Description, adapter: Adapter | None) -> ModelFile:
    """The name that the model's library looks for. A variant stays one."""
    format = conversion.options.format
    if adapter:
        return ModelFile(PEFT, format)
    source = model_file(conversion.checkpoint.files[0].source.name)
    if source is None:
        return ModelFile(description.library, format)
    if not source.is_adapter and description.config:
        is_known = "model_type" in description.config or "_class_name" in description.config
        source = source._replace(library=description.library) if is_known else source
    return source._replace(format=format)


def _description_for(
    file: ModelFile, description: Description, adapter: Adapter | None, conversion: Conversion
) -> Description:
    """Only one of the two configs may lie in a folder, or `from_pretrained` looks for both kinds of weights."""
    if conversion.options.with_state:
        return description
    if not file.is_adapter:
        return description.without(PEFT.config)
    files = dict(description.without(CONFIG).files)
    if adapter and adapter.config:
        files[PEFT.config] = adapter.config
    return replace(description, files=files)


def _with_weights(
    plan: Plan, conversion: Conversion, file: ModelFile, description: Description, adapter: Adapter | None
) -> tuple[Plan, Description]:
    """The plan with the weight files, and the files that describe those."""
    options, checkpoint, destination = conversion.options, conversion.checkpoint, plan.destination
    export = export_weights(
        checkpoint,
        destination.path.name if destination.is_file else file.name,
        Description({}) if destination.is_file else description,
        options,
        conversion.files,
        adapter=adapter,
        may_shard=not file.is_adapter,  # PEFT reads no shards.
    )
    if destination.is_file and len(export.outputs) > 1:
        raise misuse("-o", f"--max-shard-size asks for {len(export.outputs) - 1} files", "give a folder")
    selected = export.selected
    plan = replace(plan, tensors=selected.tensors)
    findings, remarks = [*plan.findings, *export.findings], [*plan.remarks, *selected.remarks]
    if adapter:
        plan = replace(plan, inputs=[*plan.inputs, *filter(None, (adapter.frozen_source, adapter.config))])
        if not adapter.missing:
            findings = list(map(_for_whole_adapter, findings))
    if file.is_adapter:
        findings += _base_in_destination(plan)
    if not destination.is_file:
        if not file.is_adapter:
            findings += _peft_model_as_whole(plan, options.to)
        findings += _without_config(conversion, file, export.description)
        if not export.is_foreign:
            remarks += _folder_hints(conversion, file, export.description)
    return replace(
        plan,
        outputs=export.outputs,
        left_out=[*selected.left_out, *checkpoint.left_out],
        changes=export.changes,
        remarks=[*remarks, *_size_hint(conversion, plan)],
        findings=findings,
    ), export.description


def _for_whole_adapter(finding: Finding) -> Finding:
    """That a LoRA run did not save its frozen base model is no warning, since the adapter does not need it."""
    return replace(finding, severity=Severity.NOTE) if finding.code == Code.PARTIAL_WEIGHTS else finding


def _base_in_destination(plan: Plan) -> list[Finding]:
    """Warn of a whole model in an adapter's folder. It is not removed, as it may be the base that was meant."""
    models = whole_models_in(plan.destination.path)
    if not models:
        return []
    message = f"it also has {listed(fold_numbers(models))}, which from_pretrained may take as the adapter's base"
    help = "unless that is the base model, move it away"
    return [warning(Code.OUTPUT_EXISTS, str(plan.destination.path), message, help)]


def _peft_model_as_whole(plan: Plan, to: str) -> list[Finding]:
    """Object to PEFT's live names in a model's file, which loads with random weights in place of all of them."""
    if not is_whole_peft_model(plan.tensors):
        return []
    message = "it is a whole PEFT model whose adapter was not taken out, so from_pretrained would not find its weights"
    help = f"give its {PEFT.config} with --config, or load it with load_state_dict and call PEFT's save_pretrained"
    if to == "hf":
        raise refusal(Code.MODEL_MISMATCH, plan.source, message, help)
    return [warning(Code.MODEL_MISMATCH, plan.source, message, help)]


def _without_config(conversion: Conversion, file: ModelFile, description: Description) -> list[Finding]:
    """Warn if a folder that was asked for as a model lacks its config. No library can open such a folder."""
    path, config = conversion.checkpoint.path, file.library.config
    if config in description.files or (conversion.destination.path / config).exists():
        return []
    if file.is_adapter:
        message = f"it is a PEFT adapter without its {config}, which has settings that the weights do not show"
        help = (
            f"give the run's {config} with --config; to keep the base model's weights too, which matters if any"
            " of them was trained, name one file with -o"
        )
        if conversion.options.to == "hf":
            raise refusal(Code.MISSING_FILE, path, message, f"give the run's {config} with --config")
        return [warning(Code.MISSING_FILE, path, message, help)]
    if conversion.options.to != "hf":
        return []
    message = f"it has no {config}, so from_pretrained cannot open the output, and the tensors keep their names"
    return [warning(Code.MISSING_FILE, path, message, "add --config with the base model's folder or hf:// path")]


def _folder_hints(conversion: Conversion, file: ModelFile, description: Description) -> list[str]:
    hints = []
    if file.variant:
        hints.append(f"this is the variant {quote(file.variant)}, which from_pretrained opens only if given variant=")
    has_config = CONFIG in description.files or (conversion.destination.path / CONFIG).exists()
    if not has_config and not file.is_adapter and conversion.options.to != "hf":
        hints.append(f"the folder has no {CONFIG}; for from_pretrained, add --config with the base model's folder")
    return hints


def _size_hint(conversion: Conversion, plan: Plan) -> list[str]:
    """Tell how to get the 16-bit model, if the output is the fp32 masters of a 16-bit run."""
    options, trained = conversion.options, conversion.checkpoint.training_dtype
    if options.selection.dtype or trained not in (BFLOAT16, FLOAT16) or main_dtype(plan.tensors) != FLOAT32:
        return []
    if options.to == "hf":
        return []
    flag = next(flag for flag, dtype in DTYPE_FLAGS.items() if dtype == trained)
    hint = f"these are the fp32 masters of a run in {flag}; for half the size"
    if len(options.paths) > 1 or options.with_state or options.config or not options.takes_everything:
        return [f"{hint}, add --dtype {flag}"]  # A command of ours would lack the other paths and flags.
    return [Help(hint, command("convert", conversion.checkpoint.path, "--to", options.to, "--dtype", flag))]


def _with_state(plan: Plan, conversion: Conversion, companions: list[OutputFile]) -> Plan:
    """The plan with the files under state/. What is left out is then only what neither they nor the companions keep."""
    from ckpt_doctor.converters.saved_state.writer import plan_state

    checkpoint = conversion.checkpoint
    if conversion.manifest is not None:
        message = "it is already an output of --with-state, and a second one would lack its state"
        help = Help(
            "restore it first, and convert that", command("convert", conversion.options.paths[0], "--to", "torch")
        )
        raise misuse(conversion.options.paths[0], message, help)
    state = plan_state(checkpoint, conversion.files, dense(plan.tensors), whole_folder=conversion.file is None)
    copied = {output.name for output in companions}
    left_out = [name for name in state.passed_over if name not in copied]
    return replace(
        plan,
        inputs=[*plan.inputs, *state.inputs],
        outputs=[*plan.outputs, *state.outputs],
        left_out=[] if lies_in(plan.destination, checkpoint.model_folders) else left_out,
        remarks=[*plan.remarks, *state.remarks],
    )


def _not_carried_over(conversion: Conversion, companions: list[OutputFile]) -> list[str]:
    """The files and folders beside the weights that the output lacks, other than copies of the same weights."""
    checkpoint = conversion.checkpoint
    carried = {output.name.partition("/")[0] for output in companions} | {names.TRAINING_ARGS, LATEST}
    read = {file.path for file in checkpoint.files}
    left_out = []
    for folder in checkpoint.model_folders:
        for name, source in folder.files.items():
            file = model_file(name)
            is_copy = file is not None and not file.variant
            if name not in carried and source.path not in read and not is_copy and not name.startswith("."):
                left_out.append(name)
        for name, child in folder.folders.items():
            is_read = any(path.startswith(child.join("")) for path in read)
            if name not in carried and not is_read and not names.is_ignored_folder(name):
                left_out.append(f"{name}/")
    return list(dict.fromkeys(left_out))
