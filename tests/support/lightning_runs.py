"""Real Lightning runs under its sharding strategies, which are only talked out of asking for a GPU."""

import lightning as pl
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

STRATEGIES = ("fsdp", "fsdp2", "zero2", "zero3")
INPUT = torch.arange(12.0).reshape(3, 4) / 10


class Module(pl.LightningModule):
    """It has a tie, a frozen layer, a buffer, hyperparameters and an entry of its own in the checkpoint."""

    def __init__(self, width, settings=None):
        super().__init__()
        self.save_hyperparameters()
        sizes = [(4, width), (width, width), (width, width), (width, 2)]
        self.net = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))
        self.net[2].weight = self.net[1].weight
        self.net[3].requires_grad_(False)
        self.register_buffer("shift", torch.rand(2))
        self.note = None

    def forward(self, inputs):
        return self.net(inputs) + self.shift

    def training_step(self, *_):
        return self(INPUT).square().sum()

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "kept"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


class _FullyShardedModule(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class _DeepSpeedOnCpu(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)  # DeepSpeed asks for its index.

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()


class _FsdpOnCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def _strategy(name):
    ranks = TorchElasticEnvironment()  # The ranks are running already.
    if name == "fsdp":
        return _FsdpOnCpu(state_dict_type="sharded", cluster_environment=ranks)
    if name == "fsdp2":
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        strategy.cluster_environment = ranks
        return strategy
    buckets = {"allgather_bucket_size": 5000, "reduce_bucket_size": 5000}
    return _DeepSpeedOnCpu(
        stage=int(name[-1]), overlap_comm=False, logging_batch_size_per_gpu=1, cluster_environment=ranks, **buckets
    )


def train_each(folder):
    """On each of two ranks: train under each strategy, save to its `last.ckpt`, and give the live models' outputs."""
    return {name: _train(name, folder / name / "last.ckpt") for name in STRATEGIES}


def _train(name, path):
    torch.manual_seed(0)
    module = (_FullyShardedModule if name == "fsdp2" else Module)(width=5)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(max_steps=2, accelerator="cpu", devices=2, strategy=_strategy(name), **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(range(4)))
    trainer.save_checkpoint(path)
    with torch.no_grad():
        return trainer.strategy.model(INPUT)
