"""Variants of ZeRO that name or fill their files in a way of their own: Ulysses, MiCS and ZenFlow."""

import torch
from torch import nn

from tests.support.deepspeed_runs import WORDS, Awkward, batch, loss_of, start_engine, take_steps
from tests.support.live_weights import live_weights
from tests.support.scenarios.scenario import Scenario


def save_ulysses(folder, *, zero, degree=2):
    from deepspeed.runtime.sequence_parallel import parallel_state_sp

    parallel_state_sp.initialize_sequence_parallel(sequence_parallel_size=degree)
    torch.manual_seed(0)
    engine = start_engine(Awkward(frozen=True), zero=zero, mpu=parallel_state_sp)
    take_steps(engine, 2)
    engine.save_checkpoint(folder)
    return live_weights(engine.module)


def save_mics(folder, *, shard_size=2):
    import deepspeed

    deepspeed.comm.all_gather_coalesced = _all_gather_in_turn
    zero = {"stage": 3, "mics_shard_size": shard_size}
    torch.manual_seed(0)
    config = {"zero_optimization": zero, "bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 2}
    with deepspeed.zero.MiCS_Init(config_dict_or_path=config):
        model = Layers()
    engine = start_engine(model, zero=zero)
    take_steps(engine, 2)
    engine.save_checkpoint(folder)
    return live_weights(engine.module)


def _all_gather_in_turn(outputs, inputs, group, async_op):
    """MiCS gathers several tensors in one call, which gloo cannot."""
    for output, part in zip(outputs, inputs, strict=True):
        work = torch.distributed.all_gather_into_tensor(output, part, group=group, async_op=True)
        work.wait()
    return work


class Layers(nn.Module):
    """Square and oblong matrices, one of them frozen. ZenFlow fails on scalars and on odd sizes."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS + 1, 8)
        self.square = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.frozen = nn.Linear(8, 10).requires_grad_(False)
        self.head = nn.Linear(10, WORDS + 1)

    def forward(self, tokens):
        return loss_of(self.head(self.frozen(self.norm(self.square(self.embed(tokens))))), tokens)


class _UncompiledAdam:
    """The kernel of DeepSpeed's CPU Adam in torch, because compiling it takes a minute."""

    def load(self, *_, **__):
        return self

    def create_adam(self, *_):
        pass

    def destroy_adam(self, *_):
        pass

    def adam_update(self, _, step, rate, beta1, beta2, eps, decay, corrects_bias, weight, grad, mean, square):
        mean.lerp_(grad.float(), 1 - beta1)
        square.lerp_(grad.float() ** 2, 1 - beta2)
        weight -= rate * (mean / (1 - beta1**step)) / ((square / (1 - beta2**step)).sqrt() + eps)


def save_zenflow(folder, *, stage, steps=8):
    """Returns the 16-bit weights as the forward pass sees them."""
    import deepspeed

    deepspeed.ops.adam.cpu_adam.CPUAdamBuilder = _UncompiledAdam
    zenflow = {"topk_ratio": 0.3, "select_strategy": "step", "select_interval": 40, "update_interval": 2}
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}, "zenflow": zenflow}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero | {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    torch.manual_seed(0)
    model = Layers()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = deepspeed.initialize(model=model, model_parameters=trained, config=config)[0]
    for step in range(steps):
        engine.backward(engine(batch(step)))
        engine.step()
    engine.save_checkpoint(folder)
    return _weights_in_use(engine)


def _weights_in_use(engine):
    """Each parameter as its module finds it in a forward pass. Outside of one, stage 3 holds matrices transposed."""
    weights = {}

    def record(prefix, module):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            weights[name] = parameter.detach().clone(memory_format=torch.contiguous_format)

    for prefix, module in engine.module.named_modules():
        module.register_forward_pre_hook(lambda module, _, prefix=prefix: record(prefix, module))
    with torch.no_grad():
        engine(batch(0))
    return weights


ZENFLOW = {
    "zenflow-zero1-w1": Scenario(1, save_zenflow, stage=1),
    "zenflow-zero2-w2": Scenario(2, save_zenflow, stage=2),
    "zenflow-zero3-w2": Scenario(2, save_zenflow, stage=3),
}
# Later releases have dropped MiCS, name the files of Ulysses like any others, and store ZenFlow's matrices by rows.
DEEPSPEED_0_18 = {
    "ds0.18.4-ulysses-zero1-w2": Scenario(2, save_ulysses, zero=1),
    "ds0.18.4-ulysses-zero2-w4": Scenario(4, save_ulysses, zero=2),
    "ds0.18.4-ulysses-zero3-w4": Scenario(4, save_ulysses, zero=3),
    "ds0.18.4-mics-zero3-w4": Scenario(4, save_mics),
    "ds0.18.4-zenflow-zero2-w2": Scenario(2, save_zenflow, stage=2, steps=0),  # On the CPU, its steps give NaN.
}
