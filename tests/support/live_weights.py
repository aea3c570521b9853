"""The truth that output is compared with: the weights of the model that is still in memory."""

import torch
from safetensors.torch import load_file


def live_weights(model):
    """The whole state dict, with ZeRO's masters in place of trainable parameters. Every rank must call it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {
        name: (_whole_parameter(parameters[name]) if name in parameters else whole(value)).detach().clone()
        for name, value in model.state_dict().items()
    }


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _whole_parameter(parameter):
    import deepspeed

    if getattr(parameter, "ds_numel", None) == 0:  # ZeRO-3 cannot gather these.
        return torch.zeros(parameter.ds_shape, dtype=parameter.dtype)
    with deepspeed.zero.GatheredParameters([parameter]):
        value = whole(parameter).detach().clone()
    if not value.numel() or not (hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping")):
        return value
    if not parameter.requires_grad:
        return value
    master = deepspeed.utils.safe_get_full_fp32_param(parameter)
    assert torch.equal(master.to(value.dtype), value), "DeepSpeed's accessor disagrees with the live parameter"
    return master


def read_weights(output):
    """A safetensors file, or all those in a folder, by the reference library."""
    paths = sorted(output.glob("*.safetensors")) if output.is_dir() else [output]
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def assert_same_weights(actual, expected):
    assert sorted(actual) == sorted(expected), f"on one side only: {sorted(set(actual) ^ set(expected))}"
    for name, tensor in expected.items():
        assert _exactly(actual[name]) == _exactly(tensor), f"{name}: {actual[name]!r} is not {tensor!r}"


def _exactly(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().flatten().view(torch.uint8).tolist()
