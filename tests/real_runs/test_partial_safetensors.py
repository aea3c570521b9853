"""What torch's Hugging Face writer leaves of sharded models, against the models that it saved."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from ckpt_doctor import CheckpointError, convert, diff, open_checkpoint, scan
from tests.support.conversions import assert_identical, converted, refusal_of
from tests.support.ranks import run_ranks
from tests.support.scenarios.autotp import random_model
from tests.support.scenarios.fsdp import fsdp2, fsdp2_over_tp, hsdp, save_sharded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

_SHARDINGS = {"fsdp": fsdp2, "hsdp": hsdp, "fsdp-tp": fsdp2_over_tp, "replicated": lambda model: model}
MODELS = [*_SHARDINGS, "two-files"]


def _write(folder, state, **options):
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), **{"save_distributed": True} | options))


def _write_packed(folder, state, optimizer_state):
    _write(folder, {name: tensor.contiguous() for name, tensor in state.items()})


def _save_all(folder):
    weights = {"placements": save_sharded(folder / "placements", write=_write_packed)}
    for name, shard in _SHARDINGS.items():
        model = random_model("qwen2", num_key_value_heads=1, num_attention_heads=12)
        weights[name] = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        state = get_model_state_dict(shard(model))
        _write(folder / name, state)
        if name == "fsdp":
            files = {key: 1 + ("layers.1" in key) for key in state}
            _write(folder / "two-files", state, fqn_to_index_mapping=files)
            _write(folder / "consolidated", state, enable_consolidation=True)
            _write(folder / "overwritten", state, save_distributed=False)
    if torch.distributed.get_rank() == 0:
        for name in (*MODELS, "consolidated"):
            model.config.architectures = ["Qwen2ForCausalLM"]
            model.config.save_pretrained(folder / name)
    return weights | dict.fromkeys(["two-files", "consolidated"], weights["fsdp"])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("partial")
    return folder, run_ranks(4, _save_all, folder)[0]


@pytest.fixture
def copy(written, tmp_path):
    folder, weights = written
    return lambda name: (shutil.copytree(folder / name, tmp_path / name), weights.get(name))


@pytest.mark.parametrize("name", MODELS)
def test_the_parts_give_the_model_and_its_config_confirms_it(copy, name):
    path, live = copy(name)

    assert_identical(converted(path), live)
    assert scan(path, deep=True).findings == convert(path, to="hf", dry_run=True).findings == []


def test_parts_in_any_placement_are_joined_with_a_word_on_the_last_rank(copy):
    path, live = copy("placements")

    assert_identical(converted(path), live)
    for findings in (scan(path).findings, convert(path, dry_run=True).findings):
        assert [(finding.code, finding.severity) for finding in findings] == [("partial-weights", "warning")]
        assert "last rank could not be seen" in findings[0].message


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_lost_file_is_refused_or_said_to_be_invisible(copy, name, has_config):
    path, _ = copy(name)
    if not has_config:
        (path / "config.json").unlink()
    files = sorted(path.glob("*.safetensors"))
    for file in files:
        data = file.read_bytes()
        file.unlink()
        if name == "replicated" and not has_config and file == files[-1]:  # It had whole tensors, which leave no trace.
            assert [finding.code for finding in convert(path, dry_run=True).findings] == ["partial-weights"]
        else:
            refusal = refusal_of(path)
            assert "missing" in f"{refusal.message} {refusal.help}"
            assert refusal in scan(path).errors
            with pytest.raises(CheckpointError):
                open_checkpoint(path)
        file.write_bytes(data)


def test_a_given_config_counts_in_place_of_the_one_beside_the_parts(copy, tmp_path):
    path, _ = copy("replicated")
    right = shutil.copy(path / "config.json", tmp_path)
    (path / "config.json").write_text(
        (path / "config.json").read_text().replace('"vocab_size": 45', '"vocab_size": 50')
    )

    assert "vocab_size" in refusal_of(path).message
    assert convert(path, config=right, dry_run=True).findings == []
    max(path.glob("*.safetensors")).unlink()
    assert refusal_of(path, config=right).code == "model-mismatch"


def test_the_folders_of_two_nodes_are_one_checkpoint(copy, tmp_path):
    first, _ = copy("fsdp")
    (second := tmp_path / "second").mkdir()
    for file in sorted(first.glob("*.safetensors"))[2:]:
        shutil.move(file, second)

    convert([second, first], output=tmp_path / "out")

    assert diff(tmp_path / "out", copy("hsdp")[0]).same


def test_both_forms_of_a_consolidated_save_give_the_model(copy):
    path, live = copy("consolidated")

    assert_identical(converted(path), live)
    assert_identical(converted(path / "sharded"), live)
    assert scan(path / "sharded").findings == []


def test_one_ranks_parts_never_pass_as_the_model(copy, tmp_path):
    parts = sorted(copy("fsdp")[0].glob("*.safetensors"))
    renamed = [shutil.copy(file, tmp_path / f"{number}.safetensors") for number, file in enumerate(parts)]
    # Without save_distributed all ranks write one file at once. It is least suspect if rank 0 is the last to.
    overwritten, _ = copy("overwritten")
    shutil.copy(parts[0], overwritten / "model-00001-of-00001.safetensors")

    for path in (overwritten, parts[0], *renamed):
        assert refusal_of(path).code == "unsupported-layout"


def test_whole_tensors_convert_as_they_are(tmp_path):
    weights = random_model("llama").state_dict()
    files = {name: 1 + ("layers.1" in name) for name in weights}
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "in"), fqn_to_index_mapping=files)
    dcp.save(weights, storage_writer=writer, no_dist=True)

    assert_identical(converted(tmp_path / "in"), weights)
    assert scan(tmp_path / "in").findings == []
