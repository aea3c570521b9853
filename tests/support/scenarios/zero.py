"""DeepSpeed with data parallelism only."""

import torch

from tests.support.deepspeed_runs import Awkward, batch, start_engine, take_steps, three_groups
from tests.support.live_weights import live_weights
from tests.support.scenarios.scenario import Scenario

EVERYTHING = {"frozen": True, "reused": True, "empty": True}
FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}
BF16_MASTERS = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def save_zero(folder, *, model=(), steps=2, seed=0, exclude_frozen=False, overflow=False, **options):
    torch.manual_seed(seed)
    engine = start_engine(Awkward(**dict(model)), **options)
    if overflow:
        engine.backward(engine(batch(0)) * 1e30)
        engine.step()
        assert engine.skipped_steps == 1
    take_steps(engine, steps)
    engine.save_checkpoint(folder, exclude_frozen_parameters=exclude_frozen)
    read = _round_robin_weights if getattr(engine.optimizer, "round_robin_gradients", False) else _weights
    # Before stage 3, DeepSpeed removes a frozen parameter under its first name only.
    parameters = engine.module.named_parameters(remove_duplicate=engine.zero_optimization_stage() < 3)
    left_out = {name for name, parameter in parameters if exclude_frozen and not parameter.requires_grad}
    return {name: value for name, value in read(engine).items() if name not in left_out}


def _weights(engine):
    """DeepSpeed's accessor widens 16-bit masters."""
    dtype = getattr(engine.optimizer, "master_weights_and_grads_dtype", torch.float32)
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    weights = live_weights(engine.module)
    return {n: value.to(dtype) if n in parameters and dtype.itemsize == 2 else value for n, value in weights.items()}


def _round_robin_weights(engine):
    """DeepSpeed's accessor is wrong here, but a live parameter is a view that knows its place in the flat buffer."""
    masters = {}
    for group, mine in zip(
        engine.optimizer.bit16_groups, engine.optimizer.single_partition_of_fp32_groups, strict=True
    ):
        parts = [torch.empty_like(mine) for _ in range(engine.dp_world_size)]
        torch.distributed.all_gather(parts, mine.detach())
        for parameter in group:
            masters[parameter] = torch.cat(parts)[parameter.storage_offset() :][: parameter.numel()].view_as(parameter)
            assert torch.equal(masters[parameter].to(parameter.dtype), parameter)
    state = engine.module.state_dict(keep_vars=True)
    return {name: masters.get(value, value).detach().clone() for name, value in state.items()}


def _without_vectors(model):
    """The vectors keep requires_grad, but no optimizer has them."""
    return three_groups(model)[::2]


def _with_unused_layer(model):
    model.unused = torch.nn.Linear(3, 2)
    return three_groups(model)


ZERO = {
    "zero0-w2-fp32": Scenario(2, save_zero, zero=0, dtype="fp32", model=EVERYTHING),
    "zero0-w2-fp16": Scenario(2, save_zero, zero=0, dtype="fp16", model={"frozen": True}),
    "zero0-w1-exclude-frozen": Scenario(1, save_zero, zero=0, model={"frozen": True}, exclude_frozen=True),
    "zero1-w5-everything": Scenario(5, save_zero, zero=1, model=EVERYTHING),
    "zero1-w3-aligned": Scenario(3, save_zero, zero={"stage": 1, "parameter_alignment": True}, model=EVERYTHING),
    "zero1-w5-fp32-accumulation": Scenario(5, save_zero, zero=1, model=EVERYTHING, **FP32_ACCUMULATION),
    "zero1-w2-outside-optimizer": Scenario(2, save_zero, zero=1, groups=_without_vectors),
    "zero1-w3-fp32-sgd": Scenario(3, save_zero, zero=1, dtype="fp32", optimizer="SGD", model={"frozen": "tied"}),
    "zero2-w1-no-steps": Scenario(1, save_zero, zero=2, steps=0),
    "zero2-w3-fp16-skipped-step": Scenario(3, save_zero, zero=2, dtype="fp16", overflow=True),
    "zero2-w3-bf16-masters": Scenario(3, save_zero, zero=2, **BF16_MASTERS),
    "zero2-w3-round-robin-aligned": Scenario(
        3, save_zero, zero={"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}, model=EVERYTHING
    ),
    "zero2-w3-elastic": Scenario(3, save_zero, zero={"stage": 2, "elastic_checkpoint": True}, model=EVERYTHING),
    "zero2-w2-exclude-frozen-tie": Scenario(
        2, save_zero, zero=2, model={"frozen": "tied", "reused": True}, exclude_frozen=True
    ),
    "zero3-w11": Scenario(11, save_zero, zero=3, steps=0, model={"frozen": True}),
    "zero3-w5-subgroups": Scenario(5, save_zero, zero={"stage": 3, "sub_group_size": 20}, model=EVERYTHING),
    "zero3-w2-frozen-tie": Scenario(2, save_zero, zero=3, model={"frozen": "tied", "reused": True}),
    "zero3-w3-fp16-skipped-step": Scenario(3, save_zero, zero=3, dtype="fp16", overflow=True),
    "zero3-w2-fp32-persistent": Scenario(
        2, save_zero, zero={"stage": 3, "stage3_param_persistence_threshold": 10**6}, dtype="fp32", model=EVERYTHING
    ),
    "zero3-w3-bf16-masters": Scenario(3, save_zero, zero=3, **BF16_MASTERS),
    "zero3-w2-exclude-frozen-tie": Scenario(
        2, save_zero, zero=3, model={"frozen": "tied", "reused": True}, exclude_frozen=True
    ),
    "zero3-w2-unused": Scenario(2, save_zero, zero=3, groups=_with_unused_layer),
    "zero3-w4-hpz": Scenario(4, save_zero, zero={"stage": 3, "zero_hpz_partition_size": 2}, model={"frozen": True}),
    "zero3-w2-offload": Scenario(2, save_zero, zero={"stage": 3, **OFFLOAD}, model={"frozen": True}),
}
