import json
import shutil

import fsspec
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ckpt_doctor import convert, scan
from tests.support.cases import contents, copy_of, expected, hashes, target
from tests.support.conversions import converted, refusal_of, saved
from tests.support.program import doctor

W = torch.ones(2)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"strip_prefix": ["_orig_mod.", "module."]}, {"a.weight", "a.bias", "b.weight"}),
        ({"strip_prefix": "module", "rename": ["_orig_mod.=", "b.=c."]}, {"a.weight", "a.bias", "c.weight"}),
        ({"rename": {"module._orig_mod.": ""}, "include": "a.*", "exclude": "*.bias"}, {"a.weight"}),
    ],
)
def test_names_are_selected_and_changed(tmp_path, options, names):
    path = saved(tmp_path, {f"module._orig_mod.{name}": W.clone() for name in ("a.weight", "a.bias", "b.weight")})

    assert converted(path, **options).keys() == names


def test_a_wrapper_is_pointed_out_and_never_removed_unasked(tmp_path):
    path = saved(tmp_path, {"module._orig_mod.a": W})

    assert converted(path).keys() == {"module._orig_mod.a"}
    assert "--strip-prefix module. --strip-prefix _orig_mod." in convert(path, dry_run=True).notes[0]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"strip_prefix": "module."}, "name-clash"),
        ({"include": "nothing"}, "no-weights"),
        ({"trainable_only": True}, "no-weights"),
        ({"rename": "a=__metadata__"}, "unsupported-tensor"),
        ({"rename": "a"}, "usage"),
        ({"max_shard_size": "lots"}, "usage"),
        ({"limits": {"patience": 1}}, "usage"),
    ],
)
def test_a_selection_that_cannot_work_is_refused(tmp_path, options, code):
    assert refusal_of(saved(tmp_path, {"module.a": W, "a": W + 1}), **options).code == code


def test_only_true_ties_are_dropped(tmp_path):
    flat = torch.arange(4.0)
    path = saved(tmp_path, {"embed": flat[:2], "neighbour": flat[2:], "head": flat[:2]})

    result = convert(path, tied="drop", dtype="bf16")

    assert (result.parameters, result.left_out) == (4, ["head"])
    assert safe_open(result.path, "pt").metadata() == {"head": "embed", "format": "pt"}


@pytest.mark.parametrize("case", ["zero1-w2-bf16-frozen", "zero3-w2-bf16", "zero2-w4-bf16-moe"])
def test_trainable_only_keeps_what_was_trained(tmp_path, case):
    convert(target(case), output=tmp_path, trainable_only=True)

    assert hashes(tmp_path).keys() == set(expected(case)["trainable"])


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16", "max_shard_size": "4KB", "tied": "drop"}])
@pytest.mark.parametrize("case", ["hf-zero3-w8-llama", "hf-zero2-w2-qwen2", "hf4.38-crash-zero2-w2"])
def test_from_pretrained_opens_the_output_in_its_dtype(tmp_path, case, options):
    from transformers import AutoModelForCausalLM

    result = convert(target(case), output=tmp_path, **options)
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)

    assert not any(info.values())
    assert model.dtype == (torch.bfloat16 if options else torch.float32)
    assert model.num_parameters() == result.parameters
    assert hashes(tmp_path).items() <= expected(case)["module_weights" if options else "weights"].items()
    assert scan(tmp_path).errors == []


@pytest.mark.parametrize(
    ("name", "to", "output"),
    [
        ("a.pth.tar", "safetensors", "a.safetensors"),
        ("pytorch_model.bin", "safetensors", "model.safetensors"),
        ("a b é.ckpt", "torch", "a b é.weights.pt"),
    ],
)
def test_a_lone_file_is_written_beside_itself(tmp_path, name, to, output):
    convert(saved(tmp_path, {"w": W}, name), to)

    assert {path.name for path in tmp_path.iterdir()} == {name, output}


@pytest.mark.parametrize(
    ("standing", "path", "output"),
    [
        (".", "input/checkpoint-4", "safetensors-checkpoint-4"),
        ("input", "checkpoint-4", "safetensors-checkpoint-4"),
        ("input/checkpoint-4", ".", "safetensors-checkpoint-4"),
        ("input/checkpoint-4/global_step4", ".", "safetensors-global_step4"),
    ],
)
def test_the_default_folder_never_lies_inside_the_run(tmp_path, monkeypatch, standing, path, output):
    case = copy_of("hf-zero2-w2-qwen2", tmp_path).parent.parent
    monkeypatch.chdir(case / standing)

    convert(path)

    assert (case / output / "model.safetensors").exists()


def test_existing_output_is_kept_and_an_input_is_never_the_output(tmp_path):
    checkpoint = copy_of("hf-zero2-w2-qwen2", tmp_path)
    convert(checkpoint, output=tmp_path / "out")
    before = contents(tmp_path)
    weights = checkpoint / "model.safetensors"

    assert refusal_of(checkpoint, output=tmp_path / "out", dtype="bf16").code == "output-exists"
    assert "inputs" in refusal_of(checkpoint, output=checkpoint, force=True).message
    assert "inputs" in refusal_of(checkpoint, output=weights, force=True).message
    assert "inputs" in refusal_of(weights, output=weights, force=True).message
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("old", "new"), [("4KB", None), (None, "4KB"), ("4KB", "9KB")])
def test_force_leaves_no_stale_weights_and_keeps_other_files(tmp_path, old, new):
    source = target("hf-plain-llama")
    convert(source, output=tmp_path / "out", max_shard_size=old)
    convert(source, output=tmp_path / "fresh", max_shard_size=new)
    (tmp_path / "out" / "notes.txt").write_text("mine")

    convert(source, output=tmp_path / "out", max_shard_size=new, force=True)

    assert contents(tmp_path / "out") == contents(tmp_path / "fresh") | {"notes.txt": b"mine"}


def test_a_dry_run_reports_what_a_real_one_writes_and_writes_nothing(tmp_path):
    command = ["convert", target("hf-zero3-w8-llama"), "--to", "safetensors", "-o", tmp_path / "a" / "b", "--json"]

    planned = json.loads(doctor(*command, "--dry-run").stdout)
    assert list(tmp_path.iterdir()) == []
    assert doctor(*command).returncode == 0

    written = contents(tmp_path / "a" / "b")
    assert (sorted(planned["files"]), planned["bytes"]) == (sorted(written), sum(map(len, written.values())))


def test_a_trainer_state_is_written_alone(tmp_path):
    state = shutil.copy(target("hf-plain-llama") / "trainer_state.json", tmp_path / "trainer_state.json")

    convert(state, output=tmp_path / "clean.json")

    assert json.loads((tmp_path / "clean.json").read_text()) == json.loads(state.read_text())


def test_force_removes_an_earlier_state_that_belongs_to_the_old_weights(tmp_path):
    convert(target("hf-plain-llama").with_name("checkpoint-2"), output=tmp_path / "out", with_state=True)
    convert(target("hf-plain-llama"), output=tmp_path / "fresh")

    convert(target("hf-plain-llama"), output=tmp_path / "out", force=True)

    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("output", "code"), [("", "usage"), ("x.json", "usage"), ("x.safetensor", "usage"), ("x" * 300, "io-error")]
)
def test_an_output_that_cannot_be_meant_is_refused(tmp_path, monkeypatch, output, code):
    monkeypatch.chdir(tmp_path)

    assert refusal_of(saved(tmp_path, {"w": W}), output=output).code == code


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path):
    assert convert(saved(tmp_path, {"w": W}), output="~no such user/x", dry_run=True).path == "~no such user/x"


def test_a_prefix_that_is_only_inside_names_is_called_idle(tmp_path):
    notes = convert(saved(tmp_path, {"net.model.w": W}), strip_prefix="model.", dry_run=True).notes

    assert notes == ["--strip-prefix model. matches no name"]


def test_a_renaming_of_what_an_earlier_one_made_is_not_called_idle(tmp_path):
    path = saved(tmp_path, {"a.weight": W})

    assert converted(path, rename=["a.=b.", "b.=c."]).keys() == {"c.weight"}
    assert convert(path, rename=["a.=b.", "b.=c."], dry_run=True).notes == []
    assert convert(path, rename=["a.=b.", "a.=c."], dry_run=True).notes == ["--rename a. matches no name"]


@pytest.mark.parametrize("max_shard_size", [None, 8])
def test_the_default_folder_is_named_after_a_remote_folder(tmp_path, monkeypatch, max_shard_size):
    monkeypatch.chdir(tmp_path)
    convert(saved(tmp_path, {"a": W, "b": W + 1}), output="model", max_shard_size=max_shard_size)
    url = f"memory://{tmp_path.name}/net2.5-0.5B-chat"
    for file in (tmp_path / "model").iterdir():
        fsspec.filesystem("memory").put(str(file), f"{url}/{file.name}")

    assert convert(url).path == "safetensors-net2.5-0.5B-chat"


def test_a_deleted_working_directory_stops_only_an_output_that_would_go_there(tmp_path, monkeypatch):
    path = saved(tmp_path, {"w": W})
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()

    assert convert(path).path == str(tmp_path / "in.safetensors")
    assert convert(target("hf-plain-llama"), output=tmp_path / "out").tensors
    assert "working directory" in refusal_of(path, output="out").message
    assert "working directory" in refusal_of(target("hf-plain-llama"), output=None).message


@pytest.mark.parametrize("max_shard_size", [None, 8])
def test_the_format_entry_of_another_framework_stays(tmp_path, max_shard_size):
    save_file({"a": W, "b": W + 1}, tmp_path / "model.safetensors", {"format": "mlx"})

    convert(tmp_path / "model.safetensors", output=tmp_path / "first", max_shard_size=max_shard_size)
    convert(tmp_path / "first", output=tmp_path / "second")

    assert safe_open(tmp_path / "second" / "model.safetensors", "pt").metadata() == {"format": "mlx"}


@pytest.mark.parametrize("to", ["safetensors", "torch"])
def test_a_weight_that_zero3_never_saved_is_refused_with_advice_that_works(tmp_path, to):
    run = copy_of("zero3-w2-bf16", tmp_path)
    for path in run.rglob("*model_states.pt"):
        states = torch.load(path, weights_only=False)
        states["module"]["forgotten.weight"] = torch.zeros(0, dtype=torch.bfloat16)
        torch.save(states, path)

    finding = refusal_of(run, to=to)

    assert (finding.code, "--to" in finding.help, "--exclude" in finding.help) == ("hollow-weights", False, True)
    assert convert(run, to, tmp_path / "out", exclude="forgotten.weight").left_out == ["forgotten.weight"]


def test_the_size_hint_never_offers_a_command_that_lacks_the_users_flags():
    *_, note = convert(target("zero2-w2-bf16"), include="blocks.*", dry_run=True).notes

    assert note.endswith("add --dtype bf16")


def test_an_output_that_ends_in_pth_tar_is_a_file(tmp_path):
    convert(saved(tmp_path, {"state_dict": {"w": torch.ones(2)}}), "torch", tmp_path / "best.pth.tar")

    assert torch.load(tmp_path / "best.pth.tar")["state_dict"]["w"].tolist() == [1, 1]
