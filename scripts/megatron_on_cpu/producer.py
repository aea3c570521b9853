"""Builds a model with Megatron's own training code, computes its logits, and has Megatron save it."""

import json
import os
import sys
import zlib

import torch
import torch.distributed as dist

TOKENS = [[3, 17, 5, 29, 11, 2, 23, 7]]
COMMON_FLAGS = """
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization --tokenizer-type NullTokenizer
    --no-persist-layer-norm --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion
    --no-rope-fusion --no-gradient-accumulation-fusion --no-one-logger --mock-data --micro-batch-size 1
    --global-batch-size 24 --train-iters 100 --lr 0.001 --save-interval 20 --seq-length 8 --max-position-embeddings 64
    --normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope --rotary-base 500
    --hidden-dropout 0 --attention-dropout 0 --vocab-size 37 --make-vocab-size-divisible-by 4 --hidden-size 24
    --ffn-hidden-size 12 --kv-channels 4
"""


def produce(rank, world, folder, flags):
    """One rank's work. It leaves the save in `folder`/input, and the live model's logits beside that."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.enums import ModelType
    from megatron.training import arguments, checkpointing, initialize, training

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), CUDA_DEVICE_MAX_CONNECTIONS="1")
    os.chdir(folder)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=world)
    sys.argv = ["megatron", *COMMON_FLAGS.split(), *flags.split(), "--save", "input"]
    args = arguments.parse_and_validate_args()
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
    initialize.initialize_megatron(allow_no_cuda=True)
    chunks, optimizer, scheduler = training.setup_model_and_optimizer(_build, ModelType.encoder_or_decoder)
    logits = _logits(chunks, args)
    if not args.no_save_optim:
        optimizer.step()  # Adam has no moments before. Without gradients, and at rate 0, no weight changes.
    checkpointing.save_checkpoint(20, chunks, optimizer, scheduler, 0)
    if rank == world - 1:
        live = logits[..., : args.vocab_size].float().tolist()
        with open("logits.json", "w") as file:
            json.dump({"input_ids": TOKENS, "logits": live, "atol": 0.25 if args.bf16 else 1e-4}, file)
    dist.barrier()


def _build(pre_process=True, post_process=True, vp_stage=None, **_):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.training import get_args
    from megatron.training.argument_utils import core_transformer_config_from_args

    args = get_args()
    config = core_transformer_config_from_args(args)
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, args.normalization, vp_stage=vp_stage),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        vp_stage=vp_stage,
    )
    _fill(model, vp_stage)
    return model


def _fill(model, vp_stage):
    """Give every parameter values of its own, which are equal on the ranks that hold copies of it."""
    from megatron.core import parallel_state as state

    for name, parameter in model.named_parameters():
        owner = [name, vp_stage, state.get_pipeline_model_parallel_rank()]
        if name.startswith(("embedding.", "output_layer.")):
            owner = ["tied" if model.share_embeddings_and_output_weights else name]
        if ".experts." in name:
            owner += [state.get_expert_model_parallel_rank(), state.get_expert_tensor_parallel_rank()]
        elif "norm" not in name and "router" not in name and "gate_weight" not in name:
            owner.append(state.get_tensor_model_parallel_rank())
        generator = torch.Generator().manual_seed(zlib.crc32(repr(owner).encode()))
        parameter.data.copy_(0.3 * torch.randn(parameter.shape, generator=generator) + ("norm" in name))


@torch.no_grad()
def _logits(chunks, args):
    """Pass the tokens through each stage of each virtual stage in turn. Only the last stage's result is logits."""
    from megatron.core import parallel_state as state
    from megatron.core.utils import unwrap_model

    tokens = torch.tensor(TOKENS)
    length = tokens.shape[1]
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    group, carried = state.get_pipeline_model_parallel_group(), [None]
    for chunk in unwrap_model(chunks):
        for stage in range(args.pipeline_model_parallel_size):
            if stage == state.get_pipeline_model_parallel_rank():
                chunk.eval().set_input_tensor(carried[0])
                carried = [chunk(tokens, torch.arange(length)[None], mask).clone()]
            dist.broadcast_object_list(carried, group=group, group_src=stage)
    return carried[0]
