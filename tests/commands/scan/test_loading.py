"""`loads` is what `from_pretrained` of transformers does with the folder."""

import json
import os
import shutil
import sys

import pytest
import torch
import transformers

from ckpt_doctor import CheckpointError, scan
from tests.support.cases import FIXTURES
from tests.support.model_folders import edit_json, edit_weights, paste, prefixed, problems, tiny, tokenizer_of, without
from tests.support.program import doctor
from tests.support.servers import serving

LLAMA, BERT = "LlamaForCausalLM", "BertForSequenceClassification"
CLASSES = [LLAMA, BERT, "GPT2LMHeadModel", "MixtralForCausalLM", "T5ForConditionalGeneration", "PhiForCausalLM"]


def saved(folder, class_name=LLAMA, tokens=40, **changes):
    tiny(class_name, **changes).save_pretrained(folder)
    tokenizer_of(tokens).save_pretrained(folder)
    return folder


def really_loads(folder, class_name=LLAMA):
    try:
        _, info = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    except Exception:
        return False
    return not info["missing_keys"]


def answer(folder, **options):
    report = scan(folder, **options)
    [model] = report.models
    return model.loads, [finding.code for finding in problems(report)]


@pytest.mark.parametrize("class_name", [*CLASSES, "LlamaModel", "BertModel", "BertForMaskedLM", "Gemma2ForCausalLM"])
def test_what_save_pretrained_wrote_loads(tmp_path, class_name):
    assert answer(saved(tmp_path, class_name)) == (True, [])
    assert scan(tmp_path).models[0].architecture == class_name


@pytest.mark.parametrize("class_name", CLASSES)
@pytest.mark.parametrize("lost", ["layer", "embedding"])
def test_a_lost_layer_or_embedding_is_found(tmp_path, class_name, lost):
    embedding = {BERT: "word_embeddings", CLASSES[2]: "wte", CLASSES[4]: "shared"}.get(class_name, "embed_tokens")
    edit_weights(saved(tmp_path, class_name) / "model.safetensors", without(".1." if lost == "layer" else embedding))

    assert not really_loads(tmp_path, class_name)
    assert answer(tmp_path)[0] is False


@pytest.mark.parametrize("class_name", [LLAMA, BERT, "GPT2LMHeadModel"])
def test_no_weight_of_a_layer_is_lost_unnoticed(tmp_path, class_name):
    from safetensors.torch import load_file

    path = saved(tmp_path, class_name) / "model.safetensors"
    whole = path.read_bytes()
    for name in [name for name in load_file(path) if ".1." in name or name.startswith(("lm_head", "classifier.w"))]:
        path.write_bytes(whole)
        edit_weights(path, without("classifier" if name.startswith("classifier") else name))

        assert answer(tmp_path) == (False, ["model-mismatch"]), name


@pytest.mark.parametrize(
    ("class_name", "lost"),
    [
        ("BloomForCausalLM", "ln_f"),
        ("T5ForConditionalGeneration", "decoder.final_layer_norm"),
        ("BertForQuestionAnswering", "qa_outputs"),
        ("RobertaForMaskedLM", "lm_head.dense"),
        ("ElectraForMaskedLM", "position_embeddings"),
        (BERT, "pooler"),
        ("Qwen3ForCausalLM", "q_norm"),
        ("Qwen2ForCausalLM", "bias"),
        ("PhiForCausalLM", "fc1"),
        ("MixtralForCausalLM", "experts"),
    ],
)
def test_a_model_that_lacks_a_weight_of_its_class_is_not_said_to_load(tmp_path, class_name, lost):
    whole = answer(saved(tmp_path, class_name))
    edit_weights(tmp_path / "model.safetensors", without(lost))

    assert not really_loads(tmp_path, class_name)
    assert (whole, answer(tmp_path)) == ((True, []), (None, []))


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [("PhiForCausalLM", {"hidden_size": 12}), (LLAMA, {"intermediate_size": "12"}), (LLAMA, {"mlp_bias": True})],
    ids=str,
)
def test_a_config_that_cannot_be_confirmed_is_not_said_to_load(tmp_path, class_name, changes):
    edit_json(saved(tmp_path, class_name) / "config.json", **changes)

    assert not really_loads(tmp_path, class_name)
    assert answer(tmp_path) == (None, [])


def test_a_tokenizer_without_its_vocabulary_is_not_said_to_load(tmp_path):
    (saved(tmp_path) / "tokenizer.json").unlink()

    with pytest.raises(ValueError, match="tokenizer"):
        transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert answer(tmp_path) == (None, [])


def test_a_leftover_adapter_config_is_pointed_out(tmp_path):
    from peft import LoraConfig

    LoraConfig(target_modules=["q_proj"]).save_pretrained(saved(tmp_path))

    assert not really_loads(tmp_path)
    assert answer(tmp_path) == (None, ["model-mismatch"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_in_another_encoding_is_found_and_repaired(tmp_path, encoding):
    tiny(LLAMA).save_pretrained(tmp_path / "in", max_shard_size=2000)
    index = tmp_path / "in/model.safetensors.index.json"
    index.write_text(index.read_text(), encoding)

    assert not really_loads(tmp_path / "in")
    assert answer(tmp_path / "in") == (False, ["bad-index"])
    assert really_loads(paste(problems(scan(tmp_path / "in"))[0], tmp_path / "out"))


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        (LLAMA, {"vocab_size": 39}),
        (LLAMA, {"vocab_size": 41}),
        (LLAMA, {"hidden_size": 16}),
        (LLAMA, {"intermediate_size": 16}),
        (LLAMA, {"num_key_value_heads": 1}),
        (LLAMA, {"num_hidden_layers": 3}),
        (LLAMA, {"pad_token_id": 40}),
        (LLAMA, {"pad_token_id": -1}),
        (LLAMA, {"eos_token_id": 99}),
        (BERT, {"max_position_embeddings": 64}),
        (BERT, {"id2label": {"0": "a", "1": "b", "2": "c"}}),
        (BERT, {"pad_token_id": 40}),
        ("PhiForCausalLM", {"hidden_size": 16}),
        ("PhiForCausalLM", {"pad_token_id": 40}),
        ("GPT2LMHeadModel", {"pad_token_id": 40}),
        ("GPT2LMHeadModel", {"n_inner": 16}),
        ("MixtralForCausalLM", {"num_local_experts": 16}),
        ("T5ForConditionalGeneration", {"num_decoder_layers": 3}),
    ],
    ids=str,
)
def test_an_edited_config_gets_the_answer_of_from_pretrained(tmp_path, class_name, changes):
    edit_json(saved(tmp_path, class_name) / "config.json", **changes)

    report = scan(tmp_path)

    assert report.models[0].loads == really_loads(tmp_path, class_name) == (not report.errors)


def test_an_end_token_out_of_range_is_a_warning(tmp_path):
    edit_json(saved(tmp_path) / "config.json", eos_token_id=[2, 99])

    assert [(each.code, each.severity) for each in problems(scan(tmp_path))] == [("model-mismatch", "warning")]


DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "byte order mark": lambda data: b"\xef\xbb\xbf" + data,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_json_file_that_the_library_cannot_read_is_a_bad_config(tmp_path, name, damage):
    path = saved(tmp_path) / name
    path.write_bytes(DAMAGE[damage](path.read_bytes()))

    with pytest.raises(Exception, match=r"(?i)json|value|line [0-9]|eof|bom"):
        (transformers.AutoConfig if name == "config.json" else transformers.AutoTokenizer).from_pretrained(tmp_path)
    assert answer(tmp_path) == (False, ["bad-config"])


def test_no_value_in_any_field_of_the_config_raises(tmp_path):
    path = saved(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    for field in [*config, "text_config", "id2label", "auto_map"]:
        for value in (None, -1, 10**30, "", [], [[]], {"model_type": 1}, True):
            path.write_text(json.dumps(config | {field: value}))

            assert len(scan(tmp_path).checkpoints) == 1


@pytest.mark.parametrize(("added", "loads"), [("[PAD]", False), ("<|im_start|>", False), ("<mask>", True)])
def test_a_token_past_the_last_row_is_a_fault_unless_it_is_a_placeholder(tmp_path, added, loads):
    tokenizer = tokenizer_of(40)
    tokenizer.add_tokens([added], special_tokens=True)
    tokenizer.save_pretrained(saved(tmp_path))

    assert answer(tmp_path) == (loads, [] if loads else ["model-mismatch"])


@pytest.fixture(scope="module")
def large_tokenizer(tmp_path_factory):
    """An indented BPE tokenizer.json of several megabytes, with 150,000 tokens and one added."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"w{n}}}": n for n in range(150_000)}, []))
    path = tmp_path_factory.mktemp("large") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.mark.parametrize(("rows", "loads"), [(150_000, True), (149_999, False)])
def test_a_large_vocabulary_is_counted(tmp_path, large_tokenizer, rows, loads):
    shutil.copy(large_tokenizer, saved(tmp_path, vocab_size=rows, tie_word_embeddings=True))

    assert answer(tmp_path)[0] is loads


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_large_tokenizer_on_the_hub_is_not_fetched_whole(tmp_path, large_tokenizer, is_cut):
    data = large_tokenizer.read_bytes()
    (saved(tmp_path) / "tokenizer.json").write_bytes(data[: data.index(b"}", 3_000_000) + 1] if is_cut else data)
    with serving(tmp_path) as server:
        hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / ".home"), "HF_HUB_OFFLINE": "0"}
        report = json.loads(doctor("scan", "hf://org/repo", "--json", env={**os.environ, **hub}).stdout)

    assert [finding["code"] for finding in report["findings"]] == (["bad-config"] if is_cut else [])
    assert sum("tokenizer.json" in request for request in server.requests) <= 10
    assert server.sent < 2_000_000 < len(data)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "base_model.model."])
def test_the_printed_command_removes_a_prefix(tmp_path, prefix):
    edit_weights(saved(tmp_path / "in") / "model.safetensors", prefixed(prefix))

    [finding] = problems(scan(tmp_path / "in"))

    assert not really_loads(tmp_path / "in")
    assert prefix in finding.message
    assert really_loads(paste(finding, tmp_path / "out"))


def test_the_names_of_an_unmerged_peft_model_are_found(tmp_path):
    from peft import LoraConfig, get_peft_model

    live = get_peft_model(tiny(LLAMA), LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    edit_weights(saved(tmp_path / "in") / "model.safetensors", lambda _: live.state_dict())

    [finding] = problems(scan(tmp_path / "in"))

    assert "merge_and_unload" in finding.help
    assert really_loads(paste(finding, tmp_path / "out"))


def test_weights_under_a_key_of_a_training_checkpoint_do_not_load(tmp_path):
    (saved(tmp_path / "in") / "model.safetensors").unlink()
    torch.save({"model": tiny(LLAMA).state_dict(), "step": 3}, tmp_path / "in/pytorch_model.bin")

    [finding] = problems(scan(tmp_path / "in"))

    assert not really_loads(tmp_path / "in")
    assert really_loads(paste(finding, tmp_path / "in/model.safetensors").parent)


def test_a_padded_vocabulary_and_a_tied_head_load(tmp_path):
    assert answer(saved(tmp_path, tokens=33, tie_word_embeddings=True)) == (True, [])


def test_a_t5_with_a_head_of_its_own_loads_as_flan_t5_is_published(tmp_path):
    edit_json(saved(tmp_path, "T5ForConditionalGeneration") / "config.json", tie_word_embeddings=False)
    edit_weights(tmp_path / "model.safetensors", lambda weights: weights | {"lm_head.weight": torch.ones(40, 8)})

    assert really_loads(tmp_path, "T5ForConditionalGeneration")
    assert answer(tmp_path) == (True, [])


def test_extra_prediction_layers_are_no_fault(tmp_path):
    edit_json(saved(tmp_path) / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)

    assert answer(tmp_path) == (True, [])


@pytest.mark.parametrize(
    ("changes", "edit"),
    [
        ({"auto_map": {"AutoModel": "modeling_mine.Mine"}}, without(".1.")),
        ({"architectures": ["RewardModel"]}, without("lm_head")),
        ({"quantization_config": {"quant_method": "gptq"}}, without("proj.weight")),
        ({"model_type": "llama9", "architectures": ["Llama9ForCausalLM"]}, prefixed("")),
        ({}, prefixed("model.")),
        ({}, lambda weights: prefixed("backbone.")(without("lm_head")(weights)) | {"value.weight": torch.ones(1, 8)}),
    ],
    ids=["remote code", "own class", "quantized", "newer type", "wrapped", "wrapped with its own head"],
)
def test_of_a_model_that_we_do_not_know_nothing_is_said(tmp_path, changes, edit):
    edit_json(saved(tmp_path) / "config.json", **changes)
    edit_weights(tmp_path / "model.safetensors", edit)

    assert answer(tmp_path) == (None, [])


def test_a_cut_shard_does_not_load(tmp_path):
    tiny(LLAMA).save_pretrained(tmp_path, max_shard_size=2000)
    assert answer(tmp_path) == (True, [])

    os.truncate(min(tmp_path.glob("model-*")), 100)

    assert answer(tmp_path) == (False, ["truncated"])


def test_zero_shards_beside_a_config_do_not_load_and_are_no_fault(tmp_path):
    folder = shutil.copytree(FIXTURES / "hf-zero3-w8-llama/input/checkpoint-4", tmp_path / "final")
    for path in folder.glob("*.safetensors"):
        path.unlink()

    assert answer(folder) == (False, [])


@pytest.mark.parametrize(("name", "severity"), [("pytorch_model.bin", "error"), ("weights_rank0.pt", "warning")])
def test_one_ranks_slices_do_not_pass_for_the_model(tmp_path, name, severity):
    shutil.copyfile(next((FIXTURES / "fsdp2-per-rank-w3/input").rglob("model_*rank_0.pt")), tmp_path / name)

    found = [each.severity for each in scan(tmp_path / name).findings if each.code == "partial-weights"]

    assert found == [severity]


def test_a_tensor_parallel_slice_is_called_one(tmp_path):
    def halve(weights):
        return weights | {name: tensor[:4].clone() for name, tensor in weights.items() if "q_proj" in name}

    edit_weights(saved(tmp_path) / "model.safetensors", halve)

    assert "rank" in problems(scan(tmp_path))[0].help


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_from_a_gpu_need_map_location(tmp_path, monkeypatch, is_zip):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    torch.save({"weight": torch.ones(2)}, tmp_path / "gpu.pt", _use_new_zipfile_serialization=is_zip)

    with pytest.raises(RuntimeError, match="map_location"):
        torch.load(tmp_path / "gpu.pt")
    assert [(each.code, each.severity) for each in scan(tmp_path).findings] == [("needs-map-location", "note")]


@pytest.mark.slow
def test_verify_gives_the_answer_of_from_pretrained_and_runs_no_code_of_the_folder(tmp_path, monkeypatch):
    saved(tmp_path / "experts", "MixtralForCausalLM")
    saved(tmp_path / "albert", "AlbertForMaskedLM")
    tiny("T5ForConditionalGeneration").config.save_pretrained(tmp_path / "tied")
    edit_json(tmp_path / "tied/config.json", architectures=["T5ForConditionalGeneration"])
    torch.save(tiny("T5ForConditionalGeneration").state_dict(), tmp_path / "tied/pytorch_model.bin")
    edit_weights(saved(tmp_path / "lost", "PhiForCausalLM") / "model.safetensors", without("fc2.bias"))
    edit_json(saved(tmp_path / "narrow", "AlbertForMaskedLM") / "config.json", intermediate_size=10)
    edit_json(saved(tmp_path / "remote") / "config.json", auto_map={"AutoConfig": "transformers.Config"})
    for folder in (tmp_path, tmp_path / "remote"):
        (folder / "transformers.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)

    report = scan(".", verify=True, python=sys.executable)

    expected = {"albert": True, "experts": True, "tied": True, "lost": False, "narrow": False, "remote": None}
    assert {model.path: model.loads for model in report.models} == expected
    assert {finding.path.partition("/")[0] for finding in report.errors} == {"lost", "narrow"}
    assert not (tmp_path / "ran").exists()


def test_verify_says_when_its_python_cannot_be_run(tmp_path):
    assert answer(saved(tmp_path), verify=True, python=tmp_path / "absent")[1] == ["verify-failed"]
    with pytest.raises(CheckpointError, match="--verify"):
        scan(tmp_path, python=sys.executable)
