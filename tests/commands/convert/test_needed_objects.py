"""`--to torch` warns if a framework's loader needs what became plain data, and follows OmegaConf's references."""

import argparse
import dataclasses
import pathlib
import sys
import types

import lightning
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf

from ckpt_doctor import CheckpointError, convert
from tests.support.conversions import saved


def rewritten(folder, content, **options):
    result = convert(saved(folder, content), to="torch", output=folder / "out.ckpt", **options)
    return folder / "out.ckpt", [finding for finding in result.findings if finding.code == "object-needed"]


class Module(lightning.LightningModule):
    def __init__(self, setting, use):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        use(setting)


def opens(path, use):
    try:
        Module.load_from_checkpoint(path, use=use, weights_only=False)
    except (AttributeError, TypeError):
        return False
    return True


@pytest.mark.parametrize(
    ("setting", "use"),
    [
        (torch.nn.GELU, lambda kind: kind()),
        (argparse.Namespace(width=3), lambda arguments: arguments.width),
        ({"data": [pathlib.Path("data")]}, lambda paths: paths["data"][0] / "train"),
        (OmegaConf.create({"width": 3}), lambda config: config.width),
        (np.arange(3), lambda array: array.astype(float)),
        (torch.bfloat16, lambda dtype: torch.ones(1, dtype=dtype)),
        (np.float64(0.5), lambda rate: rate * 2),
        ({"sizes": (1, 2)}, lambda settings: settings["sizes"][1]),
    ],
    ids=lambda each: type(each).__name__,
)
@pytest.mark.parametrize("mapping", [dict, AttributeDict])
def test_the_warning_comes_exactly_when_load_from_checkpoint_then_fails(tmp_path, mapping, setting, use):
    content = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": Module(None, str).state_dict(),
        "hyper_parameters": mapping(setting=setting),
        "callbacks": {"ModelCheckpoint": {"dirpath": pathlib.Path("run")}},
    }

    output, warnings = rewritten(tmp_path, content)

    assert opens(tmp_path / "in.pt", use)
    assert opens(output, use) == (not warnings)
    assert all("ckpt-doctor allowlist" in warning.help for warning in warnings)


def class_named(monkeypatch, name, base=object):
    """A class that is pickled under the name of one in a package that is not installed."""
    module, _, short = name.rpartition(".")
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        monkeypatch.setitem(sys.modules, ".".join(parts[:end]), types.ModuleType(".".join(parts[:end])))
    kind = type(short, (base,), {"__module__": module})
    setattr(sys.modules[module], short, kind)
    return kind


@pytest.mark.parametrize(
    ("name", "base", "content"),
    [
        ("ultralytics.nn.tasks.DetectionModel", torch.nn.Linear, lambda kind: {"model": None, "ema": kind(2, 2)}),
        ("fastai.learner.Learner", argparse.Namespace, lambda kind: kind(model=torch.nn.Linear(2, 2))),
        ("torchao.quantization.Int8Tensor", torch.Tensor, lambda kind: {"w": torch.ones(2).as_subclass(kind)}),
    ],
    ids=["ultralytics", "fastai", "torchao"],
)
def test_the_warning_names_the_class_that_another_loader_needs(tmp_path, monkeypatch, name, base, content):
    _, [warning] = rewritten(tmp_path, content(class_named(monkeypatch, name, base)))
    assert name in warning.message


@dataclasses.dataclass
class Typed:
    size: int = 8
    text: str = "${size}"
    rate: float = "${size}"


CONFIG = {
    "base": 8,
    "name": "small",
    "nothing": None,
    "sizes": {"small": 1, "list": [4, {"deep": "${base}"}, "${.0}"]},
    "model": {
        "width": "${base}",
        "chained": "${model.width}",
        "sibling": "${.width}",
        "above": "${..name}",
        "text": "runs/${name}-${ base }-${nothing}",
        "indexed": "${sizes.list[1].deep} ${sizes.list.0}",
        "nested": "${sizes.${name}}",
        "section": "${sizes}",
        "through": "${model.section.small}",
    },
}


@pytest.mark.parametrize(
    "config", [OmegaConf.create(CONFIG), OmegaConf.create(CONFIG).model, OmegaConf.structured(Typed)]
)
def test_plain_references_get_the_values_that_omegaconf_gives(tmp_path, config):
    output, _ = rewritten(tmp_path, {"config": config})
    assert repr(torch.load(output)["config"]) == repr(OmegaConf.to_container(config, resolve=True))


def test_resolvers_and_broken_references_stay_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    texts = {
        "resolver": "${oc.env:SECRET}",
        "in_part": "${base}/${oc.env:SECRET}",
        "by_way_of": "${resolver}",
        "absent": "${no.such}",
        "circle": "${circle}",
        "escaped": r"\${base}",
    }
    content = {"base": 8, **texts, "inner": {"own_parent": "${inner}"}}
    output, _ = rewritten(tmp_path, {"config": OmegaConf.create(content)})
    assert torch.load(output)["config"] == content


def test_references_that_double_at_every_level_are_refused(tmp_path):
    levels = {f"k{level}": f"${{k{level + 1}}}" * 2 for level in range(40)} | {"k40": "x"}
    with pytest.raises(CheckpointError) as caught:
        rewritten(tmp_path, {"config": OmegaConf.create(levels)}, limits={"values": 20_000})
    assert caught.value.finding.code == "over-limit"
