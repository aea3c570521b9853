"""Writes a bf16 base and a LoRA on all its linear layers: python -m benchmarks.merge_inputs FOLDER NAME."""

import json
import math
import sys
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import LlamaConfig

from benchmarks.inputs import Shapes, llama_shapes

RANK = 16
SIZES = {
    "merge-1.9gb": {"layers": 16, "hidden": 2048, "inner": 5504, "vocab": 34642, "kv": 2048},
    "merge-70b-width": {"layers": 4, "hidden": 8192, "inner": 28672, "vocab": 128256, "kv": 1024},
}


def write_holes(path: Path, shapes: Shapes) -> None:
    """A safetensors file of zeros that takes no room on disk."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def write(root: Path, name: str) -> None:
    torch.manual_seed(0)
    sizes = SIZES[name]
    shapes = llama_shapes(**sizes)
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        vocab_size=sizes["vocab"],
        hidden_size=sizes["hidden"],
        intermediate_size=sizes["inner"],
        num_hidden_layers=sizes["layers"],
        num_attention_heads=sizes["hidden"] // 128,
        num_key_value_heads=sizes["kv"] // 128,
    ).save_pretrained(root / "base")
    if name == "merge-70b-width":
        write_holes(root / "base/model.safetensors", shapes)
    else:
        weights = {key: (torch.rand(shape) - 0.5).bfloat16() for key, shape in shapes.items()}
        save_file(weights, root / "base/model.safetensors", {"format": "pt"})

    linear = {key.removesuffix(".weight"): shape for key, shape in shapes.items() if "_proj" in key}
    targets = sorted({module.rpartition(".")[2] for module in linear})
    LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets).save_pretrained(root / "adapter")
    factors = {}
    for module, (outputs, inputs) in linear.items():
        factors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, inputs) / 50
        factors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 50
    save_file(factors, root / "adapter/adapter_model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2])
