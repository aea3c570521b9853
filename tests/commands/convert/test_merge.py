"""`--merge-into` gives what PEFT's `merge_and_unload` and `save_pretrained` give, and the trained model's logits."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch.testing import assert_close

from ckpt_doctor import convert
from tests.support.conversions import assert_identical
from tests.support.loras import SIZES, llama, logits_of, opened, saved_base, with_lora
from tests.support.model_folders import edit_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def biased():
    return llama(attention_bias=True, mlp_bias=True)


def tied():
    return llama(tie_word_embeddings=True)


def gpt2(**changes):
    config = transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=2, n_head=2, n_positions=8, **changes)
    config.bos_token_id = config.eos_token_id = 1
    return transformers.GPT2LMHeadModel(config)


def mixtral(**changes):
    config = SIZES | {"num_key_value_heads": 1, "num_local_experts": 11, "experts_implementation": "eager"} | changes
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**config))


def gpt_oss():
    """Its experts are held transposed, and with these sizes one of them is square, as in the published models."""
    sizes = SIZES | {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8, "num_local_experts": 4}
    return transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes, experts_implementation="eager"))


def llava():
    text = transformers.LlamaConfig(**SIZES)
    vision = transformers.CLIPVisionConfig(**SIZES | {"image_size": 8, "patch_size": 4})
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=39)
    return transformers.LlavaForConditionalGeneration(config)


def nomic_bert():
    """Its query, key and value are one weight on disk."""
    return transformers.NomicBertModel(transformers.NomicBertConfig(**SIZES))


def bert():
    """Its head ties a bias as well."""
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def t5():
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


EMBEDDING = ["embed_tokens", "q_proj"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {
    "rank_pattern": {"v_proj": 5, r"layers\.1\..*up_proj": 2},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 1, "(q|v)_proj": 20, "proj": 100},
}
KINDS = {
    "lora": (llama, {"target_modules": "all-linear"}),
    "rslora": (llama, {"use_rslora": True}),
    "patterns": (llama, PATTERNS),
    "patterns-rslora": (llama, PATTERNS | {"use_rslora": True}),
    "dora": (llama, {"use_dora": True}),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d-dora": (gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d-square-mlp": (lambda: gpt2(n_inner=16), {"target_modules": ["c_fc", "c_proj"]}),
    "conv1d-and-linear": (lambda: gpt2(tie_word_embeddings=False), {"target_modules": ["c_proj", "lm_head"]}),
    "embedding": (llama, {"target_modules": [*EMBEDDING, "lm_head"]}),
    "embedding-dora": (llama, {"target_modules": EMBEDDING, "use_dora": True}),
    "all-biases": (biased, {"bias": "all"}),
    "own-biases": (biased, {"bias": "lora_only"}),
    "lora-bias": (biased, {"lora_bias": True, "bias": "lora_only"}),
    "modules-to-save": (llama, {"modules_to_save": ["lm_head", "norm"]}),
    "trained-tokens": (llama, {"trainable_token_indices": [9, 4]}),
    "tied": (tied, {}),
    "tied-head-saved": (tied, {"modules_to_save": ["lm_head"]}),
    "tied-embedding-saved": (tied, {"modules_to_save": ["embed_tokens"]}),
    "tied-and-kept": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-trained-tokens": (tied, {"trainable_token_indices": {"embed_tokens": [9, 4]}}),
    "tied-bias": (bert, {"target_modules": ["query", "dense"], "bias": "all"}),
    "tied-bias-head-saved": (bert, {"target_modules": ["query"], "modules_to_save": ["decoder"]}),
    "encoder-decoder": (t5, {"target_modules": ["q", "wo"]}),
    "experts-split-on-disk": (mixtral, EXPERTS | {"alpha_pattern": {"experts.down_proj": 2}}),
    "router": (
        mixtral,
        {"target_modules": [], "target_parameters": ["mlp.gate.weight"], "alpha_pattern": {"gate.weight": 2}},
    ),
    "square-experts": (lambda: mixtral(intermediate_size=16), EXPERTS),
    "transposed-experts": (gpt_oss, EXPERTS),
    "renamed-on-disk": (llava, {"target_modules": ["q_proj", "linear_1", "lm_head"], "modules_to_save": ["norm"]}),
    "convolution-dora": (llava, {"target_modules": ["patch_embedding"], "use_dora": True}),
    "fused-on-disk": (nomic_bert, {"target_modules": ["q_proj", "v_proj"]}),
    "fused-on-disk-dora": (nomic_bert, {"target_modules": ["k_proj"], "use_dora": True}),
}


def merged(folder, base="base", **options):
    return convert(folder / "adapter", merge_into=folder / base, output=folder / "out", **options)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_equals_peft(adapted, kind, folder):
    """The output has the trained model's logits, and the names, shapes and values that PEFT's merge is saved with."""
    inputs = {"decoder_input_ids": torch.tensor([[1, 2]] * 2)} if adapted.config.is_encoder_decoder else {}
    assert_close(logits_of(opened(kind, folder / "out"), **inputs), logits_of(adapted, **inputs), rtol=1e-4, atol=1e-5)
    adapted.merge_and_unload().save_pretrained(folder / "peft")
    expected = load_file(folder / "peft/model.safetensors")
    assert_close(load_file(folder / "out/model.safetensors"), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_merge_equals_pefts(tmp_path, name):
    make, settings = KINDS[name]
    kind = saved_base(tmp_path / "base", make)
    adapted = with_lora(kind.from_pretrained(tmp_path / "base"), **settings)
    adapted.save_pretrained(tmp_path / "adapter")

    result = merged(tmp_path)

    assert (result.findings, result.notes) == ([], [])
    assert_equals_peft(adapted, kind, tmp_path)


@pytest.mark.parametrize(
    "name", ["dora", "conv1d-dora", "embedding", "trained-tokens", "experts-split-on-disk", "fused-on-disk-dora"]
)
def test_a_weight_of_many_tiles_and_blocks_is_merged_alike(tmp_path, monkeypatch, name):
    monkeypatch.setattr("ckpt_doctor.converters.stream.schedule._COMPUTED_ITEMS", 170)
    monkeypatch.setattr("ckpt_doctor.converters.merging.formulas._ITEMS_READ_AT_ONCE", 120)
    monkeypatch.setattr("ckpt_doctor.converters.merging.formulas._BLOCK_ITEMS", 50)
    monkeypatch.setattr("ckpt_doctor.converters.merging.formulas._SMALL_PRODUCT", 150)
    test_each_kind_of_merge_equals_pefts(tmp_path, name)


def tokenizer_of(size, template):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, unk_token="w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


@pytest.mark.parametrize("make", [llama, tied])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [41, 43]},
    ],
    ids=str,
)
def test_a_resized_vocabulary_comes_with_its_config_and_its_tokenizer(tmp_path, make, settings):
    kind = saved_base(tmp_path / "base", make)
    tokenizer_of(40, "the base's").save_pretrained(tmp_path / "base")
    model = kind.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(44, mean_resizing=False)
    adapted = with_lora(model, **settings)
    adapted.save_pretrained(tmp_path / "adapter")
    assert [finding.code for finding in merged(tmp_path, dry_run=True).findings] == ["model-mismatch"]
    tokenizer_of(44, None).save_pretrained(tmp_path / "adapter")

    assert merged(tmp_path).findings == []

    assert_equals_peft(adapted, kind, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (len(tokenizer), tokenizer.chat_template) == (44, None)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
    ids=str,
)
def test_a_lora_on_one_end_of_a_tie_changes_only_that_end(tmp_path, settings, stays_tied):
    """PEFT's own merge adds to the shared weight here, and so gives a model that was never trained."""
    kind = saved_base(tmp_path / "base", tied)
    adapted = with_lora(kind.from_pretrained(tmp_path / "base"), **settings)
    adapted.save_pretrained(tmp_path / "adapter")

    merged(tmp_path)

    assert_close(logits_of(opened(kind, tmp_path / "out")), logits_of(adapted), rtol=1e-4, atol=1e-5)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is stays_tied
    assert ("lm_head.weight" in load_file(tmp_path / "out/model.safetensors")) is not stays_tied


@pytest.mark.parametrize("make", [llama, tied])
def test_a_classifier_on_a_language_model_gets_its_head_and_its_class(tmp_path, make):
    saved_base(tmp_path / "base", make)
    kind = transformers.LlamaForSequenceClassification
    config = config_of(tmp_path / "base") | {"pad_token_id": 0}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    adapted = with_lora(kind.from_pretrained(tmp_path / "base", num_labels=3), task_type="SEQ_CLS")
    adapted.save_pretrained(tmp_path / "adapter")

    merged(tmp_path)

    assert config_of(tmp_path / "out")["architectures"] == [kind.__name__]
    assert_equals_peft(adapted, kind, tmp_path)


def saved_adapter(folder, kind, **settings):
    adapted = with_lora(kind.from_pretrained(folder / "base"), **settings)
    adapted.save_pretrained(folder / "adapter")
    return adapted


def test_a_classifier_gets_the_class_of_its_model_type(tmp_path):
    config = transformers.Gemma3TextConfig(**SIZES, num_key_value_heads=1, head_dim=8)
    saved_base(tmp_path / "base", lambda: transformers.Gemma3ForCausalLM(config))
    kind = type(transformers.AutoModelForSequenceClassification.from_config(config))
    saved_adapter(tmp_path, kind, task_type="SEQ_CLS")

    assert not merged(tmp_path).findings
    assert config_of(tmp_path / "out")["architectures"] == [kind.__name__]


@pytest.mark.parametrize("saved", [[], ["pooler"]], ids=["lost", "saved"])
@pytest.mark.parametrize("family", ["Bert", "DebertaV2"])
def test_a_pooler_that_neither_side_has_is_named(tmp_path, family, saved):
    base, kind = (getattr(transformers, f"{family}For{task}") for task in ("MaskedLM", "SequenceClassification"))
    saved_base(tmp_path / "base", lambda: base(base.config_class(**SIZES)))
    saved_adapter(tmp_path, kind, task_type="SEQ_CLS", target_modules=["output.dense"], modules_to_save=saved)

    said = " ".join(finding.message for finding in merged(tmp_path).findings)

    missing = kind.from_pretrained(tmp_path / "out", output_loading_info=True)[1]["missing_keys"]
    assert ("pooler.dense.weight" in said) == bool(missing) == (not saved)


def with_a_head_of_its_own(weights):
    return weights | {"lm_head.weight": torch.randn(40, 16)}


def with_old_norms(weights):
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weights[name] for name in weights
    }


def without_the_bodys_prefix(weights):
    return {name.removeprefix("transformer."): each for name, each in weights.items()}


@pytest.mark.parametrize(
    ("make", "edit", "settings"),
    [
        (tied, with_a_head_of_its_own, {"target_modules": ["embed_tokens"]}),
        (tied, with_a_head_of_its_own, {"target_modules": ["lm_head"]}),
        (bert, with_old_norms, {"target_modules": ["query"], "bias": "all"}),
        (gpt2, without_the_bodys_prefix, {"target_modules": ["c_attn", "lm_head"]}),
    ],
)
def test_a_base_file_that_save_pretrained_would_not_write_today(tmp_path, make, edit, settings):
    kind = saved_base(tmp_path / "base", make)
    edit_weights(tmp_path / "base/model.safetensors", edit)
    adapted = saved_adapter(tmp_path, kind, **settings)

    merged(tmp_path)

    assert_close(logits_of(opened(kind, tmp_path / "out")), logits_of(adapted), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_a_base_file_without_the_bodys_prefix_as_gpt2_is_published(tmp_path, settings):
    kind = saved_base(tmp_path / "base", gpt2)
    file = tmp_path / "base/model.safetensors"
    save_file({name.removeprefix("transformer."): each.clone() for name, each in load_file(file).items()}, file)
    adapted = with_lora(kind.from_pretrained(tmp_path / "base"), target_modules=["c_attn"], **settings)
    adapted.save_pretrained(tmp_path / "adapter")

    merged(tmp_path)

    assert_equals_peft(adapted, kind, tmp_path)


def test_an_adapter_that_was_trained_on_the_body_alone(tmp_path):
    kind = saved_base(tmp_path / "base")
    adapted = with_lora(transformers.AutoModel.from_pretrained(tmp_path / "base"), **PATTERNS)
    adapted.save_pretrained(tmp_path / "adapter")

    merged(tmp_path)

    assert_close(logits_of(opened(kind, tmp_path / "out").model), logits_of(adapted), rtol=1e-4, atol=1e-5)


def test_an_adapter_with_the_names_on_disk_as_transformers_4_trained_them(tmp_path):
    kind = saved_base(tmp_path / "base", mixtral)
    with_lora(llama(), target_modules=["q_proj"]).peft_config["default"].save_pretrained(tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config | {"target_modules": ["w1", "w2", "w3"]}))
    factors = {}
    for name, weight in load_file(tmp_path / "base/model.safetensors").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = torch.randn(3, weight.shape[1]) / 10
            factors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 3) / 10
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")

    merged(tmp_path)

    adapted = PeftModel.from_pretrained(kind.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert_equals_peft(adapted, kind, tmp_path)


@pytest.mark.parametrize(
    ("held", "flag", "written"),
    [
        (torch.bfloat16, "keep", torch.bfloat16),
        (torch.float16, "keep", torch.float16),
        (torch.float32, "bf16", torch.bfloat16),
        (torch.bfloat16, "fp32", torch.float32),
    ],
)
def test_the_sum_is_taken_in_fp32_and_rounded_once(tmp_path, held, flag, written):
    kind = saved_base(tmp_path / "base", dtype=held, max_shard_size="3KB")
    adapted = with_lora(
        kind.from_pretrained(tmp_path / "base", dtype=torch.float32), modules_to_save=["norm"], lora_alpha=6
    )
    with torch.no_grad():  # With few bits in the factors their product is exact, in whatever order it is summed.
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.copy_((parameter * 512).round() / 512)
    adapted.save_pretrained(tmp_path / "adapter")

    merged(tmp_path, dtype=flag, max_shard_size="4KB")

    model = opened(kind, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert_identical(model.state_dict(), adapted.merge_and_unload().to(written).state_dict())


def test_torch_files_on_both_sides_and_a_tie_by_shared_bytes(tmp_path):
    kind = saved_base(tmp_path / "base", tied)
    model = kind.from_pretrained(tmp_path / "base")
    torch.save(model.state_dict(), tmp_path / "base/pytorch_model.bin")
    (tmp_path / "base/model.safetensors").unlink()
    adapted = with_lora(model)
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=False)

    assert merged(tmp_path).unchecked_bytes < 1000  # The small JSON files have no CRC.

    assert_equals_peft(adapted, kind, tmp_path)


def test_a_whole_live_state_dict_is_merged_as_its_adapter(tmp_path):
    kind = saved_base(tmp_path / "base")
    adapted = with_lora(kind.from_pretrained(tmp_path / "base"), use_dora=True, modules_to_save=["lm_head"])
    adapted.peft_config["default"].save_pretrained(tmp_path / "adapter")
    torch.save(adapted.state_dict(), tmp_path / "adapter/pytorch_model.bin")

    merged(tmp_path)

    assert_equals_peft(adapted, kind, tmp_path)


def test_an_adapter_of_sentence_transformers_keeps_its_pooling_and_its_dense_layer(tmp_path):
    from peft import LoraConfig
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    saved_base(tmp_path / "base", lambda: transformers.BertModel(transformers.BertConfig(**SIZES)))
    tokenizer = tokenizer_of(40, None)
    tokenizer.pad_token = "w0"
    tokenizer.save_pretrained(tmp_path / "base")
    stack = [modules.Transformer(str(tmp_path / "base")), modules.Pooling(16, "max"), modules.Dense(16, 4)]
    trained = SentenceTransformer(modules=stack)
    trained.add_adapter(LoraConfig(r=2, target_modules=["value"], init_lora_weights=False))
    trained.save(str(tmp_path / "adapter"), create_model_card=False)

    result = merged(tmp_path)

    assert (result.findings, result.notes) == ([], [])
    assert_close(SentenceTransformer(str(tmp_path / "out")).encode(["w1"]), trained.encode(["w1"]))
