"""`--to hf` against what the real `save_pretrained` writes and the real `from_pretrained` makes of it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from ckpt_doctor import convert, scan
from tests.support.architectures import tiny_model
from tests.support.cases import contents, target
from tests.support.conversions import assert_identical, refusal_of

WEIGHTS = "model.safetensors"
TOKENS = torch.tensor([[4, 5, 6, 7]])
SAMPLE = {
    "LlamaForCausalLM": "no rule",
    "GPT2LMHeadModel": "a tie",
    "BertForMaskedLM": "ties of a weight and a bias",
    "T5ForConditionalGeneration": "several ties",
    "MarianMTModel": "names that are never saved",
    "GPTNeoXForCausalLM": "a renaming",
    "LlavaForConditionalGeneration": "renamings of parts",
    "MixtralForCausalLM": "split and unstack",
    "ViTForImageClassification": "renamings in a base model",
    "NomicBertForMaskedLM": "join",
    "KimiLinearForCausalLM": "split",
    "ErgoForCausalLM": "transpose",
}


def live_folder(model, folder):
    """What a sharded trainer leaves: the config, and the state dict under the names that it has in memory."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


def as_saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / WEIGHTS)


def exported(path, **options):
    output = path.parent / f"exported-{path.stem}"
    result = convert(path, "hf", output, force=True, **options)
    return load_file(output / WEIGHTS), result


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.fixture(scope="module")
def mixtral():
    return tiny_model("MixtralForCausalLM")


@pytest.mark.parametrize("name", SAMPLE)
def test_the_export_has_the_names_and_bytes_of_save_pretrained_and_a_saved_model_keeps_them(tmp_path, name):
    model = tiny_model(name)
    expected = as_saved(model, tmp_path / "saved")

    tensors, result = exported(live_folder(model, tmp_path / "live"))

    assert_identical(tensors, expected)
    assert_identical(exported(tmp_path / "saved")[0], expected)
    assert result.findings == []


def test_from_pretrained_gives_the_logits_of_the_source_also_from_shards(tmp_path, mixtral):
    convert(live_folder(mixtral, tmp_path / "live"), "hf", tmp_path / "out", max_shard_size="40KB")

    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)

    assert (tmp_path / "out" / f"{WEIGHTS}.index.json").exists()
    assert not any(report.values())
    assert torch.equal(model(TOKENS).logits, mixtral(TOKENS).logits)
    assert scan(tmp_path / "out").findings == []


def test_a_part_of_another_type_than_the_usual_brings_its_own_rules(tmp_path, mixtral):
    config = tiny_model("LlavaForConditionalGeneration").config.to_dict() | {"text_config": mixtral.config.to_dict()}
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig.from_dict(config))

    assert_identical(exported(live_folder(model, tmp_path / "live"))[0], as_saved(model, tmp_path / "saved"))


def test_a_model_that_was_loaded_gets_the_names_of_its_base_back(tmp_path):
    """CLIP's towers lose their `vision_model.` in memory, and only a model that was loaded with it saves it again."""
    base = tmp_path / "base"
    old = as_saved(tiny_model("LlavaForConditionalGeneration"), base)
    old = {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in old.items()}
    save_file(old, base / WEIGHTS, {"format": "pt"})
    model = transformers.LlavaForConditionalGeneration.from_pretrained(base)
    torch.save(model.state_dict(), tmp_path / "live.pt")

    assert_identical(exported(tmp_path / "live.pt", config=base)[0], old)


@pytest.mark.parametrize("architectures", [None, ["FSDPMixtralForCausalLM"], ["MyOwnClass"]])
def test_the_class_is_found_by_the_model_type_and_wrappers_come_off(tmp_path, mixtral, architectures):
    live = live_folder(mixtral, tmp_path / "live")
    edit_config(live, architectures=architectures)
    torch.save({f"module._orig_mod.{name}": t for name, t in mixtral.state_dict().items()}, live / "pytorch_model.bin")

    tensors, result = exported(live)

    assert_identical(tensors, as_saved(mixtral, tmp_path / "saved"))
    assert "FSDP" not in Path(result.path, "config.json").read_text()


@pytest.mark.parametrize("attribute", ["model", "net.backbone"])
def test_the_attribute_of_a_lightning_module_comes_off(tmp_path, mixtral, attribute):
    folder = live_folder(mixtral, tmp_path / "live")
    torch.save({"state_dict": mixtral.state_dict(prefix=f"{attribute}."), "epoch": 3}, folder / "pytorch_model.bin")

    assert_identical(exported(folder)[0], as_saved(mixtral, tmp_path / "saved"))


@pytest.mark.parametrize(
    "nest", [lambda weights: weights, lambda weights: {"state_dict": weights}], ids=["flat", "key"]
)
@pytest.mark.parametrize("wrapper", ["", "module."])
def test_a_model_among_other_weights_gets_a_warning_whose_key_works(tmp_path, mixtral, wrapper, nest):
    folder = live_folder(mixtral, tmp_path / "live")
    weights = mixtral.state_dict(prefix=f"{wrapper}pretrained_model.") | {f"{wrapper}v_head.weight": torch.ones(1, 32)}
    torch.save(nest(weights), folder / "pytorch_model.bin")

    [finding] = exported(folder)[1].findings

    key = finding.help.rpartition("--key ")[2]
    assert_identical(exported(folder, key=key)[0], as_saved(mixtral, tmp_path / "saved"))


def test_a_model_type_that_the_table_lacks_keeps_its_names_with_a_note(tmp_path, mixtral):
    live = live_folder(mixtral, tmp_path / "live")
    edit_config(live, model_type="from_the_future")

    tensors, result = exported(live)

    assert_identical(tensors, mixtral.state_dict())
    assert any("from_the_future" in note for note in result.notes)


def test_to_safetensors_keeps_live_names_and_warns_only_of_those(tmp_path, mixtral):
    mixtral.save_pretrained(tmp_path / "saved")

    (finding,) = convert(live_folder(mixtral, tmp_path / "live"), output=tmp_path / "out").findings

    assert (finding.code, finding.help.command.endswith("--to hf")) == ("live-names", True)
    assert_identical(load_file(tmp_path / "out" / WEIGHTS), mixtral.state_dict())
    assert convert(tmp_path / "saved", output=tmp_path / "again").findings == []


EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    "change",
    [{f"{EXPERTS}_scale_inv": torch.ones(4, 2, 2)}, {EXPERTS: torch.ones(4, 7, 32)}, {EXPERTS: torch.ones(8)}],
    ids=["scales", "odd", "flat"],
)
def test_tensors_that_fit_a_rule_only_in_part_are_refused(tmp_path, mixtral, change):
    live = live_folder(mixtral, tmp_path / "live")
    torch.save(mixtral.state_dict() | change, live / "pytorch_model.bin")

    assert EXPERTS in refusal_of(live, to="hf").message


def test_a_join_with_a_part_missing_is_refused(tmp_path):
    live = live_folder(tiny_model("NomicBertForMaskedLM"), tmp_path / "live")

    assert "q_proj" in refusal_of(live, to="hf", exclude="*k_proj*").message


@pytest.mark.parametrize("is_still_tied", [True, False])
def test_a_tied_weight_that_was_saved_twice_is_dropped_only_if_it_is_equal(tmp_path, is_still_tied):
    model = tiny_model("GPT2LMHeadModel")
    model.config.save_pretrained(tmp_path / "save")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if not is_still_tied:
        state["lm_head.weight"][-1, -1] += 1
    dcp.save({"model": state}, checkpoint_id=tmp_path / "save/pytorch_model_fsdp_0", no_dist=True)

    tensors, result = exported(tmp_path / "save")

    assert ("lm_head.weight" in tensors, len(result.findings)) == ((False, 0) if is_still_tied else (True, 1))


def test_zero_shards_give_the_dtype_of_the_run_and_the_file_that_trainer_wrote(tmp_path):
    checkpoint = target("hf-zero2-w2-qwen2")

    convert(checkpoint, "hf", tmp_path / "held")
    convert(checkpoint, "hf", tmp_path / "masters", dtype="fp32")

    expected = load_file(checkpoint / WEIGHTS)
    del expected["lm_head.weight"]  # Under DeepSpeed, Trainer saves a copy of the tied weight.
    assert_identical(load_file(tmp_path / "held" / WEIGHTS), expected)
    assert {tensor.dtype for tensor in load_file(tmp_path / "masters" / WEIGHTS).values()} == {torch.float32}


def test_the_default_output_is_a_folder_and_a_file_is_refused(tmp_path, monkeypatch, mixtral):
    monkeypatch.chdir(tmp_path)
    live = live_folder(mixtral, tmp_path / "live")

    assert convert("live", "hf").path == "hf-live"
    assert refusal_of(live, to="hf", output=tmp_path / "x.safetensors").code == "usage"


def write_tokenizer(folder, words, templates):
    import tokenizers

    vocabulary = tokenizers.models.WordLevel({f"w{number}": number for number in range(words)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(vocabulary))
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(folder)


@pytest.fixture
def bare(tmp_path, mixtral):
    """A checkpoint with no config, beside the folder `base` that has one."""
    mixtral.config.save_pretrained(tmp_path / "base")
    write_tokenizer(tmp_path / "base", 20, {"default": "plain", "tool_use": "with tools"})
    dcp.save({"model": mixtral.state_dict()}, checkpoint_id=tmp_path / "save/pytorch_model_fsdp_0", no_dist=True)
    return tmp_path / "save"


def test_a_folder_without_a_config_says_how_to_give_one(bare, tmp_path):
    (finding,) = convert(bare, "hf", tmp_path / "hf").findings
    (note,) = convert(bare, output=tmp_path / "plain").notes

    assert "--config" in finding.help and "--config" in note


def test_a_given_folder_brings_the_config_the_tokenizer_and_every_chat_template(bare, tmp_path, mixtral):
    tensors, result = exported(bare, config=tmp_path / "base")

    assert_identical(tensors, as_saved(mixtral, tmp_path / "saved"))
    templates = transformers.AutoTokenizer.from_pretrained(result.path).chat_template
    assert templates == {"default": "plain", "tool_use": "with tools"}


def test_the_checkpoints_own_tokenizer_is_not_mixed_with_the_given_one(bare, tmp_path):
    write_tokenizer(bare, 25, "its own")

    tokenizer = transformers.AutoTokenizer.from_pretrained(exported(bare, config=tmp_path / "base")[1].path)

    assert (len(tokenizer), tokenizer.chat_template) == (25, "its own")


@pytest.mark.parametrize("change", [{"vocab_size": 97}, {"num_hidden_layers": 3}])
def test_a_given_config_that_does_not_fit_is_refused_and_an_own_one_is_a_warning(bare, tmp_path, change):
    edit_config(tmp_path / "base", **change)

    assert refusal_of(bare, to="hf", config=tmp_path / "base/config.json").code == "model-mismatch"
    shutil.copy(tmp_path / "base/config.json", bare)
    assert [(each.code, each.severity) for each in exported(bare)[1].findings] == [("model-mismatch", "warning")]


def test_force_does_not_replace_the_given_config(bare, tmp_path):
    before = contents(tmp_path / "base")

    assert "inputs" in refusal_of(bare, to="hf", config=tmp_path / "base", output=tmp_path / "base", force=True).message
    assert contents(tmp_path / "base") == before


def test_diverged_weights_are_written_with_a_warning(tmp_path):
    model = tiny_model("LlamaForCausalLM")
    model.model.norm.weight.data.fill_(float("nan"))

    (finding,) = exported(live_folder(model, tmp_path / "live"))[1].findings

    assert (finding.code, finding.severity) == ("diverged", "warning")


@pytest.fixture
def run(tmp_path):
    """A real run, of which the state says that the earlier checkpoint was the best."""
    run = shutil.copytree(target("hf-plain-llama").parent, tmp_path / "run")
    file = run / "checkpoint-4/trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"best_model_checkpoint": "/elsewhere/checkpoint-2"}))
    return run


def test_best_takes_the_recorded_checkpoint_which_is_otherwise_mentioned(run):
    newest, plain = exported(run)
    assert_identical(newest, load_file(run / "checkpoint-4" / WEIGHTS))
    assert any("checkpoint-2" in note and "--best" in note for note in plain.notes)

    assert_identical(exported(run, best=True)[0], load_file(run / "checkpoint-2" / WEIGHTS))


def test_best_is_refused_if_it_is_gone_or_was_never_recorded(run):
    assert refusal_of(target("hf-zero3-w8-llama"), best=True, output=run / "out").code == "no-weights"
    shutil.rmtree(run / "checkpoint-2")
    assert refusal_of(run, best=True).code == "missing-file"
