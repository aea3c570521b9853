"""Plans one `.ckpt` for `load_from_checkpoint`, from the shards of a DeepSpeed or FSDP strategy of Lightning."""

from pathlib import Path

from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.converters.destination import SUFFIXES, Destination
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion, inputs_of
from ckpt_doctor.converters.selection import require_data, select
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import misuse, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.values.tree import Ordered, Value
from ckpt_doctor.frameworks.loops.lightning import META, VERSION, is_saved_by_lightning
from ckpt_doctor.frameworks.needed_objects import find_need
from ckpt_doctor.loaders.formats.file import File

_WRAPPER = "_forward_module."
"""Lightning 1.8 to 2.0 wrapped the module that it gave to DeepSpeed."""
_NOT_CARRIED_OVER = frozenset(
    {
        *("state_dict", "optimizer_states"),
        # What DeepSpeed's engine saves in the same dict.
        *("module", "optimizer", "lr_scheduler", "data_sampler", "random_ltd", "num_experts"),
        *("buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params"),
        *("sparse_tensor_module_names", "csr_tensor_module_names", "skipped_steps", "global_steps", "global_samples"),
        *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config", "ds_version"),
    }
)


def plan_lightning(conversion: Conversion) -> Plan:
    from ckpt_doctor.converters.writers.torch.file import TorchFile

    options, checkpoint = conversion.options, conversion.checkpoint
    if options.max_shard_size is not None:
        raise misuse("--max-shard-size", "--to lightning writes one file", "leave it out")
    checkpoint.require_weights()
    header, destination = _header_file(conversion), _destination(conversion)
    selected = select(checkpoint, options.selection)
    require_data(selected, checkpoint.path)
    state_dict = Ordered((name.removeprefix(_WRAPPER), tensor) for name, tensor in selected.tensors.items())
    root: dict[Value, Value] = {key: value for key, value in header.root.items() if key not in _NOT_CARRIED_OVER}
    root["state_dict"] = state_dict
    release, _, findings = choose_release(options.torch)
    output = TorchFile(destination.path.name, root, release, checkpoint.path)
    if need := find_need(root):
        help = Help("give load_from_checkpoint those hyperparameters as keyword arguments")
        findings = [*findings, need.unmet(header.path, help)]
    return Plan(
        source=checkpoint.path,
        inputs=[*inputs_of(checkpoint, destination), header.source],
        destination=destination,
        outputs=[output],
        tensors=state_dict,
        left_out=[*selected.left_out, *(name for name in checkpoint.left_out if name not in root)],
        changes=output.changes,
        remarks=[*checkpoint.remarks, *selected.remarks, "it has no optimizer state, so resume from the original"],
        findings=[*checkpoint.all_findings, *findings],
    )


def _header_file(conversion: Conversion) -> File:
    """The file with Lightning's own entries: its version, the step, the hyperparameters and so on."""
    checkpoint = conversion.checkpoint
    beside = [folder.files[META] for folder in checkpoint.model_folders if META in folder.files]
    for file in (*checkpoint.files, *map(conversion.files.load, beside)):
        if file.source in beside:
            file.require_intact()
        if is_saved_by_lightning(file.root):
            return file
    lacks = f"no {META}, which Lightning writes last" if checkpoint.kind == "dcp" and not beside else f"no {VERSION}"
    help = Help(
        "if Lightning did not save it, write its weights alone", command("convert", checkpoint.path, "--to", "torch")
    )
    raise refusal(Code.NOT_A_CHECKPOINT, checkpoint.path, f"it is no whole Lightning checkpoint: it has {lacks}", help)


def _destination(conversion: Conversion) -> Destination:
    """The file that `-o` names, or else one in the working directory that is named after the input."""
    output = conversion.options.output
    if output is None:
        named = conversion.file or conversion.folder
        stem = named.name.removesuffix(".ckpt") if named else "model"
        return Destination(Path(f"lightning-{stem}.ckpt"), is_file=True)
    if output.suffix not in SUFFIXES["torch"]:
        raise misuse("-o", "--to lightning writes one file", "give a name that ends in .ckpt")
    return Destination(output, is_file=True)
