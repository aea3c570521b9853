"""python -m benchmarks.megatron_inputs FOLDER"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.megatron_saves import Parallelism, save_rank_files, save_torch_dist


def write(root: Path) -> None:
    """Save a Llama of 1.9 GB in bf16 with TP 4, in both formats, and its tensors as transformers names them."""
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=19, num_attention_heads=32, num_key_value_heads=4
    )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    weights = {name: torch.rand(shape).bfloat16() for name, shape in shapes.items()}
    save_file(weights, root / "model.safetensors", {"format": "pt"})
    parallel = Parallelism(tensor=4, uses_engine_names=True)
    save_torch_dist(root / "torch_dist", weights, config, parallel)
    save_rank_files(root / "ranks", weights, config, parallel)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
