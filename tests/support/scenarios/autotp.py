"""Models of transformers under DeepSpeed's AutoTP, and DeepSpeed's own ways to join their slices."""

import sys

import torch

from tests.support.deepspeed_runs import start_engine
from tests.support.ranks import run_ranks

_SIZES = {
    "vocab_size": 45,
    "hidden_size": 24,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_model(model_type, seed=0, **fields):
    """A tiny model in which no norm or bias is constant, so that a mix-up shows."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SIZES | fields))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def _trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def save_autotp(
    folder, *, tp, zero, model_type="llama", frozen=(), steps=1, dtype="bf16", seed=0, preset=None, **fields
):
    """Train and save. Gives the whole weights in the training dtype: as DeepSpeed gathers them, or as they began."""
    model = random_model(model_type, seed, **fields).to(torch.bfloat16 if dtype == "bf16" else torch.float32)
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    if torch.distributed.get_rank() == 0:
        model.config.save_pretrained(folder)
    cut = {"autotp_size": tp} | ({"preset_model": preset} if preset else {})
    engine = start_engine(model, zero=zero, dtype=dtype, groups=_trained, tensor_parallel=cut)
    for step in range(steps):
        seeded = torch.Generator().manual_seed(100 * step + torch.distributed.get_rank() // tp)
        tokens = torch.randint(model.config.vocab_size, (2, 5), generator=seeded)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    engine.save_checkpoint(folder)
    if not steps:
        return initial
    gathered = engine._consolidated_16bit_state_dict()
    return gathered and {name: tensor.clone() for name, tensor in gathered.items()}


def to_universal(tag, output):
    """Run the real ds_to_universal.py."""
    run_ranks(None, _to_universal, tag, output)
    return output


def _to_universal(tag, output):
    from deepspeed.checkpoint import ds_to_universal

    workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    sys.argv[1:] = ["--input_folder", str(tag), "--output_folder", str(output), *workers]
    sys.argv.append("--no_strict")  # Otherwise it fails on the patterns of frozen weights, which it does not join.
    sys.argv.append("--inject_missing_state")  # A pipeline has no universal_checkpoint_info.
    ds_to_universal.main(ds_to_universal.parse_arguments())
