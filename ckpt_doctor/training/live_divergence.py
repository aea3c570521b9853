"""Whether a live model has diverged, from a few values of each parameter on every rank."""

from typing import Any

import torch
import torch.distributed as distributed

_FEW_ITEMS = 8


def has_diverged(model: Any, device: Any) -> bool:
    """Whether the first values of some trained parameter are all NaN or infinite. Every rank must call this."""
    samples: dict[tuple[Any, Any, int], list[Any]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.is_floating_point() and not parameter.is_meta:
            sample = _own_share(parameter).reshape(-1)[:_FEW_ITEMS]
            if sample.numel():
                samples.setdefault((sample.device, sample.dtype, sample.numel()), []).append(sample)
    spoiled = any(not torch.stack(alike).isfinite().any(dim=1).all() for alike in samples.values())
    if not (distributed.is_available() and distributed.is_initialized()):
        return spoiled
    anywhere = torch.tensor(int(spoiled), device=device)
    distributed.all_reduce(anywhere)
    return bool(anywhere)


def _own_share(parameter: Any) -> Any:
    """The values that this rank holds."""
    share = getattr(parameter, "ds_tensor", None)
    if share is not None:
        # ZeRO-3 pads the last shares with whatever was in memory.
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        return share.detach()[: max(0, parameter.ds_numel - rank * share.numel())]
    values = parameter.detach()
    return values.to_local() if hasattr(values, "to_local") else values
