"""A tiny real model of any class of transformers."""

import torch
import transformers

_SMALL = {
    96: "vocab_size decoder_vocab_size",
    64: "max_position_embeddings n_positions",
    32: "hidden_size d_model n_embd embed_dim embedding_size dim out_hidden_size projection_dim",
    24: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim",
    12: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    8: "head_dim d_kv kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim",
    4: "num_attention_heads n_head num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer num_layers depth encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    1: "first_k_dense_replace n_group topk_group",
}
_SIZES = {field: size for size, fields in _SMALL.items() for field in fields.split()}


def tiny_model(name):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class.from_dict(_shrunk(kind.config_class().to_dict()))).eval()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.normal_()  # Equal experts, or norms of all ones, would hide a mix-up.
    return model


def _shrunk(config):
    layers = config.get("num_hidden_layers")
    small = {}
    for field, value in config.items():
        if isinstance(value, dict):
            value = _shrunk(value)
        elif type(value) is int and field in _SIZES:
            value = min(value, _SIZES[field])
        elif type(value) is int and field.endswith(("token_id", "token_index")):
            value = min(value, 3)
        elif isinstance(value, list) and field.endswith("token_id"):
            value = [3]
        elif isinstance(value, list) and len(value) == layers and layers > 2:
            value = [value[0], value[-1]]
        small[field] = value
    return small
