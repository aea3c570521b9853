"""Text reports, compared whole. After a change of wording, run this file with UPDATE_SNAPSHOTS=1."""

import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.cases import FIXTURES
from tests.support.program import doctor

SNAPSHOTS = Path(__file__).parent / "snapshots"


def cut_a_shard(folder):
    os.truncate(folder / "checkpoint-4/global_step4/bf16_zero_pp_rank_5_mp_rank_00_optim_states.pt", 4000)


def edit_a_copy(folder):
    weights = load_file(folder / "checkpoint-4/model.safetensors")
    weights["lm_head.weight"][3, 5] += 0.25
    weights["model.norm.weight"] = weights["model.norm.weight"].bfloat16()
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][:30]
    weights["score.weight"] = torch.ones(2)
    kept = {f"module.{name}": tensor for name, tensor in weights.items() if "input_layernorm" not in name}
    torch.save(kept, folder / "edited.pt")


REPORTS = {
    "scan-zero3": ("hf-zero3-w8-llama", "scan checkpoint-4 --torch 2.13", None),
    "scan-cut-shard": ("hf-zero3-w8-llama", "scan checkpoint-4/global_step4 --torch 2.13", cut_a_shard),
    "scan-crashed-run": ("hf-crash-tensor-plain", "scan --torch 2.13", None),
    "convert-zero3": ("hf-zero3-w8-llama", "convert checkpoint-4 --to safetensors -o out", None),
    "convert-hf": ("hf-zero2-w2-qwen2", "convert checkpoint-4 --to hf -o out", None),
    "convert-lora-verbose": ("hf-zero3-w3-lora", "convert checkpoint-4 --to hf -o out -v", None),
    "convert-cut-shard": ("hf-zero3-w8-llama", "convert checkpoint-4 --to safetensors -o out", cut_a_shard),
    "convert-lightning": ("lightning-namespace", "convert epoch=1-step=6.ckpt --to safetensors", None),
    "show-crashed-run": ("hf-crash-tensor-plain", "show", None),
    "show-lightning": ("lightning-namespace", "show epoch=1-step=6.ckpt", None),
    "show-key": ("lightning-namespace", "show epoch=1-step=6.ckpt --key optimizer_states.0", None),
    "show-frozen-stats": ("zero1-w2-bf16-frozen", "show --stats", None),
    "diff-same": ("hf-zero2-w2-qwen2", "diff checkpoint-4 checkpoint-4/model.safetensors --weights module", None),
    "diff-edited": ("hf-plain-llama", "diff checkpoint-4 edited.pt", edit_a_copy),
}


@pytest.mark.parametrize("name", REPORTS)
def test_the_report_reads_as_recorded(tmp_path, name):
    case, arguments, prepare = REPORTS[name]
    folder = shutil.copytree(FIXTURES / case / "input", tmp_path / "run")
    if prepare:
        prepare(folder)

    done = doctor(*shlex.split(arguments), cwd=folder, encoding="utf-8", env={**os.environ, "PYTHONUTF8": "1"})

    errors = f"--- stderr\n{done.stderr}" if done.stderr else ""
    report = f"$ ckpt-doctor {arguments}\n{done.stdout}{errors}--- exit {done.returncode}\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / f"{name}.txt").write_text(report, encoding="utf-8")
    assert report == (SNAPSHOTS / f"{name}.txt").read_text(encoding="utf-8")
