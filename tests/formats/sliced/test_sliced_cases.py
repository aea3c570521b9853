"""The bundled tensor-parallel and partial checkpoints, as saved and with each of their files lost, cut or copied."""

import itertools
import json
import re
import shutil

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

from ckpt_doctor import CheckpointError, convert, diff, latest, repair, scan
from ckpt_doctor.cli.main import main
from tests.support.cases import FIXTURES, contents, hashes

KINDS = {
    "autotp-llama-zero2-tp2-dp2": "deepspeed-tensor-parallel",
    "hf-partial-fsdp3": "hub-shards",
    "meta-llama3-mp2": "llama-slices",
    "titan-llama3-fsdp2-tp2": "dcp",
    "titan0.4-llama3-fsdp2": "dcp",
    "universal-qwen2-tp2": "universal",
}
DAMAGE = {"missing-file", "truncated", "corrupt", "mixed-shards", "bad-config", "not-a-checkpoint"}


class Case:
    def __init__(self, name, tmp_path):
        self.folder = shutil.copytree(FIXTURES / "parallel" / name, tmp_path / name)
        self.truth = json.loads((self.folder / "expected.json").read_text())
        self.path, self.output = self.folder / self.truth["target"], tmp_path / "out"
        flags = dict(zip(*[iter(self.truth.get("flags", ()))] * 2, strict=True))
        self.options = {"to": flags.get("--to", "safetensors")}
        if "--config" in flags:
            self.options["config"] = self.folder / flags["--config"]
        self.scanned = set()
        """The kinds of damage that a scan has found too."""

    def files(self):
        """Of a universal checkpoint's folders of one weight, which are all alike, only one and two masters."""
        kept = re.compile(r"(lm_head|embed_tokens)\.weight/fp32|\.0\.self_attn\.o_proj")
        files = sorted(path for path in self.path.rglob("*") if path.is_file())
        return [path for path in files if path.parent.parent.name != "zero" or kept.search(str(path))]

    def refusal(self):
        """None if it converts to the live model's weights."""
        try:
            convert(self.path, output=self.output, **self.options)
        except CheckpointError as failure:
            assert not self.output.exists()
            return failure.finding
        found, optional = hashes(self.output), self.truth.get("optional", ())
        shutil.rmtree(self.output)
        assert found == {
            name: each for name, each in self.truth["weights"].items() if name in found or name not in optional
        }
        return None


@pytest.fixture(params=KINDS)
def case(request, tmp_path):
    return Case(request.param, tmp_path)


def test_it_gives_the_live_models_weights(case):
    before = contents(case.folder)

    report = scan(case.path, torch="2.13", deep=True)

    assert {finding.code for finding in report.findings} <= {"needs-allowlist"}
    assert [(each.kind, each.convertible) for each in report.checkpoints] == [(KINDS[case.folder.name], True)]
    assert case.refusal() is None
    repair(case.path, in_place=True)
    assert contents(case.folder) == before


def test_show_and_diff_see_the_whole_tensors(case):
    convert(case.path, output=case.output, to="safetensors")

    assert diff(case.path, case.output).same
    shown = CliRunner().invoke(main, ["show", str(case.path), "--stats", "--json"])
    assert shown.exit_code == 0
    assert json.loads(shown.stdout)["parameters"] == scan(case.path).checkpoints[0].parameters


@pytest.mark.parametrize("name", ["autotp-llama-zero2-tp2-dp2", "meta-llama3-mp2", "universal-qwen2-tp2"])
def test_the_saved_state_restores_every_file(name, tmp_path):
    case = Case(name, tmp_path)
    convert(case.path, output=tmp_path / "state", with_state=True)
    names = contents(case.path).keys()
    shutil.rmtree(case.path)

    convert(tmp_path / "state", to="torch", output=case.path)

    assert contents(case.path).keys() == names
    assert case.refusal() is None


@pytest.mark.parametrize("name", ["meta-llama3-mp2", "titan-llama3-fsdp2-tp2", "titan0.4-llama3-fsdp2"])
def test_the_translated_model_computes_the_live_models_logits(name, tmp_path):
    case = Case(name, tmp_path)
    live = json.loads((case.folder / "logits.json").read_text())

    convert(case.path, output=case.output, **case.options)

    model = AutoModelForCausalLM.from_pretrained(case.output, dtype=torch.float32)
    logits = model(torch.tensor(live["input_ids"]).reshape(1, -1)).logits
    torch.testing.assert_close(logits, torch.tensor(live["logits"]).reshape(logits.shape), rtol=0, atol=live["atol"])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("autotp-llama-zero2-tp2-dp2", "global_step2"),
        ("universal-qwen2-tp2", "global_step2_universal"),
        ("titan-llama3-fsdp2-tp2", "step-20"),
    ],
)
def test_latest_takes_the_save_unless_it_has_lost_a_file(name, save, tmp_path):
    run = Case(name, tmp_path).folder / "input"
    assert latest(run).path == str(run / save)

    max(path for path in (run / save).rglob("*") if path.is_file()).unlink()

    assert latest(run).path is None


def test_an_export_in_a_tags_folder_does_not_hide_the_save(tmp_path):
    run = Case("autotp-llama-zero2-tp2-dp2", tmp_path).folder / "input"
    convert(run, output=tmp_path / "out", max_shard_size="4KB")
    shutil.copytree(tmp_path / "out", run / "global_step2", dirs_exist_ok=True)

    assert latest(run).path == str(run / "global_step2")


def test_the_hint_to_resume_from_a_universal_checkpoint_has_its_setting(tmp_path):
    run = Case("universal-qwen2-tp2", tmp_path).folder / "input"
    shutil.copytree(run / "global_step2_universal", run / "global_step4_universal")
    (run / "global_step4_universal/zero/optimizer_state.pt").unlink()

    said = " ".join(CliRunner().invoke(main, ["scan", str(run)]).stdout.split())

    assert '"checkpoint": {"load_universal": true}' in said
    assert "tag='global_step2_universal'" in said


def _assert_right_or_named(case, *culprits):
    refusal = case.refusal()
    if refusal is None:
        return
    assert refusal.code in DAMAGE, refusal
    assert any(culprit in f"{refusal.path} {refusal.message}" for culprit in culprits), refusal
    kind = refusal.code, re.sub("[0-9]", "", refusal.path.rpartition("/")[2])
    if kind not in case.scanned and "params.json" not in f"{refusal.path} {refusal.message}":
        assert scan(case.path).errors
        case.scanned.add(kind)


def test_any_one_file_may_be_lost(case):
    for file in case.files():
        data = file.read_bytes()
        file.unlink()
        _assert_right_or_named(case, file.name, "of the last rank")
        file.write_bytes(data)


def test_any_one_file_may_be_cut(case):
    for file, share in zip(case.files(), itertools.cycle([0.5, 0.99, 0])):
        data = file.read_bytes()
        file.write_bytes(data[: int(len(data) * share)])
        _assert_right_or_named(case, file.name)
        file.write_bytes(data)


def test_any_one_file_may_be_copied_over_another(case):
    files = case.files()
    for number, file in enumerate(files):
        if file.name.startswith(("exp_avg", "step")):
            continue  # No weight is read from a universal moment.
        data, others = file.read_bytes(), [*files[number + 1 :], *files[:number]]
        neighbours = [each for each in others if (each.parent, each.suffix) == (file.parent, file.suffix)]
        namesakes = [each for each in others if each.name == file.name]
        for other in (*neighbours[:1], *namesakes[:1]):
            file.write_bytes(other.read_bytes())
            _assert_right_or_named(case, file.name, other.name)
        file.write_bytes(data)


def test_a_file_of_each_kind_may_be_copied_under_a_further_number(case):
    for file in {re.sub("[0-9]", "", file.name): file for file in case.files()}.values():
        for number in re.finditer(r"(?<=[-_.])[0-9]+", file.name):
            for new in "24":
                copy = file.with_name(f"{file.name[: number.end() - 1]}{new}{file.name[number.end() :]}")
                if not copy.exists():
                    shutil.copy(file, copy)
                    _assert_right_or_named(case, copy.name)
                    copy.unlink()
