"""The steps that docs/reference/architecture.md gives for a new layout are followed on a copy of the package."""

import json
import os
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.conversions import assert_identical
from tests.support.program import doctor

PROJECT = Path(__file__).parents[2]


def test_a_new_layout_is_one_module_and_one_row(tmp_path):
    section = (PROJECT / "docs/reference/architecture.md").read_text().partition("## Adding a layout")[2]
    module, row = re.findall(r"```(?:python|text)\n(.*?)```", section, re.DOTALL)[:2]
    package = shutil.copytree(PROJECT / "ckpt_doctor", tmp_path / "copy/ckpt_doctor")
    (package / "loaders/layouts/stages.py").write_text(module)
    registry = package / "loaders/discovery/registry.py"
    registry.write_text(registry.read_text().replace("LAYOUTS = (\n", f"LAYOUTS = (\n{row}"))
    parts = [{"a.weight": torch.randn(2, 3)}, {"b.weight": torch.randn(4)}]
    for number, part in enumerate(parts):
        (tmp_path / f"node{number}").mkdir()
        torch.save(part, tmp_path / f"node{number}/stage{number}.pt")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(package.parent)}}

    report = json.loads(doctor("scan", "node0", "node1", "--json", **options).stdout)
    doctor("convert", "node0", "node1", "-o", "out.safetensors", **options)

    assert [(each["kind"], each["tensors"]) for each in report["checkpoints"]] == [("stages", 2)]
    assert_identical(load_file(tmp_path / "out.safetensors"), parts[0] | parts[1])
