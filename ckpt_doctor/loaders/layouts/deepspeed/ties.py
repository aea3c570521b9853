"""Gives every name of the state_dict its tensor. Optimizer files know each parameter under one name only."""

from collections.abc import Hashable, Mapping

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import refusal
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.tensors.sampling import rounds_to
from ckpt_doctor.loaders.layouts.deepspeed.records import ModelStates

TIED_LAYERS = "tied_modules."
ONLY_IN_PARAMETER_NAMES = "_checkpoint_wrapped_module."


def stored_names(
    model: ModelStates, module_weights: Mapping[str, AnyTensor], stored: list[str], stage: int
) -> dict[str, str]:
    """For each name of the state_dict that is one of the `stored` parameters, the name that it is stored under."""
    found = {}
    for name in stored:
        spelled = name if name in module_weights else name.replace(ONLY_IN_PARAMETER_NAMES, "")
        if spelled in module_weights:
            found[spelled] = name
    # Shared storage comes first: `shared_params` misses reused modules, and ties all empty parameters.
    owners = {_memory(module_weights[spelled], stage): name for spelled, name in found.items()}
    for alias, copy in module_weights.items():
        if alias in found:
            continue
        memory, owner = _memory(copy, stage), model.shared.get(alias)
        if memory is not None and memory in owners:
            found[alias] = owners[memory]
        elif owner is not None and owner in found and _may_be_tied(copy, module_weights[owner], stage):
            found[alias] = found[owner]
    return found


def _memory(copy: AnyTensor, stage: int) -> Hashable:
    """A key that is equal for tied tensors, or None where storage tells nothing."""
    if not isinstance(copy, Tensor):
        return None
    if stage == 3:
        return copy.pieces[0].storage  # Placeholders share a storage exactly when they are tied.
    return copy.identity if copy.numel else None


def _may_be_tied(copy: AnyTensor, owner: AnyTensor, stage: int) -> bool:
    return copy.shape == owner.shape and (stage == 3 or copy.numel > 0)


def tied_layer_masters(
    module_weights: Mapping[str, AnyTensor], stages: list[dict[str, Tensor]]
) -> dict[str, tuple[str, Tensor]]:
    """For each weight of a tied pipeline layer, the name of its master and that master.

    No file maps a pipeline's `tied_modules.<key>` to layer indices, so the values have to tell.
    """
    # Only the `tied_weight_attr` is the same in all stages: a tied layer's bias is often each stage's own.
    tied = [(name, master) for stage in stages for name, master in stage.items() if name.startswith(TIED_LAYERS)]
    found = {}
    for name, copy in module_weights.items():
        if not isinstance(copy, Tensor):
            continue
        inner = name.partition(".")[2]
        matches = [
            (key, master)
            for key, master in tied
            if key.split(".", 2)[-1] == inner and master.shape == copy.shape and rounds_to(master, copy)
        ]
        keys = sorted({key for key, _ in matches})
        if len(keys) > 1:
            message = f"{name} equals both {keys[0]} and {keys[1]} in 16 bits, so its master cannot be told"
            path = copy.pieces[0].storage.source.path
            raise refusal(Code.AMBIGUOUS, path, message, "take the 16-bit copy with --weights module")
        if matches:
            found[name] = matches[0]
    return found
