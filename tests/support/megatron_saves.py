"""Cuts a transformers model as Megatron would, with plain torch, and saves it with torch's own writers.

scripts/megatron_on_cpu holds the same rules against Megatron itself, which is too heavy a dependency for the tests.
"""

import argparse
import io
import json
import signal
from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemWriter, SavePlan
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
ITERATION = "iter_0000020"


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    stages: int = 1
    virtual_stages: int = 1
    expert: int = 1
    expert_tensor: int = 1
    layers_per_part: tuple = ()
    """For each stage of each virtual stage. Empty if one part has all layers."""
    uses_engine_names: bool = False


def small_model(folder, model_type, **fields):
    """A random model that is saved in `folder`, and its tensors as they were saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2, "vocab_size": 19, "head_dim": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16}
    config = AutoConfig.for_model(model_type, **sizes | fields)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return model, load_file(folder / "model.safetensors")


def args_of(config, parallel, **changes):
    """The args of a run that trains the model of this transformers config."""
    experts = getattr(config, "num_experts", None)
    args = {
        "tensor_model_parallel_size": parallel.tensor,
        "pipeline_model_parallel_size": parallel.stages,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": parallel.expert_tensor if experts else parallel.tensor,
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "group_query_attention": config.num_key_value_heads != config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads % config.num_attention_heads or 1,
        "kv_channels": config.head_dim,
        "max_position_embeddings": config.max_position_embeddings,
        "seq_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "swiglu": True,
        "position_embedding_type": "rope",
        "rotary_base": config.rope_parameters["rope_theta"],
        "use_rope_scaling": False,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        "add_qkv_bias": config.model_type.startswith("qwen2"),
        "qk_layernorm": config.model_type.startswith("qwen3"),
        "num_experts": experts,
        "exit_signal": signal.SIGTERM,
    }
    if experts:
        dense = getattr(config, "mlp_only_layers", [])
        args |= {
            "moe_ffn_hidden_size": getattr(config, "moe_intermediate_size", config.intermediate_size),
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
            "moe_layer_freq": [int(n not in dense) for n in range(config.num_hidden_layers)] if dense else 1,
            "moe_shared_expert_intermediate_size": getattr(config, "shared_expert_intermediate_size", None),
            "moe_shared_expert_gate": config.model_type == "qwen2_moe",
        }
    return args | changes


def _layer(weights, config, number, parallel):
    """One layer as (name, expert or None, axis of the cut or None, blocks that are each cut by themselves)."""
    prefix = f"model.layers.{number}."
    own = {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
    for old, new in (
        ("block_sparse_moe", "mlp"),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    ):
        own = {name.replace(old, new): each for name, each in own.items()}
    is_dense, is_fused = "mlp.gate.weight" not in own, parallel.uses_engine_names
    norms = {
        "input_layernorm": "self_attention.linear_qkv.layer_norm_weight" if is_fused else "input_layernorm.weight",
        "post_attention_layernorm": "mlp.linear_fc1.layer_norm_weight"
        if is_fused and is_dense
        else "pre_mlp_layernorm.weight",
        "self_attn.q_norm": "self_attention.q_layernorm.weight",
        "self_attn.k_norm": "self_attention.k_layernorm.weight",
        "mlp.gate": "mlp.router.weight",
        "mlp.shared_expert_gate": "mlp.shared_experts.gate_weight",
    }
    yield from ((new, None, None, [own[f"{old}.weight"]]) for old, new in norms.items() if f"{old}.weight" in own)
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in own:
            grouped = [own[f"self_attn.{n}_proj.{kind}"].unflatten(0, (config.num_key_value_heads, -1)) for n in "qkv"]
            yield f"self_attention.linear_qkv.{kind}", None, 0, [torch.cat(grouped, 1).flatten(0, 1)]
    yield "self_attention.linear_proj.weight", None, 1, [own["self_attn.o_proj.weight"]]
    mlps = [("mlp", "mlp", None), ("mlp.shared_expert", "mlp.shared_experts", None)]
    mlps += [(f"mlp.experts.{expert}", "mlp.experts", expert) for expert in range(getattr(config, "num_experts", 0))]
    for old, new, expert in mlps:
        if f"{old}.up_proj.weight" in own:
            yield f"{new}.linear_fc1.weight", expert, 0, [own[f"{old}.gate_proj.weight"], own[f"{old}.up_proj.weight"]]
            yield f"{new}.linear_fc2.weight", expert, 1, [own[f"{old}.down_proj.weight"]]


def _padded(matrix, parallel):
    return torch.cat([matrix, matrix.new_ones(-len(matrix) % (4 * parallel.tensor), matrix.shape[1])])


def _iteration_in(run):
    (run / ITERATION).mkdir(parents=True)
    (run / "latest_checkpointed_iteration.txt").write_text("20")
    return run / ITERATION


def save_rank_files(run, weights, config, parallel, extra=None, **changes):
    """`weights` have the names that save_pretrained writes. Every rank gets the tensors in `extra`."""
    iteration, args = _iteration_in(run), args_of(config, parallel, **changes)
    lengths = parallel.layers_per_part or (config.num_hidden_layers,)
    slices = args["expert_tensor_parallel_size"]
    per_stage = parallel.tensor * parallel.expert
    for rank in range(per_stage * parallel.stages):
        stage, tensor_rank, expert_rank = rank // per_stage, rank % parallel.tensor, rank // slices % parallel.expert
        name = f"mp_rank_{tensor_rank:02d}" + f"_{stage:03d}" * (parallel.stages > 1)
        folder = iteration / (name + f"_{expert_rank:03d}" * (parallel.expert > 1))
        if folder.exists():
            continue
        world = {"rank": rank, "world_size": per_stage * parallel.stages}
        content = {"args": argparse.Namespace(**args | world), "iteration": 20, "checkpoint_version": 3.0}
        for virtual in range(parallel.virtual_stages):
            part = virtual * parallel.stages + stage
            layers = range(sum(lengths[:part]), sum(lengths[: part + 1]))
            model = _layers_of_rank(weights, config, parallel, layers, tensor_rank, expert_rank)
            embedding = weights["model.embed_tokens.weight"]
            if part == 0:
                model[EMBEDDING] = _padded(embedding, parallel).chunk(parallel.tensor)[tensor_rank].clone()
            if part == len(lengths) - 1:
                model["decoder.final_layernorm.weight"] = weights["model.norm.weight"].clone()
                if part > 0 or not config.tie_word_embeddings:
                    head = _padded(weights.get("lm_head.weight", embedding), parallel)
                    model[HEAD] = head.chunk(parallel.tensor)[tensor_rank].clone()
            content[f"model{virtual}" if parallel.virtual_stages > 1 else "model"] = model | (extra or {})
        folder.mkdir()
        torch.save(content, folder / "model_optim_rng.pt")
    return run


def _layers_of_rank(weights, config, parallel, layers, tensor_rank, expert_rank):
    model = {}
    for local, number in enumerate(layers):
        for name, expert, axis, blocks in _layer(weights, config, number, parallel):
            count = parallel.tensor if expert is None else parallel.expert_tensor
            if expert is not None:
                owner, index = divmod(expert, config.num_experts // parallel.expert)
                if owner != expert_rank:
                    continue
                numbered = name.replace("experts.", f"experts.local_experts.{index}.")
                name = f"{name}{index}" if parallel.uses_engine_names else numbered
            parts = blocks if axis is None else [block.chunk(count, axis)[tensor_rank % count] for block in blocks]
            model[f"decoder.layers.{local}.{name}"] = torch.cat(parts)
        model[f"decoder.layers.{local}.self_attention.linear_qkv._extra_state"] = torch.empty(0, dtype=torch.uint8)
    return model


def save_torch_dist(run, weights, config, parallel, extra=None, has_common_file=True, **changes):
    """As `save_rank_files`. A rank's file has its slices as chunks of tensors that are stacked over the layers."""
    iteration, chunks = _iteration_in(run), _Chunks()
    chunks.add_cut(EMBEDDING, [_padded(weights["model.embed_tokens.weight"], parallel)], 0, parallel.tensor)
    are_stacked = not getattr(config, "mlp_only_layers", None)
    for number in range(config.num_hidden_layers):
        for name, expert, axis, blocks in _layer(weights, config, number, parallel):
            stacks = [(number, config.num_hidden_layers)] if are_stacked else []
            count, first_rank = parallel.tensor, number % parallel.stages * parallel.tensor * parallel.expert
            if expert is not None:
                name, count = name.replace("experts.", "experts.experts."), parallel.expert_tensor
                stacks.append((expert, config.num_experts))
                first_rank += expert % parallel.expert * count
            name = f"decoder.layers.{name}" if are_stacked else f"decoder.layers.{number}.{name}"
            chunks.add_cut(name, blocks, axis, count, stacks, first_rank)
    for name, tensor in {"decoder.final_layernorm.weight": weights["model.norm.weight"], **(extra or {})}.items():
        chunks.add_cut(name, [tensor])
    if not config.tie_word_embeddings:
        chunks.add_cut(HEAD, [_padded(weights["lm_head.weight"], parallel)], 0, parallel.tensor)
    common = {"args": argparse.Namespace(**args_of(config, parallel, **changes)), "iteration": 20}
    if has_common_file:
        torch.save(common, iteration / "common.pt")
    else:
        chunks.add_object("common_state/shard_0_1", [common])
    chunks.write(iteration)
    (iteration / "metadata.json").write_text(
        json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1})
    )
    return run


class _Chunks:
    """Takes the place of the planner, so that one process writes the files of all ranks."""

    def __init__(self):
        self._items, self._data = {}, {}

    def add_cut(self, name, blocks, axis=None, count=1, stacks=(), first_rank=0):
        """`blocks` lie below one another. `stacks` has the index and the size of each axis in front."""
        whole = torch.Size([*(size for _, size in stacks), len(blocks) * len(blocks[0]), *blocks[0].shape[1:]])
        for number, block in enumerate(blocks):
            for rank, part in enumerate([block] if axis is None else block.chunk(count, axis)):
                corner = [number * len(block)] + [0] * (block.dim() - 1)
                corner[axis or 0] += rank * part.shape[axis or 0]
                origin = torch.Size([*(index for index, _ in stacks), *corner])
                part = part[(None,) * len(stacks)]
                described = TensorWriteData(
                    ChunkStorageMetadata(origin, part.shape), TensorProperties(part.dtype), whole
                )
                item = WriteItem(MetadataIndex(name, origin), WriteItemType.SHARD, tensor_data=described)
                self._items.setdefault(first_rank + rank, []).append(item)
                self._data[item.index] = part

    def add_object(self, name, value):
        self._items[0].append(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
        self._data[MetadataIndex(name)] = io.BytesIO()
        torch.save(value, self._data[MetadataIndex(name)])

    def resolve_data(self, item):
        data = self._data[item.index]
        return data.clone(memory_format=torch.contiguous_format) if isinstance(data, torch.Tensor) else data

    def write(self, folder):
        plans = [SavePlan(self._items.get(rank, [])) for rank in range(max(self._items) + 1)]
        plans, metadata = create_default_global_save_plan(plans)
        writer = FileSystemWriter(folder, sync_files=False)
        writer.set_up_storage_writer(True)
        writer.finish(metadata, [writer.write_data(plan, self).value() for plan in writer.prepare_global_plan(plans)])
