"""Decides every file of a conversion and where it goes, before any weight is read."""

from dataclasses import dataclass, field
from pathlib import Path

from ckpt_doctor.analyzer.choice import choose
from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.converters.commit import Commit
from ckpt_doctor.converters.companions import model_files
from ckpt_doctor.converters.destination import Destination, chosen, default_file, default_folder
from ckpt_doctor.converters.precision import DTYPE_FLAGS, main_dtype
from ckpt_doctor.converters.selection import Selected, Selection, require_data, require_fit, select
from ckpt_doctor.converters.trainer_files import sanitized_file, trainer_files
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.converters.writers.safetensors import SafetensorsFile
from ckpt_doctor.converters.writers.sharding import sharded
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, misuse
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckpt_doctor.core.tensors.recipes import AnyTensor, SpecialTensor, Tensor
from ckpt_doctor.core.values.tree import Ordered, Value, walk
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import locate
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint, WeightChoice
from ckpt_doctor.loaders.layouts.peft import find_adapter
from ckpt_doctor.loaders.saved_state.reader import load_saved_state, read_manifest

_STEMS = {"safetensors": ("model", ".safetensors"), "torch": ("pytorch_model", ".bin")}


@dataclass(frozen=True)
class ConvertOptions:
    """What the user asked for."""

    paths: list[str]
    to: str
    output: Path | None
    choice: WeightChoice
    selection: Selection
    max_shard_size: int | None
    with_state: bool
    torch: str | None

    @property
    def takes_everything(self) -> bool:
        return self.choice.key is None and self.selection == Selection() and self.max_shard_size is None


@dataclass
class Plan:
    checkpoint: Checkpoint
    destination: Destination
    outputs: list[OutputFile] = field(default_factory=list)
    weights_name: str = ""
    is_adapter: bool = False
    tensors: dict[str, AnyTensor] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def commit(self) -> Commit:
        return Commit(self.destination, self.outputs, self.weights_name)


def make_plan(options: ConvertOptions) -> Plan:
    files = FileCache()
    if options.to == "torch" and options.takes_everything and (restoring := _plan_restoring(options, files)):
        return restoring
    checkpoint = choose(options.paths, files, options.choice)
    plan = Plan(checkpoint, _destination(options, checkpoint), remarks=list(checkpoint.remarks))
    if plan.destination.is_file and plan.destination.path.suffix == ".json":
        plan.outputs.append(sanitized_file(checkpoint.files[0], plan.destination.path.name))
        return plan
    plan.findings = [*checkpoint.findings, *(finding for file in checkpoint.files for finding in file.findings)]
    if options.to == "torch" and options.takes_everything and _is_lone_file(options, checkpoint, "torch", "pickle"):
        _add_rewritten(plan, options)
    else:
        _add_weights(plan, options, files)
    if not plan.destination.is_file:
        _add_companions(plan, files)
    return plan


def _is_lone_file(options: ConvertOptions, checkpoint: Checkpoint, *kinds: str) -> bool:
    return checkpoint.kind in kinds and locate(options.paths[0])[1] is not None


def _destination(options: ConvertOptions, checkpoint: Checkpoint) -> Destination:
    is_state = checkpoint.kind == "trainer-state"
    if (
        options.output
        and options.output.suffix == ".json"
        and (is_state or checkpoint.path.endswith(names.TRAINING_ARGS))
    ):
        return Destination(options.output, is_file=True)
    if is_state:
        raise misuse("-o", "a Trainer state is written as one JSON file", "name it, as in -o state.json")
    if options.output:
        destination = chosen(options.output, options.to)
        if destination.is_file and options.with_state:
            raise misuse("-o", "--with-state writes several files", "give a folder")
        return destination
    is_one_file = not options.with_state and options.max_shard_size is None
    if is_one_file and _is_lone_file(options, checkpoint, "torch", "pickle", "torchscript"):
        return default_file(checkpoint, options.to)
    return default_folder(options.paths[0], checkpoint, options.to)


def _torch_file(plan: Plan, options: ConvertOptions, name: str, root: Value) -> OutputFile:
    from ckpt_doctor.converters.writers.torch.file import TorchFile

    release, _, warnings = choose_release(options.torch)
    file = TorchFile(name, root, release, plan.checkpoint.path)
    plan.changes += file.changes
    plan.findings += warnings
    return file


def _add_rewritten(plan: Plan, options: ConvertOptions) -> None:
    """Everything in one torch file, not only its weights."""
    (file,) = plan.checkpoint.files
    file.require_intact()
    name = plan.destination.path.name if plan.destination.is_file else file.source.name
    plan.outputs.append(_torch_file(plan, options, name, file.root))
    require_proportionate(plan.outputs[0].size, file.source.size, file.path)
    plan.tensors = _tensors_in(file.root)
    plan.findings += plan.checkpoint.faults


def _tensors_in(root: Value) -> dict[str, AnyTensor]:
    return {name: value for name, value in walk(root) if isinstance(value, (Tensor, SpecialTensor))}


def _add_weights(plan: Plan, options: ConvertOptions, files: FileCache) -> None:
    checkpoint = plan.checkpoint
    if not _is_state_only(options, checkpoint):
        checkpoint.require_weights()
        adapter = find_adapter(checkpoint, files)
        plan.is_adapter = bool(adapter) or checkpoint.files[0].source.name.startswith("adapter_model")
        selected = select(checkpoint, options.selection, adapter)
        plan.tensors = selected.tensors
        plan.remarks += selected.remarks + _size_hint(plan, options)
        plan.left_out = selected.left_out + checkpoint.left_out
        plan.outputs += _weight_files(plan, options, selected)
    if options.with_state:
        from ckpt_doctor.converters.saved_state.writer import state_files

        written = {name: tensor for name, tensor in plan.tensors.items() if isinstance(tensor, Tensor)}
        outputs, remarks = state_files(checkpoint, files, written)
        plan.outputs += outputs
        plan.remarks += remarks
        plan.left_out = []


def _is_state_only(options: ConvertOptions, checkpoint: Checkpoint) -> bool:
    """With the state, a file needs no weights, and its several sets are all kept."""
    if not options.with_state or options.choice.key or checkpoint.faults or checkpoint.state is None:
        return False
    return checkpoint.undecided is not None and checkpoint.undecided.code in (Code.NO_WEIGHTS, Code.AMBIGUOUS)


def _weights_name(plan: Plan, options: ConvertOptions, selected: Selected) -> str:
    if plan.destination.is_file:
        return plan.destination.path.name
    stem, suffix = _STEMS[options.to]
    if plan.is_adapter:
        return f"adapter_model{suffix}"
    if plan.checkpoint.files[0].source.name.startswith("diffusion_pytorch_model"):
        return f"diffusion_pytorch_model{suffix}"
    return stem + suffix


def _weight_files(plan: Plan, options: ConvertOptions, selected: Selected) -> list[OutputFile]:
    checkpoint, destination = plan.checkpoint, plan.destination
    plan.weights_name = _weights_name(plan, options, selected)
    require_data(selected, checkpoint.path)
    if options.to == "safetensors":
        require_fit(selected, checkpoint.path)
    metadata = (checkpoint.files[0].metadata if len(checkpoint.files) == 1 else {}) | selected.dropped_ties

    def make(name: str, tensors: dict[str, Value]) -> OutputFile:
        if options.to == "torch":
            return _torch_file(plan, options, name, Ordered(tensors))
        return SafetensorsFile(name, tensors, metadata)

    # PEFT reads no shards.
    outputs = sharded(plan.weights_name, selected.tensors, None if plan.is_adapter else options.max_shard_size, make)
    if destination.is_file and len(outputs) > 1:
        raise misuse("-o", f"--max-shard-size asks for {len(outputs) - 1} files", "give a folder")
    return outputs


def _size_hint(plan: Plan, options: ConvertOptions) -> list[str]:
    trained, written = plan.checkpoint.training_dtype, main_dtype(plan.tensors)
    if options.selection.dtype or written != FLOAT32 or trained not in (BFLOAT16, FLOAT16):
        return []
    flag = next(flag for flag, dtype in DTYPE_FLAGS.items() if dtype == trained)
    hint = f"these are the fp32 masters of a run in {flag}; for half the size"
    if len(options.paths) > 1 or options.with_state or not options.takes_everything:
        return [f"{hint}, add --dtype {flag}"]  # A command of ours would lack the other paths and flags.
    return [Help(f"{hint}", command("convert", plan.checkpoint.path, "--to", options.to, "--dtype", flag))]


def _add_companions(plan: Plan, files: FileCache) -> None:
    """The config, the tokenizer and Trainer's files, unless the output goes into their own folder."""
    model_folders = plan.checkpoint.model_folders
    if any(home.identity == str(plan.destination.path.resolve()) for home in model_folders):
        return
    plan.outputs += model_files(model_folders, main_dtype(plan.tensors), plan.findings)
    if first := next(
        (home for home in model_folders if home.files.keys() & {names.TRAINER_STATE, names.TRAINING_ARGS}), None
    ):
        outputs, findings = trainer_files(first, files)
        plan.outputs += outputs
        plan.findings += findings
    if plan.weights_name and not any(output.name.startswith("state/") for output in plan.outputs):
        plan.left_out += [name for home in model_folders for name in home.files if _is_resume_state(name)]


def _is_resume_state(name: str) -> bool:
    return bool(names.STATE_FILE.fullmatch(name)) and name != names.TRAINING_ARGS


def _plan_restoring(options: ConvertOptions, files: FileCache) -> Plan | None:
    """The output of `--with-state`, back as the files that it was made from."""
    folder, file = locate(options.paths[0])
    if folder is None or file is not None or len(options.paths) > 1 or read_manifest(folder) is None:
        return None
    from ckpt_doctor.converters.saved_state.restore import restored_files

    release, _, warnings = choose_release(options.torch)
    outputs, changes = restored_files(folder, files, release) or ([], [])
    checkpoint = Checkpoint(folder.path, "saved-state", "saved state", model_folders=[folder])
    destination = (
        chosen(options.output, "torch") if options.output else default_folder(folder.path, checkpoint, "torch")
    )
    if destination.is_file:
        if len(outputs) != 1:
            raise misuse("-o", f"the saved state is of {len(outputs)} files", "give a folder")
        outputs[0].name = destination.path.name
    tensors = _tensors_in(load_saved_state(folder, files))
    return Plan(checkpoint, destination, outputs, tensors=tensors, changes=changes, findings=warnings)
