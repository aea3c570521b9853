"""The table behind `--to hf`, and its interpreter, against the installed transformers."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import conversion_mapping, core_model_loading

from ckpt_doctor.core.io.sources import LocalFile
from ckpt_doctor.core.tensors.reading import read_array
from ckpt_doctor.frameworks.translation.architecture import table
from ckpt_doctor.frameworks.translation.rules import Rule, translate
from ckpt_doctor.frameworks.translation.steps import STEPS
from ckpt_doctor.loaders.formats.detection import FileCache
from scripts import derive_transformers_table as script

REDERIVE = "run python scripts/derive_transformers_table.py"


def test_the_table_is_that_of_the_installed_release():
    assert table()["release"] == transformers.__version__, REDERIVE
    assert table()["rules"] == script.derive_rules(), REDERIVE
    assert table()["tasks"] == script.derive_tasks(), REDERIVE


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "MarianMTModel", "Gemma3ForConditionalGeneration", "VisionEncoderDecoderModel"]
)
def test_a_class_has_the_parts_and_ties_that_the_table_gives(name):
    assert table()["classes"][name] == script.describe(script.build(getattr(transformers, name))), REDERIVE


def rules_with_steps():
    """One of transformers' own converters for each sequence of steps in the table, with our row for it."""
    found = {}
    for transforms in conversion_mapping._build_checkpoint_conversion_mapping().values():
        for transform in transforms:
            if isinstance(transform, core_model_loading.WeightConverter):
                row = script.rule_of(transform)
                label = re.sub(r"\W+", "-", json.dumps([list(step.values()) for step in row["steps"]])).strip("-")
                found.setdefault(f"{label}-from-{len(row['save'][0])}-to-{len(row['save'][1])}", (transform, row))
    return found


RULES = rules_with_steps()


def test_the_table_uses_every_step_but_those_of_foreign_names():
    foreign = {"halve_heads", "split_qkv", "trim", "unbind"}
    assert {step["step"] for _, row in RULES.values() for step in row["steps"]} == set(STEPS) - foreign


@pytest.mark.parametrize("kind", RULES)
def test_each_kind_of_rule_gives_the_tensors_that_transformers_does(tmp_path, kind):
    transform, row = RULES[kind]
    sizes = {"num_attention_heads": 2, "vocab_size": 11, "split_ngram_parts": 3}
    config = SimpleNamespace(**sizes, get_text_config=lambda: SimpleNamespace(**sizes))
    shape = (8, 6) if "heads" in kind else (12, 4, 6) if kind.startswith("split") else (8, 4, 6)
    names = [f"layers.0.{pattern}".replace("\\", "") for pattern in transform.reverse_transform().source_patterns]
    live = {name.replace("..", "."): torch.randn(shape) for name in names}
    model = SimpleNamespace(_weight_conversions=[transform], config=config, get_parameter=lambda _: torch.empty(shape))
    torch.save(live, tmp_path / "live.pt")
    recipes = FileCache().load(LocalFile.at(str(tmp_path / "live.pt"))).root

    ours = translate(recipes, [Rule(*row["save"], row["steps"])], sizes, "live.pt")

    expected = core_model_loading.revert_weight_conversion(model, live)
    assert {name: read_array(each).tolist() for name, each in ours.items()} == {
        name: each.tolist() for name, each in expected.items()
    }
