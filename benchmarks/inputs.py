"""Writes the benchmarks' inputs with real torch: python -m benchmarks.inputs FOLDER NAME."""

import math
import os
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.long_run_inputs import long_history, many_checkpoints
from tests.support.many_ranks import write_many_ranks

RANKS = 8
Shapes = dict[str, tuple[int, ...]]
State = dict[str, torch.Tensor]


def llama_shapes(layers: int = 8, hidden: int = 2048, inner: int = 5504, vocab: int = 17321, kv: int = 2048) -> Shapes:
    """By default 476 M parameters, 1.9 GB in fp32."""
    shapes: Shapes = {"model.embed_tokens.weight": (vocab, hidden)}
    for i in range(layers):
        layer = f"model.layers.{i}."
        shapes |= {f"{layer}self_attn.{p}_proj.weight": (kv if p in "kv" else hidden, hidden) for p in "qkvo"}
        shapes |= {f"{layer}mlp.{p}_proj.weight": (inner, hidden) for p in ("gate", "up")}
        shapes[f"{layer}mlp.down_proj.weight"] = (hidden, inner)
        shapes |= {f"{layer}{p}_layernorm.weight": (hidden,) for p in ("input", "post_attention")}
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (vocab, hidden)}


def weights() -> State:
    torch.manual_seed(0)
    return OrderedDict((name, torch.rand(shape) - 0.5) for name, shape in llama_shapes().items())


def share(flat: torch.Tensor, rank: int) -> torch.Tensor:
    size = math.ceil(flat.numel() / RANKS)
    part = flat[rank * size : (rank + 1) * size]
    return torch.cat([part, part.new_zeros(size - part.numel())])


def write_zero(
    root: Path, shapes: Shapes, ranks: int, masters: Callable[[int], torch.Tensor], module: State | None = None
) -> None:
    """Stage 2 if there is a 16-bit `module`, else stage 3."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum

    tag = root / "global_step100"
    tag.mkdir()
    (root / "latest").write_text(tag.name)
    model = {
        "module": module or OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in shapes),
        "param_shapes": [OrderedDict((name, torch.Size(shape)) for name, shape in shapes.items())],
        "buffer_names": [],
        "shared_params": {},
        "ds_version": "0.20.3",
        "global_steps": 100,
        "dp_world_size": ranks,
        "mp_world_size": 1,
    }
    for name in ["mp_rank_00"] if module else [f"zero_pp_rank_{rank}_mp_rank_00" for rank in range(ranks)]:
        torch.save(model, tag / f"{name}_model_states.pt")
    for rank in range(ranks):
        flat = masters(rank)
        moments = {name: torch.empty_like(flat) for name in ("exp_avg", "exp_avg_sq")}
        adam = {"state": {0: {"step": torch.tensor(100.0), **moments}}}
        optimizer = {"zero_stage": ZeroStageEnum(2 if module else 3), "loss_scaler": LossScaler(1.0)}
        if module:
            optimizer |= {"partition_count": [ranks], "group_paddings": [0], "base_optimizer_state": adam}
            optimizer["single_partition_of_fp32_groups"] = [flat]
        else:
            optimizer |= {"partition_count": ranks, "optimizer_state_dict": adam, "fp32_flat_groups": [flat]}
        content = {"optimizer_state_dict": optimizer, "ds_version": "0.20.3"}
        torch.save(content, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def zero2(root: Path) -> None:
    state = weights()
    whole = torch.cat([tensor.flatten() for tensor in state.values()])
    module = OrderedDict((name, tensor.bfloat16()) for name, tensor in state.items())
    write_zero(root, llama_shapes(), RANKS, lambda rank: share(whole, rank), module)


def zero3(root: Path) -> None:
    state = weights()
    write_zero(root, llama_shapes(), RANKS, lambda rank: torch.cat([share(t.flatten(), rank) for t in state.values()]))


def sparse_zero3(root: Path, shapes: Shapes, ranks: int) -> None:
    """Full-sized files whose tensors are holes."""
    length = sum(math.ceil(math.prod(shape) / ranks) for shape in shapes.values())
    with torch.serialization.skip_data():
        write_zero(root, shapes, ranks, lambda _: torch.empty(length))


def dcp(root: Path, axis: int, ranks: int = 4) -> None:
    import torch.distributed.checkpoint
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.set_num_threads(1)
    state = weights()
    with tempfile.TemporaryDirectory() as scratch:
        children = []
        for rank in range(ranks):
            children.append(os.fork())
            if not children[-1]:
                torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=ranks)
                mesh = init_device_mesh("cpu", (ranks,))
                model = {
                    name: distribute_tensor(tensor, mesh, [Shard(min(axis, tensor.dim() - 1))], src_data_rank=None)
                    for name, tensor in state.items()
                }
                torch.distributed.checkpoint.save({"model": model}, checkpoint_id=root)
                os._exit(0)
        if any(os.waitpid(child, 0)[1] for child in children):
            sys.exit("a rank failed")


def many_ranks(root: Path, ranks: int, tensors: int = 291, columns: int = 4) -> None:
    """The description of an 8B Llama under FSDP, with Adam's moments, and chunks of only two short rows."""
    names = [f"layers.{number}.weight" for number in range(tensors)]
    write_many_ranks(root, dict.fromkeys(names, torch.ones(2 * ranks, columns)), ranks, with_moments=True)


def fused_moe(root: Path) -> None:
    """A Mixtral of 1.9 GB with 32 experts a layer, as transformers holds it in memory."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 1152, "num_hidden_layers": 4, "vocab_size": 6000}
    config = MixtralConfig(**sizes, num_local_experts=32, architectures=["MixtralForCausalLM"])
    config.save_pretrained(root)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in MixtralForCausalLM(config).state_dict().items()}
    torch.save({name: torch.rand(shape) for name, shape in shapes.items()}, root / "pytorch_model.bin")


def small_tensors(root: Path, count: int) -> None:
    torch.save({f"layers.{i}.weight": torch.rand(8, 8) for i in range(count)}, root / "pytorch_model.bin")


def one_huge_tensor(root: Path) -> None:
    torch.save({"weight": torch.empty(2_000_000_000)}, root / "pytorch_model.bin")


WRITERS: dict[str, Callable[[Path], None]] = {
    "single": lambda root: torch.save(weights(), root / "pytorch_model.bin"),
    "single-bf16": lambda root: torch.save({n: t.bfloat16() for n, t in weights().items()}, root / "pytorch_model.bin"),
    "safetensors": lambda root: save_file(weights(), root / "model.safetensors", {"format": "pt"}),
    "transposed": lambda root: torch.save({n: t.t() for n, t in weights().items()}, root / "pytorch_model.bin"),
    "zero2": zero2,
    "zero3": zero3,
    "dcp": lambda root: dcp(root, axis=0),
    "dcp-columns": lambda root: dcp(root, axis=1),
    "dcp-16-ranks-few-tensors": lambda root: many_ranks(root, 16, tensors=29, columns=2048),
    "dcp-16-ranks": lambda root: many_ranks(root, 16, columns=2048),
    "dcp-64-ranks": lambda root: many_ranks(root, 64, columns=2048),
    "dcp-128-ranks": lambda root: many_ranks(root, 128),
    "dcp-512-ranks": lambda root: many_ranks(root, 512),
    "fused-moe": fused_moe,
    "20k-tensors": lambda root: small_tensors(root, 20_000),
    "200k-tensors": lambda root: small_tensors(root, 200_000),
    "300-checkpoints": many_checkpoints,
    "500k-entries": long_history,
    "8gb-tensor": one_huge_tensor,
    "zero3-10x": lambda root: sparse_zero3(root, llama_shapes(layers=93), RANKS),
    "zero3-70b": lambda root: sparse_zero3(root, llama_shapes(80, 8192, 28672, 128256, 1024), 512),
}

if __name__ == "__main__":
    WRITERS[sys.argv[2]](Path(sys.argv[1]))
