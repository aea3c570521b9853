"""The whole weights of a live model, from under its wrappers and from every rank."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FlatParameter, FullStateDictConfig, FullyShardedDataParallel, StateDictType

from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.tensors.names import PARALLEL_ATTRIBUTE, WRAPPER_ATTRIBUTES


def gather_weights(model: Any, *, trainable_only: bool, keep: bool) -> dict[str, Any]:
    """CPU copies under the bare model's names. Every rank must call this; only one that is to `keep` gets any."""
    _refuse_model_parallelism(model)
    trainable = _trainable_names(model) if trainable_only else None
    weights = {}
    with _ready_to_gather(model):
        for wrapped_name, value in model.state_dict(keep_vars=True).items():
            name = _bare_name(model, wrapped_name)
            if trainable is None or name in trainable:
                with _whole(value) as whole:
                    if keep:
                        weights[name] = _copy_on_cpu(whole)
    return weights


def _is_engine(module: Any) -> bool:
    deepspeed = sys.modules.get("deepspeed")  # No engine exists unless the user has imported it.
    return deepspeed is not None and isinstance(module, deepspeed.DeepSpeedEngine)


def _is_parallel_wrapper(module: Any) -> bool:
    return isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel) or _is_engine(module)


def _bare_name(module: Any, name: str) -> str:
    """A name without its wrappers. They sit at any depth, and a layer of the user's may be called `module` too."""
    parts = []
    for part in name.split("."):
        is_wrapped = part in WRAPPER_ATTRIBUTES or (part == PARALLEL_ATTRIBUTE and _is_parallel_wrapper(module))
        if not is_wrapped:
            parts.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(parts)


def _trainable_names(model: Any) -> set[str]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if any(isinstance(parameter, FlatParameter) for parameter in parameters.values()):
        help = "wrap the model with use_orig_params=True, or choose the weights in a transform"
        raise misuse("trainable_only", "FSDP has flattened the parameters, which hides the trainable ones", help)
    return {_bare_name(model, name) for name, parameter in parameters.items() if parameter.requires_grad}


def _refuse_model_parallelism(model: Any) -> None:
    """Refuse a model that DeepSpeed splits. A rank holds part of it under names and shapes that look whole."""
    for module in model.modules():
        if type(module).__module__.startswith("deepspeed."):
            sizes = (
                getattr(module, size, None) for size in ("mp_world_size", "num_stages", "ep_size", "tp_world_size")
            )
            if any(isinstance(size, int) and size > 1 for size in sizes):
                message = "the model is split over ranks by tensor, pipeline or expert parallelism"
                raise misuse("model", message, "use engine.save_checkpoint(), and ckpt-doctor convert on its folder")


@contextmanager
def _ready_to_gather(model: Any) -> Iterator[None]:
    """Put FSDP or a DeepSpeed engine in the state in which its whole parameters can be read."""
    if FullyShardedDataParallel.fsdp_modules(model):
        # With parameters that are on the CPU already, offloading hands out views of freed memory.
        offload = next(model.parameters()).device.type != "cpu"
        config = FullStateDictConfig(offload_to_cpu=offload, rank0_only=offload)
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
            yield
    elif _is_engine(model) and hasattr(model.optimizer, "checkpoint_event_prologue"):
        model.optimizer.checkpoint_event_prologue()  # As ZeRO-3's own saves do: ends the prefetches in flight.
        yield
        model.optimizer.checkpoint_event_epilogue()
    else:
        yield


@contextmanager
def _whole(value: Any) -> Iterator[Any]:
    """Gather a ZeRO-3 parameter or a DTensor from all ranks."""
    if hasattr(value, "ds_id"):
        with sys.modules["deepspeed"].zero.GatheredParameters([value]):
            yield value
    else:
        yield value.detach().full_tensor() if hasattr(value, "full_tensor") else value


def _copy_on_cpu(value: Any) -> Any:
    """Copy a tensor, and pass on anything else for the writer to refuse: failing here would strand other ranks."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value) or value.is_meta:
        return value
    return value.detach().to("cpu", copy=True)
