"""FSDP and DTensors, saved by DCP or as one torch file per rank."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.deepspeed_runs import batch
from tests.support.live_weights import live_weights
from tests.support.scenarios.scenario import Scenario
from tests.support.trainer_runs import tiny_llama


def _mesh(**sizes):
    return torch.distributed.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _fully_shard(model, mesh):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def fsdp1_on_mesh(model):
    """Given a mesh, FSDP1 hands out DTensors and not ShardedTensors."""
    mesh = _mesh(fsdp=torch.distributed.get_world_size())
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), device_mesh=mesh)


def fsdp2(model):
    return _fully_shard(model, _mesh(dp=torch.distributed.get_world_size()))


def hsdp(model):
    return _fully_shard(model, _mesh(replicate=2, shard=torch.distributed.get_world_size() // 2))


def fsdp2_over_tp(model):
    """Rows are cut by both mesh dimensions, in the order that needs `_StridedShard`."""
    mesh = _mesh(dp=torch.distributed.get_world_size() // 2, tp=2)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tp"], plan)
    return _fully_shard(model, mesh["dp"])


def _llama_state(shard, seed, steps):
    model = shard(tiny_llama(tied=shard is fsdp2, seed=seed))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    for step in range(0 if shard is fsdp2_over_tp else steps):  # The uneven MLP is only for saving.
        model(input_ids=batch(step), labels=batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if not isinstance(model, FullyShardedDataParallel):
        return *get_state_dict(model, optimizer), live_weights(model)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        return model.state_dict(), FullyShardedDataParallel.optim_state_dict(model, optimizer), weights


def _placed_state(seed):
    """Every pair of placements on a 2-D mesh, with sizes that leave shards uneven or empty."""
    mesh = _mesh(a=2, b=torch.distributed.get_world_size() // 2)
    torch.manual_seed(seed)
    choices = {"rows": Shard(0), "columns": Shard(1), "copy": Replicate()}
    weights, state = {}, {}
    for outer in choices:
        for inner in choices:
            for size, shape in {"wide": (5, 7), "tiny": (1, 2), "deep": (7, 4, 3)}.items():
                name = f"{outer}_{inner}.{size}.weight"
                weights[name] = torch.randn(shape).to(torch.bfloat16 if size == "deep" else torch.float32)
                state[name] = distribute_tensor(weights[name], mesh, [choices[outer], choices[inner]])
    weights["one_axis.weight"] = torch.randn(5, 3)
    state["one_axis.weight"] = distribute_tensor(weights["one_axis.weight"], mesh["b"], [Shard(1)])
    weights["outer_axis.weight"] = torch.randn(5, 3)
    state["outer_axis.weight"] = distribute_tensor(weights["outer_axis.weight"], mesh["a"], [Shard(0)])
    weights["scalar"] = torch.tensor(2.5)
    state["scalar"] = distribute_tensor(weights["scalar"], mesh, [Replicate(), Replicate()])
    plain = {"steps": torch.tensor(3), "transposed": torch.randn(3, 4).T, "empty": torch.zeros(0, 2)}
    return state | plain, {}, weights | plain


def save_sharded(folder, *, write, shard=None, seed=0, steps=1, **options):
    state, optimizer_state, weights = _llama_state(shard, seed, steps) if shard else _placed_state(seed)
    write(folder, state, optimizer_state, **options)
    return weights


def as_dcp(folder, state, optimizer_state, *, use_collectives=True, **writer):
    content = {"app": {"model": state, "optim": optimizer_state}, "step": 1} if optimizer_state else state
    dcp.save(content, storage_writer=dcp.FileSystemWriter(folder, **writer), use_collectives=use_collectives)


def as_rank_files(folder, state, optimizer_state):
    suffix = f"world_size_{torch.distributed.get_world_size()}_rank_{torch.distributed.get_rank()}.pt"
    torch.save(state, folder / f"model_{suffix}")
    torch.save(optimizer_state or {"state": {}, "param_groups": []}, folder / f"optim_{suffix}")
    torch.save({"lr_scheduler": {"last_epoch": 1}, "rng": torch.get_rng_state()}, folder / f"extra_state_{suffix}")


def as_accelerate(folder, state, optimizer_state):
    """The two calls that accelerate's save_fsdp_model and save_fsdp_optimizer make."""
    dcp.save({"model": state}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": optimizer_state}, checkpoint_id=folder / "optimizer_0")


FSDP = {
    "dcp-fsdp1-w3": Scenario(3, save_sharded, shard=fsdp1, write=as_dcp),
    "dcp-fsdp2-w5-threads": Scenario(5, save_sharded, shard=fsdp2, write=as_dcp, thread_count=3),
    "dcp-fsdp2-w3-no-collectives": Scenario(3, save_sharded, shard=fsdp2, write=as_dcp, use_collectives=False),
    "dcp-fsdp2-w2-accelerate": Scenario(2, save_sharded, shard=fsdp2, write=as_accelerate),
    "dcp-hsdp-w4-no-collectives": Scenario(4, save_sharded, shard=hsdp, write=as_dcp, use_collectives=False),
    "dcp-fsdp2-over-tp-w4": Scenario(4, save_sharded, shard=fsdp2_over_tp, write=as_dcp),
    "dcp-mesh-w6-file-per-item": Scenario(6, save_sharded, write=as_dcp, single_file_per_rank=False),
    "rank-files-fsdp1-w3": Scenario(3, save_sharded, shard=fsdp1, write=as_rank_files),
    "rank-files-fsdp1-on-mesh-w3": Scenario(3, save_sharded, shard=fsdp1_on_mesh, write=as_rank_files),
    "rank-files-fsdp2-w5": Scenario(5, save_sharded, shard=fsdp2, write=as_rank_files),
    "rank-files-fsdp2-w1": Scenario(1, save_sharded, shard=fsdp2, write=as_rank_files),
    "rank-files-hsdp-w4": Scenario(4, save_sharded, shard=hsdp, write=as_rank_files),
    "rank-files-fsdp2-over-tp-w4": Scenario(4, save_sharded, shard=fsdp2_over_tp, write=as_rank_files),
    "rank-files-mesh-w6": Scenario(6, save_sharded, write=as_rank_files),
}
