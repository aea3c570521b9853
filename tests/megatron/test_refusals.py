"""What would load and be another model is refused by name, with a next step that works."""

import argparse
import contextlib
import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ckpt_doctor import CheckpointError, convert, scan
from tests.support.conversions import assert_identical, refusal_of
from tests.support.megatron_saves import ITERATION, Parallelism, save_rank_files, save_torch_dist, small_model

TP2 = Parallelism(tensor=2, expert_tensor=2)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    fields = {
        "llama": {},
        "mistral": {"sliding_window": 4},
        "mixtral": experts,
        "qwen2_moe": experts | {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 4},
    }
    return {kind: (folder / kind, *small_model(folder / kind, kind, **each)) for kind, each in fields.items()}


@pytest.fixture
def save(bases, tmp_path):
    def save(kind="llama", saver=save_torch_dist, parallel=TP2, name="run", **changes):
        _, model, weights = bases[kind]
        return saver(tmp_path / name, weights, model.config, parallel, **changes)

    return save


def config_with(base, folder, **changes):
    config = json.loads((base / "config.json").read_text()) | changes
    (folder / "given.json").write_text(json.dumps(config))
    return folder / "given.json"


def edit(file, change):
    content = torch.load(file, weights_only=False)
    change(content)
    torch.save(content, file)


def exported(run, **options):
    convert(run, to="hf", output=run.parent / "out", **options)
    return load_file(run.parent / "out/model.safetensors")


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("llama", "normalization", "LayerNorm"),
        ("llama", "swiglu", False),
        ("llama", "position_embedding_type", "learned_absolute"),
        ("llama", "layernorm_zero_centered_gamma", True),
        ("llama", "apply_layernorm_1p", True),
        ("llama", "apply_residual_connection_post_layernorm", True),
        ("llama", "rotary_interleaved", True),
        ("llama", "rotary_percent", 0.5),
        ("llama", "rotary_seq_len_interpolation_factor", 2),
        ("llama", "no_rope_freq", 4),
        ("llama", "window_size", (3, 0)),
        ("llama", "qk_l2_norm", True),
        ("llama", "attention_output_gate", True),
        ("llama", "multi_latent_attention", True),
        ("mixtral", "moe_router_score_function", "sigmoid"),
        ("mixtral", "moe_router_topk_scaling_factor", 2.5),
        ("mixtral", "moe_router_num_groups", 2),
        ("mixtral", "moe_router_pre_softmax", True),
        ("mixtral", "moe_router_load_balancing_type", "sinkhorn"),
        ("mixtral", "moe_router_force_load_balancing", True),
        ("mixtral", "moe_mlp_glu_interleave_size", 32),
        ("qwen2_moe", "moe_shared_expert_gate", False),
    ],
)
def test_a_setting_that_no_shape_shows_is_refused_with_or_without_a_config(kind, name, value, save, bases):
    run = save(kind, **{name: value})

    assert name in refusal_of(run, to="hf").message
    assert name in refusal_of(run, to="hf", config=bases[kind][0]).message


def test_such_a_model_still_converts_under_its_own_names(save, tmp_path):
    convert(save(rotary_interleaved=True), output=tmp_path / "out")

    assert "decoder.layers.self_attention.linear_qkv.weight" in load_file(tmp_path / "out/model.safetensors")


def test_a_window_passes_with_the_mistral_config_that_has_it(save, bases):
    base, _, weights = bases["mistral"]

    assert "window_size" in refusal_of(save("mistral", window_size=(4, 0), name="wider"), to="hf", config=base).message
    assert_identical(exported(save("mistral", window_size=(3, 0)), config=base), weights)


def test_a_window_that_the_run_did_not_have_is_a_warning(save, bases, tmp_path):
    report = convert(save("mistral"), to="hf", config=bases["mistral"][0], output=tmp_path / "out")

    assert ["sliding_window" in finding.message for finding in report.findings] == [True]


@pytest.mark.parametrize("saver", [save_torch_dist, save_rank_files])
@pytest.mark.parametrize("name", ["mtp.layers.0.enorm.weight", "decoder.layers.0.mlp.linear_fc2.bias"])
def test_a_tensor_without_a_rule_is_named_and_can_be_left_out(saver, name, save, bases):
    run = save(saver=saver, extra={name: torch.ones(8)})

    finding = refusal_of(run, to="hf")

    assert name in finding.message
    assert "--exclude" in finding.help
    assert_identical(exported(run, exclude=[name]), bases["llama"][2])


def test_rank_files_do_not_guess_how_an_unknown_tensor_was_cut(save):
    finding = refusal_of(
        save(saver=save_rank_files, extra={"decoder.layers.0.adapter.linear_in.weight": torch.ones(2, 2)})
    )

    assert (finding.code, "adapter.linear_in" in finding.message) == ("unsupported-layout", True)


@pytest.mark.parametrize(
    "changes",
    [
        # Twice the heads at half their size give every tensor the same shape.
        {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 2},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rms_norm_eps": 1e-3},
        {"tie_word_embeddings": True},
        {"vocab_size": 18},
        {"hidden_act": "gelu"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_config_that_contradicts_the_args_is_refused(changes, save, bases, tmp_path):
    finding = refusal_of(save(), to="hf", config=config_with(bases["llama"][0], tmp_path, **changes))

    assert finding.code == "model-mismatch"
    assert next(iter(changes)).replace("rope_parameters", "rope_theta") in finding.message


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_key_value_heads": 4}, "linear_qkv"),
        ({"num_attention_heads": 6, "num_key_value_heads": 1}, "linear_proj"),
        ({"intermediate_size": 4}, "linear_fc"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"vocab_size": 100}, "vocab_size"),
        ({"model_type": "qwen2"}, "q_proj.bias"),
        ({"model_type": "gemma"}, "gemma"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
)
def test_without_args_a_config_is_held_against_the_shapes(changes, named, save, bases, tmp_path):
    run = save()
    torch.save({}, run / ITERATION / "common.pt")

    assert "--config" in refusal_of(run, to="hf").help
    assert "--config" in convert(run, dry_run=True).findings[0].help
    assert named in refusal_of(run, to="hf", config=config_with(bases["llama"][0], tmp_path, **changes)).message


def test_another_trainers_args_need_a_config(save, bases):
    run = save()
    torch.save(
        {"args": argparse.Namespace(tensor_model_parallel_size=2, num_layers=None)}, run / ITERATION / "common.pt"
    )

    assert "--config" in refusal_of(run, to="hf").help
    assert_identical(exported(run, config=bases["llama"][0]), bases["llama"][2])


@pytest.mark.parametrize(("shards", "others"), [("dist_ckpt", []), ("model/dist_ckpt", ["optimizer", "extra"])])
def test_verls_folder_gives_the_config(shards, others, save, bases, tmp_path):
    base, _, weights = bases["llama"]
    iteration, actor = save() / ITERATION, tmp_path / "verl/global_step_20/actor"
    torch.save({}, iteration / "common.pt")
    for place in (shards, *(f"{other}/dist_ckpt" for other in others)):
        shutil.copytree(iteration, actor / place)
    shutil.copytree(base, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "verl/latest_checkpointed_iteration.txt").write_text("20")

    assert_identical(exported(tmp_path / "verl"), weights)
    assert scan(tmp_path / "verl").errors == []


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": None},
        {"vocab_size": 17, "tokenizer_type": "HuggingFaceTokenizer", "make_vocab_size_divisible_by": 4},
        {"vocab_size": 18, "tokenizer_type": "NullTokenizer"},
    ],
    ids=["none", "a tokenizer with added tokens", "an old NullTokenizer, which adds one"],
)
def test_unless_the_args_give_the_tokenizers_size_all_rows_are_kept_and_that_is_said(changes, save, tmp_path):
    report = convert(save(**changes), to="hf", output=tmp_path / "out")

    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 24
    assert any("padding" in note for note in report.notes)


@pytest.mark.parametrize(("size", "argument", "is_warned"), [(17, None, False), (16, None, True), (17, 18, True)])
def test_a_config_that_drops_more_than_padding_is_a_warning(size, argument, is_warned, save, bases, tmp_path):
    run = save(vocab_size=argument, tokenizer_type="HuggingFaceTokenizer", make_vocab_size_divisible_by=4)

    config = config_with(bases["llama"][0], tmp_path, vocab_size=size)
    report = convert(run, to="hf", config=config, output=tmp_path / "out")

    assert ["may be tokens" in finding.message for finding in report.findings] == [True] * is_warned


def test_without_args_a_config_from_before_the_vocabulary_grew_is_a_warning(bases, tmp_path):
    model, weights = small_model(tmp_path / "grown", "llama", vocab_size=3000)
    run = save_torch_dist(tmp_path / "run", weights, model.config, TP2)
    torch.save({}, run / ITERATION / "common.pt")

    report = convert(run, to="hf", config=bases["llama"][0], output=tmp_path / "out")

    assert ["may be tokens" in finding.message for finding in report.findings] == [True]


def test_a_config_with_code_of_its_own_keeps_megatrons_names_with_a_warning(save, bases, tmp_path):
    config = config_with(bases["llama"][0], tmp_path, model_type="own", auto_map={"AutoModel": "own.Model"})

    report = convert(save(), to="hf", config=config, output=tmp_path / "out")

    assert [finding.code for finding in report.findings] == ["live-names"]


def test_a_config_with_spare_rows_is_told_the_size_that_works(save, bases, tmp_path):
    run, base = save(vocab_size=32, tokenizer_type="HuggingFaceTokenizer"), bases["llama"][0]

    assert '"vocab_size": 24' in refusal_of(run, to="hf", config=config_with(base, tmp_path, vocab_size=32)).help
    assert len(exported(run, config=config_with(base, tmp_path, vocab_size=24))["lm_head.weight"]) == 24


@pytest.mark.parametrize("is_newer", [True, False])
def test_a_rotary_factor_that_older_releases_ignore_is_a_warning(is_newer, save, bases, tmp_path):
    newer = {"tensor_parallel_num_weight_shards": 2} if is_newer else {}
    run = save(use_rope_scaling=True, rope_scaling_factor=32.0, **newer)

    report = convert(run, to="hf", output=tmp_path / "made")

    assert ["scales by 8" in finding.message for finding in report.findings] == [True] * (not is_newer)
    scaling = json.loads((tmp_path / "made/config.json").read_text())["rope_scaling"]
    config = config_with(tmp_path / "made", tmp_path, rope_scaling=scaling | {"factor": 8.0})
    if is_newer:
        assert "rope_scaling.factor is 8.0, but the run had 32.0" in refusal_of(run, to="hf", config=config).message
    else:
        assert convert(run, to="hf", config=config, output=tmp_path / "given").findings == []


def test_only_what_was_excluded_may_be_missing(save, bases, tmp_path):
    run, (base, _, weights) = save(extra={"mtp.weight": torch.ones(8)}), bases["llama"]
    torch.save({}, run / ITERATION / "common.pt")
    deeper = config_with(base, tmp_path, num_hidden_layers=3)

    assert "model.layers.2" in refusal_of(run, to="hf", config=deeper, exclude=["mtp.*"]).message
    assert weights.keys() - exported(run, config=base, exclude=["mtp.*", "output_layer.*"]).keys() == {"lm_head.weight"}


@pytest.mark.parametrize(
    ("parallel", "folder", "name"),
    [
        (TP2, "mp_rank_01", "decoder.layers.0.input_layernorm.weight"),
        (Parallelism(expert=2), "mp_rank_00_001", "decoder.layers.0.self_attention.linear_qkv.weight"),
    ],
)
def test_replicas_that_differ_are_named(parallel, folder, name, save):
    run = save("mixtral", save_rank_files, parallel)
    edit(run / ITERATION / folder / "model_optim_rng.pt", lambda content: content["model"][name].view(-1)[3].add_(1))

    finding = refusal_of(run)

    assert (finding.code, name in finding.message) == ("mixed-shards", True)
    assert finding in scan(run).errors


def test_rank_files_that_overwrote_each_others_experts_are_not_sent_back_to_megatron(save):
    finding = refusal_of(save("mixtral", save_rank_files, Parallelism(expert_tensor=2)))

    assert "overwrote" in finding.message
    assert "--ckpt-convert" not in finding.help


def test_a_tied_head_must_equal_the_embedding(save):
    run = save(
        saver=save_rank_files,
        parallel=Parallelism(stages=2, layers_per_part=(1, 1)),
        untie_embeddings_and_output_weights=False,
    )

    assert "word_embeddings" in refusal_of(run).message


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda content: content.update(iteration=10), "iteration"),
        (lambda content: setattr(content["args"], "seed", 7), "seed"),
    ],
)
def test_a_stage_of_another_save_is_refused(change, named, save):
    run = save(saver=save_rank_files, parallel=Parallelism(stages=3, layers_per_part=(1, 0, 1)))
    edit(run / ITERATION / "mp_rank_00_002/model_optim_rng.pt", change)

    finding = refusal_of(run)

    assert (finding.code, named in finding.message, "mp_rank_00_002" in finding.path) == ("mixed-shards", True, True)


def test_a_converters_files_all_record_one_rank_and_pass(save, bases):
    run = save(saver=save_rank_files)
    edit(run / ITERATION / "mp_rank_01/model_optim_rng.pt", lambda content: setattr(content["args"], "rank", 0))

    assert_identical(exported(run), bases["llama"][2])


def test_weights_that_are_views_of_one_buffer_are_joined(save, bases):
    """The distributed optimizer keeps all parameters of a rank in one buffer, which torch saves whole."""

    def into_one_buffer(content):
        tensors = {name: each for name, each in content["model"].items() if each.numel()}
        views = torch.cat([each.flatten() for each in tensors.values()]).split(
            [each.numel() for each in tensors.values()]
        )
        content["model"] = {name: view.view_as(tensors[name]) for name, view in zip(tensors, views, strict=True)}

    run = save("mixtral", save_rank_files, Parallelism(tensor=2, expert=2, expert_tensor=2))
    for file in run.rglob("model_optim_rng.pt"):
        edit(file, into_one_buffer)

    assert_identical(exported(run), bases["mixtral"][2])


def test_one_ranks_file_does_not_pass_as_the_model(save, tmp_path):
    folder = save(saver=save_rank_files) / ITERATION / "mp_rank_00"
    renamed = shutil.copy(folder / "model_optim_rng.pt", tmp_path / "renamed.pt")

    assert "iteration's folder" in refusal_of(folder).help
    assert refusal_of(renamed, to="hf").code == "model-mismatch"
    assert "partial-weights" in [finding.code for finding in convert(renamed, output=tmp_path / "out").findings]


@pytest.mark.parametrize("values", [[0], [10**30, float("nan"), [[1], {}]]], ids=["false", "true"])
def test_no_value_of_an_argument_crashes_or_gives_other_weights(values, save, bases, tmp_path):
    run = save("qwen2_moe", save_rank_files, Parallelism(tensor=2, expert_tensor=2))
    files = {file: torch.load(file, weights_only=False) for file in run.rglob("model_optim_rng.pt")}
    names = [*vars(next(iter(files.values()))["args"]), "window_size", "rope_scaling_factor", "tokenizer_type"]
    for name, value in zip(names, itertools.cycle(values)):
        for file, content in files.items():
            torch.save(content | {"args": argparse.Namespace(**vars(content["args"]) | {name: value})}, file)
        with contextlib.suppress(CheckpointError):
            convert(run, to="hf", output=tmp_path / name)
            found, weights = load_file(tmp_path / name / "model.safetensors"), bases["qwen2_moe"][2]
            assert_identical({each: found[each][: len(weights[each])] for each in weights}, weights)


def test_megatron_before_core_is_refused_with_its_converter(tmp_path):
    (tmp_path / "release/mp_rank_00").mkdir(parents=True)
    model = {"language_model": {"encoder": {"layers.0.self_attention.query_key_value.weight": torch.ones(6, 2)}}}
    torch.save({"model": model, "checkpoint_version": 3.0}, tmp_path / "release/mp_rank_00/model_optim_rng.pt")

    finding = refusal_of(tmp_path / "release", to="hf")

    assert "before Megatron-Core" in finding.message
    assert "tools/checkpoint/convert.py" in finding.help
