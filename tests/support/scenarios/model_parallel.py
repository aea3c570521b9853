"""DeepSpeed with experts, pipeline stages or tensor slices on different ranks."""

import itertools
import re

import torch
from torch import nn

from tests.support.deepspeed_runs import (
    WIDTH,
    WORDS,
    Awkward,
    Block,
    batch,
    loss_of,
    start_engine,
    take_steps,
    three_groups,
)
from tests.support.live_weights import live_weights
from tests.support.scenarios.scenario import Scenario
from tests.support.scenarios.zero import FP32_ACCUMULATION


class Mixture(nn.Module):
    def __init__(self, experts, ep_size, residual):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.moe = MoE(WIDTH, Block(), num_experts=experts, ep_size=ep_size, k=2, use_residual=residual)

    def forward(self, x):
        return self.moe(x)[0]


def _expert_groups(model):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    return split([group | {"name": f"group{number}"} for number, group in enumerate(three_groups(model))])


def save_moe(folder, *, layers, residual=False, model=(), frozen_experts=False, seed=0, steps=2, **options):
    """`layers` has the number of experts and the ep_size of each."""
    from deepspeed.utils import groups

    torch.manual_seed(seed)
    module = Awkward(**dict(model))
    module.blocks.extend(Mixture(experts, ep_size, residual) for experts, ep_size in layers)
    torch.manual_seed(seed + 1 + torch.distributed.get_rank())
    for name, parameter in module.named_parameters():
        if "deepspeed_experts" in name:  # They start as copies, which would hide a mix-up.
            nn.init.normal_(parameter).requires_grad_(not (frozen_experts and ".up." in name))
    engine = start_engine(module, groups=_expert_groups, **options)
    take_steps(engine, steps)
    engine.save_checkpoint(folder)

    def global_name(name):
        if not (found := re.fullmatch(r"(.*)(\.deepspeed_moe\.experts\.deepspeed_experts\.)(\d+)(\..*)", name)):
            return name
        layer = module.get_submodule(found[1])
        first = groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts
        return f"{found[1]}{found[2]}{first + int(found[3])}{found[4]}"

    return _of_all_ranks({global_name(name): value for name, value in live_weights(module).items()})


def _of_all_ranks(mine):
    parts = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(parts, mine)
    return {name: value for part in reversed(parts) for name, value in part.items()}


class FrozenBlock(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)


def _project(embedding, x):
    return x @ embedding.weight.T


def save_pipeline(folder, *, stages, seed=0, steps=2, **options):
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    torch.manual_seed(seed)
    layers = [
        TiedLayerSpec("embed", nn.Embedding, WORDS, WIDTH),
        TiedLayerSpec("mix", nn.Linear, WIDTH, WIDTH, tied_weight_attr=["weight", "bias"]),
        TiedLayerSpec("norm", nn.LayerNorm, WIDTH),
        LayerSpec(FrozenBlock),
        torch.tanh,
        LayerSpec(nn.Tanh),
        *(LayerSpec(Block) for _ in range(3)),
        TiedLayerSpec("norm", nn.LayerNorm, WIDTH),  # Only its weight is tied: each stage has a bias of its own.
        TiedLayerSpec("mix", nn.Linear, WIDTH, WIDTH, tied_weight_attr=["weight", "bias"]),
        TiedLayerSpec("embed", nn.Embedding, WORDS, WIDTH, forward_fn=_project),
    ]
    module = PipelineModule(
        layers, num_stages=stages, loss_fn=loss_of, partition_method="uniform", seed_layers=True, base_seed=seed
    )
    engine = start_engine(module, gradient_accumulation_steps=2, **options)
    batches = ((batch(step), batch(step)) for step in itertools.count())
    for _ in range(steps):
        engine.train_batch(batches)
    engine.save_checkpoint(folder)
    read = live_weights if engine.zero_optimization() else nn.Module.state_dict
    return _of_all_ranks(
        {
            f"{index}.{name}": value
            for index, layer in enumerate(module.forward_funcs, module._local_start)
            if isinstance(layer, nn.Module)
            for name, value in read(layer).items()
        }
    )


MODEL_PARALLEL = {
    "moe-zero1-w4-ep4": Scenario(4, save_moe, zero=1, layers=[(8, 4)], model={"frozen": True}),
    "moe-zero2-w6-ep3": Scenario(6, save_moe, zero=2, layers=[(12, 3)], residual=True),
    "moe-zero2-w4-mixed-ep": Scenario(4, save_moe, zero=2, layers=[(2, 2), (4, 4), (3, 1)]),
    "moe-zero2-w6-data-first": Scenario(6, save_moe, zero=2, layers=[(4, 2)], use_data_before_expert_parallelism=True),
    "moe-zero2-w2-frozen-experts": Scenario(2, save_moe, zero=2, layers=[(4, 2)], frozen_experts=True),
    "moe-zero1-w4-fp32-accumulation": Scenario(4, save_moe, zero=1, layers=[(4, 2)], **FP32_ACCUMULATION),
    "moe-zero0-w2-fp32": Scenario(2, save_moe, zero=0, dtype="fp32", layers=[(4, 2), (2, 2)]),
    "pipeline-zero1-w4": Scenario(4, save_pipeline, zero=1, stages=2),
    "pipeline-zero1-w3-fp32": Scenario(3, save_pipeline, zero=1, dtype="fp32", stages=3),
    "pipeline-zero1-w2-one-stage": Scenario(2, save_pipeline, zero=1, stages=1),
    "pipeline-zero1-w2-no-steps": Scenario(2, save_pipeline, zero=1, stages=2, steps=0),
    "pipeline-zero0-w2-fp32": Scenario(2, save_pipeline, zero=0, dtype="fp32", stages=2),
    "pipeline-zero0-w2-bf16": Scenario(2, save_pipeline, zero=0, stages=2),
}
