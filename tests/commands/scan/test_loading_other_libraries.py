"""`loads` for the folders of PEFT, diffusers and sentence-transformers."""

import os
import shutil
import warnings

import pytest
import torch

from ckpt_doctor import scan
from ckpt_doctor.analyzer.examination import examine
from ckpt_doctor.loaders.formats.detection import FileCache
from tests.support.model_folders import edit_json, edit_weights, paste, prefixed, problems, tiny, tokenizer_of, without

ADAPTER = "adapter_model.safetensors"
UNET = "unet/diffusion_pytorch_model.safetensors"


def answer(folder):
    report = scan(folder)
    [model] = report.models
    return model.library, model.loads, [finding.code for finding in problems(report)]


def succeeds(load):
    """Whether a library loads it without an exception, and without PEFT's warning of missing keys."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            return load() is not False
        except Exception:
            return False


def adapter(folder, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options)
    get_peft_model(tiny("LlamaForCausalLM"), config).save_pretrained(folder)
    return folder


def peft_loads(folder):
    from peft import PeftModel

    return succeeds(lambda: PeftModel.from_pretrained(tiny("LlamaForCausalLM"), folder))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"rank_pattern": {"layers.1.self_attn.q_proj": 3}},
        {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": "all-linear"},
        {"layers_to_transform": [1]},
    ],
    ids=str,
)
def test_what_peft_saved_loads(tmp_path, options):
    assert answer(adapter(tmp_path, **options)) == ("peft", True, [])


def test_an_adapter_is_described(tmp_path):
    edit_json(adapter(tmp_path) / "adapter_config.json", base_model_name_or_path="org/base")

    [model] = examine([str(tmp_path)], FileCache()).models

    assert (model.is_adapter, model.description) == (True, "LoRA adapter of rank 2 on q_proj, v_proj, for org/base")


def renamed(old, new):
    return lambda weights: {name.replace(old, new): tensor for name, tensor in weights.items()}


ADAPTER_FAULTS = {
    "half a pair": lambda folder: edit_weights(folder / ADAPTER, without("1.self_attn.q_proj.lora_B")),
    "rank": lambda folder: edit_json(folder / "adapter_config.json", r=4),
    "rank of one module": lambda folder: edit_json(folder / "adapter_config.json", rank_pattern={"v_proj": 4}),
    "no magnitudes": lambda folder: edit_json(folder / "adapter_config.json", use_dora=True),
    "cut config": lambda folder: os.truncate(folder / "adapter_config.json", 50),
}


@pytest.mark.parametrize("fault", ADAPTER_FAULTS)
def test_an_adapter_that_peft_cannot_load_is_found(tmp_path, fault):
    ADAPTER_FAULTS[fault](adapter(tmp_path))

    assert not peft_loads(tmp_path)
    assert answer(tmp_path) == ("peft", False, ["bad-config" if fault == "cut config" else "model-mismatch"])


@pytest.mark.parametrize("lost", ["layers.0.", "1.self_attn.v_proj", "q_proj", "lm_head"])
def test_an_adapter_that_lacks_whole_modules_is_not_said_to_load(tmp_path, lost):
    edit_weights(adapter(tmp_path, modules_to_save=["lm_head"]) / ADAPTER, without(lost))

    assert not peft_loads(tmp_path)
    assert answer(tmp_path) == ("peft", None, [])


def test_a_saved_head_that_was_not_gathered_is_found(tmp_path):
    hollow = {"base_model.model.lm_head.weight": torch.empty(0)}
    edit_weights(adapter(tmp_path, modules_to_save=["lm_head"]) / ADAPTER, lambda weights: weights | hollow)

    assert not peft_loads(tmp_path)
    assert answer(tmp_path) == ("peft", False, ["model-mismatch"])


@pytest.mark.parametrize(
    "edit",
    [prefixed("module."), renamed("model.model.", "model._orig_mod.model."), prefixed("base_model.model.")],
    ids=["DDP", "compiled inside", "wrapped twice"],
)
def test_the_printed_command_mends_an_adapters_names(tmp_path, edit):
    edit_weights(adapter(tmp_path / "in") / ADAPTER, edit)

    [finding] = problems(scan(tmp_path / "in"))

    assert not peft_loads(tmp_path / "in")
    assert peft_loads(paste(finding, tmp_path / "out"))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


PIPELINE_FAULTS = {
    None: lambda folder: None,
    "lost part": lambda folder: shutil.rmtree(folder / "scheduler"),
    "lost weights": lambda folder: (folder / UNET).unlink(),
    "lost block": lambda folder: edit_weights(folder / UNET, without("up_blocks.1.")),
    "prefix": lambda folder: edit_weights(folder / UNET, prefixed("_orig_mod.")),
    "channels": lambda folder: edit_json(folder / "unet/config.json", in_channels=9),
    "channels out": lambda folder: edit_json(folder / "unet/config.json", out_channels=6),
    "lost last layer": lambda folder: edit_weights(folder / UNET, without("conv_out")),
    "cut index": lambda folder: os.truncate(folder / "model_index.json", 30),
    "cut scheduler": lambda folder: os.truncate(folder / "scheduler/scheduler_config.json", 30),
}


@pytest.mark.parametrize("fault", PIPELINE_FAULTS)
def test_a_pipeline_gets_the_answer_of_diffusers(tmp_path, pipeline, fault):
    from diffusers import DiffusionPipeline

    PIPELINE_FAULTS[fault](folder := shutil.copytree(pipeline, tmp_path / "pipeline"))

    report = scan(folder)

    # Weights that it misses stay on the meta device, and moving them fails.
    really = succeeds(lambda: DiffusionPipeline.from_pretrained(folder).unet.to("cpu"))
    assert (report.models[0].library, report.models[0].path) == ("diffusers", str(folder))
    assert report.models[0].loads == really == (not report.errors) == (fault is None)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tiny("BertModel").save_pretrained(base := tmp_path_factory.mktemp("bert"))
    tokenizer_of(40).save_pretrained(base)
    torch.manual_seed(0)
    stack = [modules.Transformer(str(base)), modules.Pooling(8), modules.Dense(8, 4), modules.Normalize()]
    SentenceTransformer(modules=stack).save(str(folder := tmp_path_factory.mktemp("encoder")), create_model_card=False)
    return folder


ENCODER_FAULTS = {
    None: lambda folder: None,
    "lost pooling": lambda folder: shutil.rmtree(folder / "1_Pooling"),
    "lost weights": lambda folder: (folder / "model.safetensors").unlink(),
    "lost dense weights": lambda folder: (folder / "2_Dense/model.safetensors").unlink(),
    "dense size": lambda folder: edit_json(folder / "2_Dense/config.json", out_features=5),
    "vocabulary": lambda folder: edit_json(folder / "config.json", vocab_size=41),
    "cut modules": lambda folder: os.truncate(folder / "modules.json", 30),
}


@pytest.mark.parametrize("fault", ENCODER_FAULTS)
def test_an_encoder_gets_the_answer_of_sentence_transformers(tmp_path, encoder, fault):
    from sentence_transformers import SentenceTransformer

    ENCODER_FAULTS[fault](folder := shutil.copytree(encoder, tmp_path / "encoder"))

    library, loads, codes = answer(folder)

    assert library == "sentence-transformers"
    assert loads == succeeds(lambda: SentenceTransformer(str(folder))) == (not codes) == (fault is None)


def test_a_router_needs_no_weights_of_its_own(tmp_path, encoder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Router

    routes = [list(SentenceTransformer(str(encoder))) for _ in ("query", "document")]
    SentenceTransformer(modules=[Router.for_query_document(*routes)]).save(str(tmp_path), create_model_card=False)

    assert succeeds(lambda: SentenceTransformer(str(tmp_path)))
    assert not problems(scan(tmp_path))
