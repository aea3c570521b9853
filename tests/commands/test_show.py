import argparse
import json
import math
import os
import pty
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from ckpt_doctor.cli.main import main
from ckpt_doctor.cli.render.show_plot import plot
from tests.support.cases import CASES, FIXTURES, copy_of, expected, target
from tests.support.program import doctor

TOKEN = "hf_" + "x" * 34


def show(*args):
    return CliRunner().invoke(main, ["show", *map(str, args)], catch_exceptions=False)


def shown(*args):
    return json.loads(show(*args, "--json").stdout)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "in.pt")
        return tmp_path / "in.pt"

    return save


@pytest.mark.parametrize("case", CASES)
def test_every_layout_is_shown_in_80_columns(case, monkeypatch):
    monkeypatch.chdir(FIXTURES / case)

    done = show(expected(case)["target"], "--stats")

    assert done.exit_code == 0
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.mark.parametrize("case", ["hf-zero3-w8-llama", "zero2-w4-bf16-moe", "dcp-fsdp2-w3", "lightning-namespace"])
def test_names_and_shapes_are_those_of_the_live_model(case):
    shapes = {tensor["name"]: tensor["shape"] for tensor in shown(target(case))["tensors"]}

    assert shapes == {name: entry["shape"] for name, entry in expected(case)["weights"].items()}


def test_ties_and_frozen_weights_are_counted_as_torch_does(saved):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 5))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)

    report = shown(saved(model))

    assert report["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert [each["name"] for each in report["tensors"] if not each["trainable"]] == ["1.weight", "1.bias"]
    assert [(each["name"], each["tied_to"]) for each in report["tensors"] if each["tied_to"]] == [
        ("2.weight", "0.weight")
    ]


def test_the_bytes_of_weights_and_optimizer_are_told_apart(saved):
    model = torch.nn.Linear(100, 100)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    path = saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()})

    shares = shown(path)["bytes"]

    assert shares["weights"] == sum(parameter.nbytes for parameter in model.parameters())
    assert shares["optimizer"] == sum(each.nbytes for state in optimizer.state.values() for each in state.values())
    assert sum(shares.values()) == path.stat().st_size


def test_only_layers_that_are_alike_are_folded(tmp_path):
    weights = {f"layers.{index}.weight": torch.ones(3 if index == 4 else 2) for index in range(12)}
    weights["layers.10.weight"][0] = math.nan
    save_file(weights, path := tmp_path / "in.safetensors")

    assert "{0..3,5..11}.weight" in show(path).stdout
    assert "{0..3,5..9,11}.weight" in show(path, "--stats").stdout
    assert "1 NaN, 0 infinite" in show(path, "--stats").stdout
    assert "{" not in show(path, "--all").stdout


def test_statistics_equal_torchs(saved):
    torch.manual_seed(0)
    finite = torch.randn(1000).bfloat16()
    path = saved({"weight": torch.cat([finite, torch.tensor([math.nan, math.inf, -math.inf]).bfloat16()])})

    [tensor] = shown(path, "--stats")["tensors"]

    truth = {"minimum": finite.min().item(), "maximum": finite.max().item(), "mean": finite.double().mean().item()}
    assert tensor["statistics"] == pytest.approx(truth | {"nan": 1, "infinite": 2})


def test_training_arguments_are_those_that_torch_loads():
    path = target("hf-plain-llama") / "training_args.bin"
    arguments = torch.load(path, weights_only=False)

    values = shown(path)["values"]

    assert (values["learning_rate"], values["optim"]) == (arguments.learning_rate, arguments.optim.value)
    assert shown(path.parent, "--key", "learning_rate")["values"] == arguments.learning_rate


def test_a_key_opens_values_or_weights(saved):
    weights = {"a.b.weight": torch.ones(2), "a.bc.weight": torch.ones(2)}
    path = saved({"model": weights, "ema": dict(weights), "log": {"val.loss": [torch.tensor(0.5), None, math.nan]}})

    assert "2 sets of weights" in show(path).stdout
    assert [tensor["name"] for tensor in shown(path, "--key", "ema.a.b")["tensors"]] == ["weight"]
    assert shown(path, "--key", "log.val.loss")["values"] == [0.5, None, "nan"]
    assert "log.val.loss.1: None" in show(path, "--key", "log.val.loss.1").stdout
    assert (done := show(path, "--key", "absent")).exit_code == 1
    assert "no-such-key" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--all"], ["--json"], ["--key", "args"], ["--key", "args.wandb_api_key"]])
def test_secrets_are_redacted(saved, flags):
    arguments = argparse.Namespace(wandb_api_key="hunter2hunter2", argv=[TOKEN], by_token={TOKEN: 1})

    text = show(saved({"args": arguments}), *flags).stdout

    assert "<redacted>" in text
    assert "hunter2" not in text
    assert TOKEN not in text


def in_a_terminal(*args, **env):
    reading, writing = pty.openpty()
    command = [sys.executable, "-m", "ckpt_doctor", "show", *args]
    subprocess.run(command, stdout=writing, env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}, check=True)
    try:
        return os.read(reading, 4096).decode()
    finally:
        os.close(reading)
        os.close(writing)


def test_text_from_a_file_stays_text_in_a_terminal(saved):
    nasty = "[red]:smile:\x1b]0;title\x07"
    path = saved({f"{nasty}.weight": torch.ones(1), nasty: nasty})

    plain = in_a_terminal(path, NO_COLOR="1")

    assert plain.count("[red]:smile:\\x1b]0;title\\x07") == 3
    assert "\x1b" not in plain
    assert "\x1b[" in in_a_terminal(path)


def test_a_terminal_without_unicode_gets_ascii():
    done = doctor("show", target("hf-plain-llama"), env={**os.environ, "PYTHONIOENCODING": "ascii"})

    assert "####" in done.stdout
    assert "\\u" not in done.stdout


def test_cycles_and_doubling_references_end(saved):
    cycle, doubling = [], ["leaf"]
    cycle.append(cycle)
    for _ in range(60):
        doubling = [doubling, doubling]
    path = saved({"cycle": cycle, "doubling": doubling})

    assert shown(path, "--key", "cycle")["values"] == ["<cycle>"]
    assert len(show(path, "--key", "doubling").stdout) < 2000
    assert len(show(path, "--json").stdout) < 10_000_000


def test_a_run_lists_its_checkpoints_with_their_health(tmp_path):
    newest = copy_of("hf-plain-llama", tmp_path)
    os.truncate(newest / "model.safetensors", 9000)

    report = shown(newest.parent)

    assert [(each["step"], each["errors"]) for each in report["checkpoints"]] == [(2, []), (4, ["truncated"])]
    assert report["step"] == 2


def test_a_cut_file_is_shown_with_its_error_and_an_impostor_is_not(saved):
    path = saved({"weight": torch.ones(1000)})
    os.truncate(path, 2000)

    done = show(path)
    assert (done.exit_code, "[1000]" in done.stdout, "truncated" in done.stderr) == (0, True, True)
    path.write_text("<html>")
    assert show(path).exit_code == 1


def test_a_state_with_odd_values_is_plotted_as_far_as_it_goes(tmp_path):
    history = [{"step": 1, "loss": "tensor(2.5)"}, 7, {"step": "x", "loss": 1}, {"step": 3, "loss": math.nan}]
    state = {"global_step": 3, "epoch": [], "best_metric": 10**400, "log_history": history}
    (path := tmp_path / "trainer_state.json").write_text(json.dumps(state))

    assert shown(path)["trainer"]["curves"] == {"loss": [[1, 2.5], [3, None]]}
    assert "first at step 3" in show(path).stdout


def test_one_spike_among_many_steps_shows():
    points = [(step, 9.0 if step == 7777 else 1.0) for step in range(10_000)]

    top, *_, bottom, _ = plot(points, 43, ascii_only=True)

    assert top == "9 |" + " " * 31 + "#"
    assert len(bottom) == 43


def test_stats_finds_a_nan_in_an_optimizer(tmp_path):
    state = torch.load(FIXTURES / "hf-plain-llama/input/checkpoint-4/optimizer.pt")
    state["state"][17]["exp_avg"].view(-1)[5] = float("nan")
    torch.save(state, tmp_path / "optimizer.pt")

    assert "1 NaN" in doctor("show", tmp_path / "optimizer.pt", "--stats").stdout
