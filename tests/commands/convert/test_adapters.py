"""PEFT adapters from the checkpoints of their runs, which may hold only the trained weights."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from ckpt_doctor import convert, diff
from tests.support.conversions import assert_identical, converted, refusal_of, saved
from tests.support.trainer_runs import tiny_llama

ADAPTER = "adapter_model.safetensors"
TOKENS = torch.tensor([[1, 2, 3]])


@pytest.fixture(scope="module")
def frozen_a(tmp_path_factory):
    import peft

    folder = tmp_path_factory.mktemp("frozen-a")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_llama(), config)
    model.save_pretrained(folder)
    torch.save({name: p for name, p in model.named_parameters() if "lora_B" in name}, folder / "pytorch_model.bin")
    return folder


@pytest.fixture
def trained(frozen_a, tmp_path):
    return shutil.copytree(frozen_a, tmp_path / "run") / "pytorch_model.bin"


def test_a_frozen_factor_is_taken_from_the_adapter_file_beside_it(trained, tmp_path):
    result = convert(trained, output=tmp_path / "out")

    assert_identical(load_file(tmp_path / "out" / ADAPTER), load_file(trained.with_name(ADAPTER)))
    assert any(str(trained.with_name(ADAPTER)) in note for note in result.notes)
    assert diff(trained, tmp_path / "out").same


def test_that_file_is_an_input_which_force_does_not_replace(trained):
    assert "inputs" in refusal_of(trained, output=trained.with_name(ADAPTER), force=True).message


@pytest.mark.parametrize("damage", ["gone", "hollow", "cut"])
def test_without_it_the_adapter_is_refused_unless_a_part_is_asked_for(trained, tmp_path, damage):
    file = trained.with_name(ADAPTER)
    names, content = list(load_file(file)), file.read_bytes()
    file.unlink()
    if damage == "hollow":
        save_file({name: torch.zeros(0) for name in names}, file)
    elif damage == "cut":
        file.write_bytes(content[: 8 + int.from_bytes(content[:8], "little") + 4])

    finding = refusal_of(trained)
    convert(trained, output=tmp_path / "part", trainable_only=True)

    assert (finding.code, "lora_A" in finding.message) == ("partial-weights", True)
    assert load_file(tmp_path / "part" / ADAPTER).keys() == {name for name in names if "lora_B" in name}


def lora(**settings):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(tiny_llama(), config).eval()


def in_dcp_with_saved_names(model, folder):
    import peft

    model.peft_config["default"].save_pretrained(folder)
    state = {"model": peft.get_peft_model_state_dict(model)}
    dcp.save(state, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)


def in_rank_files(model, folder):
    model.get_base_model().config.save_pretrained(folder / "huggingface")
    model.peft_config["default"].save_pretrained(folder / "lora_adapter")
    torch.save(model.state_dict(), folder / "model_world_size_1_rank_0.pt")


def whole_and_wrapped(model, folder):
    model.get_base_model().config.save_pretrained(folder)
    model.peft_config["default"].save_pretrained(folder)
    torch.save({f"module.{name}": each for name, each in model.state_dict().items()}, folder / "pytorch_model.bin")


@pytest.mark.parametrize("to", ["safetensors", "hf"])
@pytest.mark.parametrize("save", [in_dcp_with_saved_names, in_rank_files, whole_and_wrapped])
def test_an_adapter_from_any_layout_opens_in_peft_and_gives_the_same_logits(tmp_path, save, to):
    import peft

    model = lora(modules_to_save=["norm"], use_dora=True)
    model.save_pretrained(tmp_path / "expected")
    save(model, tmp_path / "save")

    result = convert(tmp_path / "save", to, tmp_path / "out")

    assert (sorted(result.files), result.findings) == (["adapter_config.json", ADAPTER], [])
    assert_identical(load_file(tmp_path / "out" / ADAPTER), load_file(tmp_path / "expected" / ADAPTER))
    assert torch.equal(
        peft.PeftModel.from_pretrained(tiny_llama(), tmp_path / "out")(TOKENS).logits, model(TOKENS).logits
    )


def test_a_whole_peft_model_without_its_config_never_becomes_a_model_file(tmp_path):
    model = lora()
    model.save_pretrained(tmp_path / "expected")
    path = saved(tmp_path, model.state_dict())

    warned = convert(path, output=tmp_path / "plain")
    convert(path, "hf", tmp_path / "out", config=tmp_path / "expected/adapter_config.json")

    assert (warned.files, [finding.code for finding in warned.findings]) == ([ADAPTER], ["missing-file"])
    assert "--config" in refusal_of(path, to="hf").help
    assert_identical(load_file(tmp_path / "out" / ADAPTER), load_file(tmp_path / "expected" / ADAPTER))
    assert_identical(converted(path), model.state_dict())


@pytest.mark.parametrize("method", ["another name", "computed prompt"])
def test_a_peft_model_whose_adapter_cannot_be_taken_out_is_never_written_in_silence(tmp_path, method):
    import peft

    if method == "another name":
        model = peft.get_peft_model(tiny_llama(), peft.IA3Config(), adapter_name="mine")
    else:
        model = peft.get_peft_model(tiny_llama(), peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model.active_peft_config.save_pretrained(tmp_path / "save")
    path = saved(tmp_path / "save", model.state_dict(), "pytorch_model.bin")

    assert "PEFT" in refusal_of(path, to="hf").message
    assert any("PEFT" in finding.message for finding in convert(path, output=tmp_path / "out").findings)


def test_a_learned_prompt_gets_the_name_that_peft_saves(tmp_path):
    import peft

    model = peft.get_peft_model(tiny_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model.save_pretrained(tmp_path / "save")

    convert(saved(tmp_path / "save", model.state_dict(), "pytorch_model.bin"), "hf", tmp_path / "out")

    assert_identical(load_file(tmp_path / "out" / ADAPTER), load_file(tmp_path / "save" / ADAPTER))


@pytest.mark.parametrize("has_hollow_file", [True, False])
@pytest.mark.parametrize(
    ("method", "settings", "frozen"),
    [
        ("LoraConfig", {"use_dora": True}, "lora_magnitude_vector"),
        ("LoraConfig", {"modules_to_save": ["lm_head"]}, "lm_head"),
        ("AdaLoraConfig", {"total_step": 5}, "lora_E"),
        ("LoHaConfig", {}, "hada_w1_a"),
    ],
)
def test_any_lost_part_of_an_adapter_is_refused(tmp_path, method, settings, frozen, has_hollow_file):
    import peft

    model = peft.get_peft_model(tiny_llama(), getattr(peft, method)(target_modules=["q_proj"], **settings))
    model.save_pretrained(tmp_path / "save")
    file = tmp_path / "save" / ADAPTER
    names = list(load_file(file))
    file.unlink()
    if has_hollow_file:
        save_file({name: torch.zeros(0) for name in names}, file)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad and frozen not in name}

    finding = refusal_of(saved(tmp_path / "save", trained, "pytorch_model.bin"))

    assert (finding.code, frozen in finding.message) == ("partial-weights", True)
