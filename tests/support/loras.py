"""Tiny real base models, and real PEFT adapters for them whose every trained value is random."""

import peft
import torch
import transformers

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.arange(3, 15).reshape(2, 6)


def llama(**changes):
    config = transformers.LlamaConfig(**SIZES | {"num_key_value_heads": 1, "tie_word_embeddings": False} | changes)
    return transformers.LlamaForCausalLM(config)


def saved_base(folder, make=llama, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder, **options)
    return type(model)


def with_lora(model, **settings):
    """The model with an adapter, as if trained."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj", "up_proj"]} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    seen = set()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad and parameter.data_ptr() not in seen:
                seen.add(parameter.data_ptr())
                parameter += torch.randn_like(parameter) * 0.1
    return adapted


def logits_of(model, **inputs):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **inputs)[0]


def opened(kind, folder):
    """The model in a folder, which must have every weight that the class needs and no other."""
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
