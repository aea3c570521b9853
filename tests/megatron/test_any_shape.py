"""Random models at random parallel sizes come back as `save_pretrained` wrote them."""

import math
import random
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ckpt_doctor import convert
from tests.support.conversions import assert_identical
from tests.support.megatron_saves import Parallelism, save_rank_files, save_torch_dist, small_model

TENSOR_RANKS = {"llama": 8, "mistral": 1, "qwen2": 3, "qwen3": 2, "mixtral": 4, "qwen2_moe": 2, "qwen3_moe": 3}
SEED = 9
"""Its runs have virtual, uneven and empty stages, cut and uncut experts, dense layers, and fewer groups than ranks."""


def random_run(model_type, tensor, chance):
    has_experts = model_type in ("mixtral", "qwen2_moe", "qwen3_moe")
    stages = chance.choice([1, 2, 3])
    virtual_stages = chance.choice([1, 2]) if stages > 1 else 1
    layers = chance.randint(1, 3)
    cuts = sorted(chance.randint(0, layers) for _ in range(stages * virtual_stages - 1))
    parallel = Parallelism(
        tensor,
        stages,
        virtual_stages,
        expert=chance.choice([1, 2, 3]) if has_experts else 1,
        expert_tensor=chance.choice([size for size in range(1, 9) if tensor % size == 0]),
        layers_per_part=tuple(stop - start for start, stop in pairwise([0, *cuts, layers])),
        uses_engine_names=chance.random() < 0.5,
    )
    groups = chance.choice([1, 2, 3, 4])
    heads = math.lcm(groups, tensor) * chance.choice([1, 2])
    fields = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": 2 * math.lcm(tensor, 2) // math.gcd(tensor, 2),
        "hidden_size": heads if model_type == "llama" else chance.choice([6, 10]),
        "intermediate_size": tensor * chance.randint(1, 3),
        "vocab_size": chance.randint(5, 40),
        "tie_word_embeddings": chance.random() < 0.5,
        "rope_theta": chance.choice([100.0, 1e4]),
        "rms_norm_eps": chance.choice([1e-2, 1e-6]),
    }
    if has_experts:
        experts = parallel.expert * chance.randint(2, 3)
        fields |= {"num_experts": experts, "num_experts_per_tok": chance.randint(1, 2)}
    if model_type.endswith("_moe"):
        fields |= {
            "moe_intermediate_size": parallel.expert_tensor * chance.randint(1, 3),
            "norm_topk_prob": chance.random() < 0.5,
            "mlp_only_layers": chance.sample(range(layers), chance.randrange(layers)),
        }
    if model_type == "qwen2_moe":
        fields["shared_expert_intermediate_size"] = tensor * chance.randint(1, 3)
    return fields, parallel


@pytest.mark.parametrize(("model_type", "tensor"), TENSOR_RANKS.items())
def test_both_formats_give_the_model_that_was_cut(model_type, tensor, tmp_path):
    chance = random.Random(f"{model_type} {SEED}")
    fields, parallel = random_run(model_type, tensor, chance)
    model, weights = small_model(tmp_path / "base", model_type, **fields)
    save_rank_files(tmp_path / "ranks", weights, model.config, parallel)
    save_torch_dist(tmp_path / "dist", weights, model.config, parallel, has_common_file=chance.random() < 0.5)
    from_args, from_config = chance.sample(["ranks", "dist"], 2)

    convert(tmp_path / from_args, to="hf", output=tmp_path / "made")
    convert(tmp_path / from_config, to="hf", output=tmp_path / "given", config=tmp_path / "base")

    assert_identical(load_file(tmp_path / "made/model.safetensors"), weights)
    assert_identical(load_file(tmp_path / "given/model.safetensors"), weights)
    tokens = torch.arange(5)[None]
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "made", experts_implementation="eager")
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits)
