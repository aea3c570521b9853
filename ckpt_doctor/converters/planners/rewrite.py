"""Plans all of one torch file anew, not only its weights, so that it loads without an allowlist."""

from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.converters.commit_order import model_order
from ckpt_doctor.converters.companions import companions_of
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion, inputs_of
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.limits import require_proportionate
from ckpt_doctor.core.tensors.recipes import AnyTensor, SpecialTensor, Tensor
from ckpt_doctor.core.values.tree import Value, walk
from ckpt_doctor.frameworks.needed_objects import find_need


def plan_rewrite(conversion: Conversion) -> Plan:
    from ckpt_doctor.converters.writers.torch.file import TorchFile

    checkpoint, destination = conversion.checkpoint, conversion.destination
    (file,) = checkpoint.files
    file.require_intact()
    release, _, warnings = choose_release(conversion.options.torch)
    name = destination.path.name if destination.is_file else file.source.name
    rewritten = TorchFile(name, file.root, release, checkpoint.path)
    require_proportionate(rewritten.size, file.source.size, file.path)
    tensors = tensors_in(file.root)
    companions, problems = companions_of(checkpoint.model_folders, tensors, destination, conversion.files)
    if need := find_need(file.root):
        help = Help("for that loader, keep the original and allow its objects", command("allowlist", file.path))
        problems.append(need.unmet(file.path, help))
    outputs = [rewritten, *companions]
    return Plan(
        source=checkpoint.path,
        inputs=inputs_of(checkpoint, destination),
        destination=destination,
        outputs=outputs,
        order=model_order(outputs, name),
        tensors=tensors,
        changes=rewritten.changes,
        remarks=checkpoint.remarks,
        findings=[*checkpoint.all_findings, *warnings, *checkpoint.faults, *problems],
    )


def tensors_in(root: Value) -> dict[str, AnyTensor]:
    """Every tensor in a tree, by its dotted place."""
    return {name: value for name, value in walk(root) if isinstance(value, (Tensor, SpecialTensor))}
