"""Writes the inputs of the reshard benchmark: python -m benchmarks.reshard_inputs FOLDER NAME."""

import math
import os
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

from benchmarks.inputs import llama_shapes
from tests.support.deepspeed_runs import start_engine
from tests.support.ranks import run_ranks


class Layers(nn.Module):
    """A layer for each weight of a Llama of 111 M parameters. They run side by side, which is enough for a step."""

    def __init__(self) -> None:
        super().__init__()
        shapes = llama_shapes(layers=8, hidden=1024, inner=2816, vocab=4000, kv=1024).values()
        self.layers = nn.ModuleList(nn.Linear(*s[::-1], bias=False) if len(s) == 2 else nn.RMSNorm(s) for s in shapes)

    def forward(self) -> torch.Tensor:
        widths = (getattr(layer, "in_features", 1024) for layer in self.layers)
        inputs = (torch.rand(1, width, dtype=torch.bfloat16) for width in widths)
        return sum(layer(x).float().square().mean() for layer, x in zip(self.layers, inputs, strict=True))


def train_one_step(root: Path, stage: int) -> None:
    torch.manual_seed(0)
    engine = start_engine(Layers(), zero={"stage": stage, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7})
    engine.backward(engine())
    engine.step()
    engine.save_checkpoint(root)


def sparse_70b(root: Path, ranks: int = 512) -> None:
    """ZeRO-3 with Trainer's two groups, in full-sized files whose tensors are holes."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum

    shapes = llama_shapes(80, 8192, 28672, 128256, 1024)
    groups = [OrderedDict((name, torch.Size(s)) for name, s in shapes.items() if len(s) == dims) for dims in (2, 1)]
    lengths = [sum(math.ceil(shape.numel() / ranks) for shape in group.values()) for group in groups]
    batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 3}
    common = {
        "ds_config": {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, **batch},
        "ds_version": "0.20.3",
    }
    model = common | {
        "module": OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in shapes),
        "param_shapes": groups,
        "frozen_param_shapes": {},
        "global_steps": 100,
        "dp_world_size": ranks,
        "mp_world_size": 1,
    }
    adam = {
        "state": {
            n: {"step": 100, "exp_avg": torch.empty(s), "exp_avg_sq": torch.empty(s)} for n, s in enumerate(lengths)
        },
        "param_groups": [{"lr": 1e-4, "params": [number]} for number in range(len(groups))],
    }
    optimizer = {"zero_stage": ZeroStageEnum.weights, "loss_scaler": LossScaler(1.0), "partition_count": ranks}
    optimizer |= {"optimizer_state_dict": adam, "fp32_flat_groups": [torch.empty(length) for length in lengths]}
    tag = root / "global_step100"
    tag.mkdir()
    (root / "latest").write_text(tag.name)
    with torch.serialization.skip_data():
        for rank in range(ranks):
            stem = f"zero_pp_rank_{rank}_mp_rank_00"
            torch.save(model, tag / f"{stem}_model_states.pt")
            torch.save(common | {"optimizer_state_dict": optimizer}, tag / f"bf16_{stem}_optim_states.pt")


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    folder, name = Path(sys.argv[1]), sys.argv[2]
    if name == "sparse-70b":
        sparse_70b(folder)
    else:
        run_ranks(2, train_one_step, folder, int(name[-1]), deadline=900)
