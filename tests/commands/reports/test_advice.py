"""The next step that a scan advises is the one that the file's own loader can use."""

import argparse
import collections
import os
import pickle
import re
import shlex

import lightning
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from lightning.fabric.utilities.data import AttributeDict

from ckpt_doctor import scan
from ckpt_doctor.cli.main import main
from tests.support import real_torch
from tests.support.crafted import Calls, saved, zipped

WEIGHTS = {"layer.weight": torch.ones(2, 2), "layer.bias": torch.ones(2)}


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def steps(path):
    lines = run("scan", path).output.splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("  ckpt-doctor ")]


def test_a_model_of_a_library_is_exported_so_that_the_library_opens_it(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    config.save_pretrained(tmp_path / "model")
    saved(model.state_dict(), tmp_path / "model/pytorch_model.bin")

    (step,) = steps(tmp_path / "model")

    assert step == ["convert", str(tmp_path / "model"), "--to", "hf"]
    assert run(*step, "-o", tmp_path / "out").exit_code == 0
    assert torch.equal(type(model).from_pretrained(tmp_path / "out").lm_head.weight, model.lm_head.weight)


def test_weights_without_a_config_are_exported_as_they_are(tmp_path):
    saved(WEIGHTS, tmp_path / "pytorch_model.bin")

    assert steps(tmp_path) == [["convert", str(tmp_path), "--to", "safetensors"]]


def lightning_file(folder, settings):
    content = {"pytorch-lightning_version": lightning.__version__, "state_dict": WEIGHTS, "hyper_parameters": settings}
    return saved(content | {"seen": range(3)}, folder / "last.ckpt")


@pytest.mark.parametrize(("setting", "first"), [(argparse.Namespace(width=3), "allowlist"), (3, "convert")])
def test_the_allowlist_comes_first_if_the_loader_needs_an_object(tmp_path, setting, first):
    assert steps(lightning_file(tmp_path, {"setting": setting}))[0][0] == first


@pytest.mark.parametrize(("setting", "is_advised"), [(argparse.Namespace(width=3), False), (3, True)])
def test_a_rewrite_is_not_advised_if_the_loader_could_not_use_it(tmp_path, setting, is_advised):
    path = lightning_file(tmp_path, AttributeDict(setting=setting))

    assert any("torch" in step for step in steps(path)) == is_advised


@pytest.mark.parametrize(
    ("loader", "write"),
    [
        ("pickle.load", lambda path: path.write_bytes(pickle.dumps({"mean": 0.5}))),
        ("torch.jit.load", lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(str(path))),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_file_that_is_not_for_torch_load_is_sent_to_its_own_loader(tmp_path, loader, write):
    write(path := tmp_path / "in.pt")

    (finding,) = scan(path, torch="2.13").findings

    assert loader in finding.help
    assert not any("torch" in step for step in steps(path))


@pytest.mark.parametrize(("array", "is_advised"), [(torch.ones(2), True), (np.ones(2), False)])
def test_a_plain_pickle_is_exported_only_if_it_is_of_torch(tmp_path, array, is_advised):
    (path := tmp_path / "in.pkl").write_bytes(pickle.dumps({"layer.weight": array}))

    assert bool(steps(path)) == is_advised


def test_a_dangerous_pickle_is_not_sent_to_a_loader(tmp_path):
    (path := tmp_path / "in.pkl").write_bytes(pickle.dumps(Calls(os.getcwd)))

    assert all(finding.help.startswith("do not load") for finding in scan(path).findings)


class History:
    def mean(self):
        return 0


def naming(*names):
    """Opcodes for a tuple of these globals."""
    return b"\x80\x02(" + "".join("c{}\n{}\n".format(*name.rsplit(".", 1)) for name in names).encode() + b"t."


def suggested_trust(path):
    (finding,) = scan(path, torch="2.13").errors
    flags = re.search(r"add (--trust [^;]+)", finding.help)
    return shlex.split(flags[1])[1::2] if flags else None


@pytest.mark.parametrize(
    ("value", "patterns"),
    [
        ([History(), Calls(getattr, History, "mean")], [f"{__name__}.History"]),
        (Calls(getattr, collections.Counter, "total"), ["collections.Counter.total"]),
    ],
    ids=["own class", "known class"],
)
def test_the_suggested_trust_covers_what_getattr_fetches(tmp_path, value, patterns):
    path = saved(value, tmp_path / "in.pt")

    assert suggested_trust(path) == patterns
    assert scan(path, trust=patterns).errors == []
    (step,) = steps(path)
    assert real_torch.load_after(run(*step).stdout, path) is not None


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (["mine.A", "other.B"], ["mine.A", "other.B"]),
        ([*(f"mine.nets.m{i}.Net" for i in range(9)), "other.B"], ["mine.nets.*", "other.B"]),
        (["*.*"], ["[*].[*]"]),
        ([f"torch.thing{i}" for i in range(9)], None),
    ],
    ids=["few", "many of a package", "a wildcard as a name", "many of torch"],
)
def test_the_suggested_trust_is_enough_and_no_wider_than_a_package(tmp_path, names, patterns):
    path = zipped(naming(*names), tmp_path / "in.pt")

    assert suggested_trust(path) == patterns
    assert bool(scan(path, trust=patterns or ()).errors) == (patterns is None)
