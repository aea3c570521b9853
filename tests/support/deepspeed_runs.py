"""Small models under real DeepSpeed. Everything here runs inside a rank of `run_ranks`."""

from functools import partial

import torch
from torch import nn

WIDTH, WORDS = 7, 13


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 9)
        self.down = nn.Linear(9, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Awkward(nn.Module):
    """Odd sizes, a tie, buffers and a scalar, and on request frozen, reused and empty parameters."""

    def __init__(self, *, frozen=False, reused=False, empty=False):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[2].register_buffer("levels", torch.rand(3))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embed.weight
        if frozen:
            self.blocks[1].requires_grad_(False)
        if frozen == "tied":
            self.embed.requires_grad_(False)
        if reused:
            self.blocks.extend([self.blocks[2], self.blocks[1]])
        if empty:
            self.spare = nn.ParameterDict({"no_rows": torch.zeros(0, 3), "no_columns": torch.zeros(2, 0)})

    def forward(self, tokens):
        self.calls += 1
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return loss_of(self.head(x * self.scale), tokens)


def loss_of(logits, tokens):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


def batch(step):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return torch.randint(WORDS, (2, 5), generator=torch.Generator().manual_seed(100 * step + rank))


def three_groups(model):
    """Matrices, vectors, and a group with fewer items than there are ranks."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[parameter for parameter in trainable if parameter.dim() == dim] for dim in (2, 1, 0)]
    return [{"params": group} for group in groups if group]


def start_engine(model, *, zero, dtype="bf16", groups=three_groups, optimizer="AdamW", mpu=None, **config):
    """`zero` is a stage or a whole `zero_optimization` section; `config` has further top-level sections."""
    import deepspeed

    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 8}
    precision = {"bf16": {"enabled": dtype == "bf16"}, "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 8}}
    defaults = precision | {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": buckets | (zero if isinstance(zero, dict) else {"stage": zero}),
        "gradient_clipping": 0.0,  # Without ZeRO, it fails on a scalar parameter.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    inner = partial(getattr(torch.optim, optimizer), lr=1e-2)  # torch's own optimizers need no compiler.
    parameters = groups(model) if groups else None
    config = defaults | config
    return deepspeed.initialize(model=model, model_parameters=parameters, optimizer=inner, mpu=mpu, config=config)[0]


def take_steps(engine, count):
    for _ in range(count):
        engine.backward(engine(batch(engine.global_steps)))
        engine.step()
