"""Plans a checkpoint's weights as a state dict, with the files that describe it and perhaps the training state."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.converters.commit_order import model_order, whole_models_in
from ckpt_doctor.converters.companions import companions_of, lies_in
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion, inputs_of
from ckpt_doctor.converters.precision import DTYPE_FLAGS, main_dtype
from ckpt_doctor.converters.selection import Selected, require_data, require_fit, select
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.sharding import sharded
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, misuse, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.core.values.tree import Ordered
from ckpt_doctor.frameworks.libraries.adapters import find_adapter
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint
from ckpt_doctor.loaders.layouts.weights import Reason

_MODEL_FILES = {"safetensors": ("model", ".safetensors"), "torch": ("pytorch_model", ".bin")}


def plan_weights(conversion: Conversion) -> Plan:
    checkpoint, destination = conversion.checkpoint, conversion.destination
    plan = Plan(
        source=checkpoint.path,
        inputs=inputs_of(checkpoint, destination),
        destination=destination,
        outputs=[],
        remarks=checkpoint.remarks,
        findings=conversion.findings,
    )
    weights_name = ""
    if not _is_state_only(conversion):
        plan, weights_name = _with_weights(plan, conversion)
    companions, problems = companions_of(checkpoint.model_folders, plan.tensors, destination, conversion.files)
    if conversion.options.with_state:
        plan = _with_state(plan, conversion, companions)
    elif not destination.is_file and not lies_in(destination, checkpoint.model_folders):
        plan = replace(plan, left_out=[*plan.left_out, *_resume_state_beside(checkpoint)])
    outputs = [*plan.outputs, *companions]
    return replace(
        plan, outputs=outputs, order=model_order(outputs, weights_name), findings=[*plan.findings, *problems]
    )


def _is_state_only(conversion: Conversion) -> bool:
    """Whether only the state is written. With `--with-state` a file needs no weights, and several sets are all kept."""
    options, checkpoint = conversion.options, conversion.checkpoint
    if not options.with_state or options.choice.key or checkpoint.state is None:
        return False
    return checkpoint.lacks_weights(Reason.NONE, Reason.SEVERAL)


def _with_weights(plan: Plan, conversion: Conversion) -> tuple[Plan, str]:
    """The plan with the weight files, and the name that those are loaded by."""
    options, checkpoint, destination = conversion.options, conversion.checkpoint, plan.destination
    checkpoint.require_weights()
    adapter = find_adapter(checkpoint, conversion.files)
    selected = select(checkpoint, options.selection, adapter)
    require_data(selected, checkpoint.path)
    if adapter and adapter.frozen_source:
        plan = replace(plan, inputs=[*plan.inputs, adapter.frozen_source])
    is_adapter = adapter is not None or checkpoint.files[0].source.name.startswith("adapter_model")
    name = destination.path.name if destination.is_file else _model_file_name(checkpoint, options.to, is_adapter)
    shard_size = None if is_adapter else options.max_shard_size  # PEFT reads no shards.

    changes: list[str] = []
    findings = _base_in_destination(plan) if is_adapter else []
    if options.to == "safetensors":
        require_fit(selected, checkpoint.path)
        metadata = _metadata(checkpoint) | selected.dropped_ties
        outputs = sharded(name, _dense(selected.tensors), shard_size, partial(SafetensorsFile, metadata=metadata))
    else:
        from ckpt_doctor.converters.writers.torch.file import TorchFile

        release, _, warnings = choose_release(options.torch)
        outputs = sharded(
            name,
            selected.tensors,
            shard_size,
            lambda shard, tensors: TorchFile(shard, Ordered(tensors), release, checkpoint.path),
        )
        changes = [change for output in outputs if isinstance(output, TorchFile) for change in output.changes]
        findings += warnings
    if destination.is_file and len(outputs) > 1:
        raise misuse("-o", f"--max-shard-size asks for {len(outputs) - 1} files", "give a folder")
    return replace(
        plan,
        outputs=outputs,
        tensors=selected.tensors,
        left_out=[*selected.left_out, *checkpoint.left_out],
        changes=changes,
        remarks=[*plan.remarks, *selected.remarks, *_size_hint(conversion, selected)],
        findings=[*plan.findings, *findings],
    ), name


def _model_file_name(checkpoint: Checkpoint, to: str, is_adapter: bool) -> str:
    """The name that the model's library looks for."""
    stem, suffix = _MODEL_FILES[to]
    if is_adapter:
        stem = "adapter_model"
    elif checkpoint.files[0].source.name.startswith("diffusion_pytorch_model"):
        stem = "diffusion_pytorch_model"
    return stem + suffix


def _dense(tensors: Mapping[str, AnyTensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """All the metadata of one safetensors file. Of shards only the format, as other entries may describe one shard."""
    if len(checkpoint.files) == 1:
        return checkpoint.files[0].metadata
    formats = [file.metadata["format"] for file in checkpoint.files if "format" in file.metadata]
    return {"format": formats[0]} if formats else {}


def _base_in_destination(plan: Plan) -> list[Finding]:
    """Warn of a whole model in an adapter's folder. It is not removed, as it may be the base that was meant."""
    models = whole_models_in(plan.destination.path)
    if not models:
        return []
    message = f"it also has {listed(fold_numbers(models))}, which from_pretrained may take as the adapter's base"
    help = "unless that is the base model, move it away"
    return [warning(Code.OUTPUT_EXISTS, str(plan.destination.path), message, help)]


def _size_hint(conversion: Conversion, selected: Selected) -> list[str]:
    """Tell how to get the 16-bit model, if the output is the fp32 masters of a 16-bit run."""
    options, trained = conversion.options, conversion.checkpoint.training_dtype
    if options.selection.dtype or trained not in (BFLOAT16, FLOAT16) or main_dtype(selected.tensors) != FLOAT32:
        return []
    flag = next(flag for flag, dtype in DTYPE_FLAGS.items() if dtype == trained)
    hint = f"these are the fp32 masters of a run in {flag}; for half the size"
    if len(options.paths) > 1 or options.with_state or not options.takes_everything:
        return [f"{hint}, add --dtype {flag}"]  # A command of ours would lack the other paths and flags.
    return [Help(hint, command("convert", conversion.checkpoint.path, "--to", options.to, "--dtype", flag))]


def _with_state(plan: Plan, conversion: Conversion, companions: list[OutputFile]) -> Plan:
    """The plan with the files under state/. What is left out is then only what neither they nor the companions keep."""
    from ckpt_doctor.converters.saved_state.writer import plan_state

    checkpoint = conversion.checkpoint
    state = plan_state(checkpoint, conversion.files, _dense(plan.tensors), whole_folder=conversion.file is None)
    copied = {output.name for output in companions}
    left_out = [name for name in state.passed_over if name not in copied]
    return replace(
        plan,
        inputs=[*plan.inputs, *state.inputs],
        outputs=[*plan.outputs, *state.outputs],
        left_out=[] if lies_in(plan.destination, checkpoint.model_folders) else left_out,
        remarks=[*plan.remarks, *state.remarks],
    )


def _resume_state_beside(checkpoint: Checkpoint) -> list[str]:
    """The optimizer's and such files. The training arguments are not among them, as they are written as JSON."""
    beside = (name for folder in checkpoint.model_folders for name in folder.files)
    return [name for name in beside if names.STATE_FILE.fullmatch(name) and name != names.TRAINING_ARGS]
