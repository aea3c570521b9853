"""Pipelines, sentence-transformers models and variants, opened by the real libraries."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

from ckpt_doctor import convert, scan
from tests.support.architectures import tiny_model
from tests.support.cases import contents
from tests.support.conversions import assert_identical, refusal_of, saved

pytestmark = pytest.mark.slow
SENTENCES = ["a b c", "c a"]


def tiny_unet():
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return UNet2DModel(8, block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=4, **blocks).eval()


def tiny_pipeline(networks):
    from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, LDMPipeline, VQModel

    if networks == 1:
        return DDPMPipeline(tiny_unet(), DDPMScheduler())
    return LDMPipeline(VQModel(block_out_channels=[8], norm_num_groups=4).eval(), tiny_unet(), DDIMScheduler())


def image_of(pipeline):
    return pipeline(num_inference_steps=1, generator=torch.manual_seed(1), output_type="np").images.tolist()


@pytest.mark.parametrize("networks", [1, 2])
@pytest.mark.parametrize("to", ["safetensors", "hf"])
def test_a_pipeline_keeps_its_tree_and_draws_the_same_image(tmp_path, networks, to):
    from diffusers import DiffusionPipeline

    source = tiny_pipeline(networks)
    source.save_pretrained(tmp_path / "in", safe_serialization=False)
    source.save_pretrained(tmp_path / "expected")

    result = convert(tmp_path / "in", to, tmp_path / "out")

    assert contents(tmp_path / "out").keys() == contents(tmp_path / "expected").keys()
    opened = DiffusionPipeline.from_pretrained(tmp_path / "out", use_safetensors=True)
    assert_identical(opened.unet.state_dict(), source.unet.state_dict())
    # The same weights, mapped from any safetensors file, can round differently in the last bit.
    torch.testing.assert_close(image_of(opened), image_of(source), rtol=0, atol=1e-5)
    assert result.findings == scan(tmp_path / "out").findings == []


def test_variants_stay_variants_also_in_shards_and_what_is_not_carried_over_is_named(tmp_path):
    from diffusers import DiffusionPipeline

    source = tiny_pipeline(1)
    source.save_pretrained(tmp_path / "in", safe_serialization=False)
    source.unet.half().save_pretrained(tmp_path / "in/unet", safe_serialization=False, variant="fp16")
    saved(tmp_path / "in", {"w": torch.ones(2, 2)}, "original.ckpt")
    (tmp_path / "in/unet/model.onnx").write_text("another runtime's")
    (tmp_path / "in/README.md").write_text("a card")

    convert(tmp_path / "in", output=tmp_path / "out")
    result = convert(tmp_path / "in", output=tmp_path / "out", max_shard_size="10KB", force=True)

    variant = DiffusionPipeline.from_pretrained(tmp_path / "out", variant="fp16", torch_dtype=torch.float16)
    assert_identical(variant.unet.state_dict(), source.unet.state_dict())
    assert not (tmp_path / "out/unet/diffusion_pytorch_model.fp16.safetensors").exists()
    assert (sorted(result.left_out), result.findings) == (["original.ckpt", "unet/model.onnx"], [])
    assert (tmp_path / "out/README.md").read_text() == "a card"


def test_a_damaged_part_stops_the_whole_pipeline(tmp_path):
    tiny_pipeline(2).save_pretrained(tmp_path / "in")
    file = tmp_path / "in/vqvae/diffusion_pytorch_model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])

    assert refusal_of(tmp_path / "in").path == str(file)


def test_a_part_that_the_input_lacks_too_is_a_warning(tmp_path):
    tiny_pipeline(2).save_pretrained(tmp_path / "in")
    shutil.rmtree(tmp_path / "in/vqvae")

    (finding,) = convert(tmp_path / "in", output=tmp_path / "out").findings

    assert (finding.code, finding.severity, finding.path) == ("missing-file", "warning", str(tmp_path / "in/vqvae"))


def test_a_diffusers_model_from_shards_gets_the_name_that_diffusers_opens(tmp_path):
    unet = tiny_unet()
    unet.save_config(tmp_path / "base")
    dcp.save({"model": unet.state_dict()}, checkpoint_id=tmp_path / "save/pytorch_model_fsdp_0", no_dist=True)

    convert(tmp_path / "save", "hf", tmp_path / "out", config=tmp_path / "base")

    assert_identical(type(unet).from_pretrained(tmp_path / "out").state_dict(), unet.state_dict())


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = tmp_path_factory.mktemp("bert")
    tiny_model("BertModel").save_pretrained(base)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(base)
    layers = [modules.Transformer(str(base)), modules.Pooling(32, "cls"), modules.Dense(32, 8), modules.Normalize()]
    return SentenceTransformer(modules=layers, device="cpu")


def embeddings_of(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(SENTENCES).tolist()


def test_a_sentence_transformers_model_gives_the_same_embeddings(tmp_path, encoder):
    encoder.save(str(tmp_path / "in"), safe_serialization=False, create_model_card=False)

    result = convert(tmp_path / "in", "hf", tmp_path / "out")

    assert embeddings_of(tmp_path / "out") == encoder.encode(SENTENCES).tolist()
    assert (result.left_out, list((tmp_path / "out").rglob("*.bin"))) == ([], [])


def test_its_shards_are_cut_into_its_modules_and_a_run_gives_its_newest_save(tmp_path, encoder):
    save = tmp_path / "run/checkpoint-2"
    encoder.save(str(save), create_model_card=False)
    for file in save.rglob("*.safetensors"):
        file.unlink()
    dcp.save({"model": encoder.state_dict()}, checkpoint_id=save / "pytorch_model_fsdp_0", no_dist=True)

    convert(tmp_path / "run", "hf", tmp_path / "out")

    assert embeddings_of(tmp_path / "out") == encoder.encode(SENTENCES).tolist()


def test_a_variant_alone_gets_the_name_and_the_config_that_from_pretrained_needs(tmp_path):
    model = tiny_model("LlamaForCausalLM").half()
    model.config.save_pretrained(tmp_path / "in")
    file = saved(tmp_path / "in", model.state_dict(), "pytorch_model.fp16.bin")

    convert(tmp_path / "in", output=tmp_path / "out")
    convert(file)

    assert_identical(type(model).from_pretrained(tmp_path / "out", variant="fp16").state_dict(), model.state_dict())
    assert_identical(load_file(tmp_path / "in/model.fp16.safetensors"), model.state_dict())
