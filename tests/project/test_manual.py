"""Runs the commands that the manual shows, on real checkpoints under the names that each page gives them.

A URL is replaced by a local path. The walk-throughs, and the commands that reports print, have tests of their own.
"""

import gzip
import re
import shlex
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from ckpt_doctor import convert
from ckpt_doctor.cli.main import main
from tests.commands.convert.test_whole_models import tiny_pipeline
from tests.commands.reports.test_snapshots import edit_a_copy
from tests.support import lightning_runs
from tests.support.cases import FIXTURES
from tests.support.ranks import run_ranks

PROJECT = Path(__file__).parents[2]
ZERO = "hf-zero3-w8-llama/input/checkpoint-4"
PLAIN = "hf-plain-llama/input/checkpoint-4"
LORA, BASE = "hf-zero3-w3-lora/input/checkpoint-4", "hf-zero3-w3-lora/base"
LIGHTNING = "lightning-namespace/input/epoch=1-step=6.ckpt"
LOG = "hf-crash-tensor-plain/train.log"
MEGATRON, META = "megatron/torch_dist-mixtral-ep2-distributed-adam/input", "parallel/meta-llama3-mp2/input"
TITAN, PARTIAL = "parallel/titan-llama3-fsdp2-tp2/input", "parallel/hf-partial-fsdp3/input"
PLACEHOLDER = re.compile(r"\b(?:FILE|DIR|RUN|OUT|PATH)\b")


def export_of(fixture):
    return lambda path: convert(FIXTURES / fixture, to="hf", output=path)


def wrapped_base(path):
    weights = load_file(FIXTURES / BASE / "model.safetensors")
    torch.save({"state_dict": {f"model.{name}": tensor for name, tensor in weights.items()}}, path)


def lightning_shards(path):
    run_ranks(2, lightning_runs.train_each, path.parent)
    (path.parent / "fsdp2/last.ckpt").rename(path)


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(FIXTURES / LIGHTNING, "policy.pth")


def tarred(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(FIXTURES / PLAIN, "code/checkpoint-500")


def node(number):
    def make(path):
        others = shutil.ignore_patterns(*(f"*pp_rank_{rank}_*" for rank in range(8) if rank // 4 != number))
        shutil.copytree(FIXTURES / ZERO, path, ignore=others)

    return make


INPUTS = {
    "README.md": {
        "out/checkpoint-500": ZERO,
        "lora/checkpoint-500": LORA,
        "base-model": BASE,
        "model.pt": LIGHTNING,
        "train.log": LOG,
        "hf://distilbert/distilgpt2": BASE,
    },
    "docs/ci.md": {"models": PLAIN, "upload": ZERO},
    "docs/export.md": {
        "out": "hf-plain-llama/input",
        "out/checkpoint-500": PLAIN,
        "hf://Qwen/Qwen3-0.6B": ZERO,
        "lora/checkpoint-500": LORA,
        "my-adapter": export_of(LORA),
        "base-model": BASE,
        "hf://org/model": BASE,
        "last.ckpt": wrapped_base,
        "run/last.ckpt": lightning_shards,
        "my-pipeline": lambda path: tiny_pipeline(1).save_pretrained(path),
    },
    "docs/inspecting.md": {
        "epoch=1-step=6.ckpt": LIGHTNING,
        "checkpoint-4": PLAIN,
        "edited.pt": lambda path: edit_a_copy(path.parent),
        "training_args.bin": f"{PLAIN}/training_args.bin",
    },
    "docs/model-parallel.md": {
        "checkpoints": MEGATRON,
        "checkpoints/iter_0002000": f"{MEGATRON}/iter_0000020",
        "hf://Qwen/Qwen3-8B": export_of(MEGATRON),
        "hf://meta-llama/Llama-3.1-8B": f"{TITAN}/hf-config.json",
        "outputs/checkpoint/step-2000": f"{TITAN}/step-20",
        "Llama3.1-70B": META,
        "hf://meta-llama/Llama-3.1-70B": export_of(META),
        "step-2000/model": PARTIAL,
        "hf://Qwen/Qwen3-4B": f"{PARTIAL}/config.json",
        "out/checkpoint-500": "parallel/autotp-llama-zero2-tp2-dp2/input",
        "out/global_step500_universal": "parallel/universal-qwen2-tp2/input/global_step2_universal",
    },
    "docs/remote.md": {
        "hf://distilbert/distilgpt2": BASE,
        "s3://my-bucket/run/checkpoint-500": ZERO,
        "https://example.com/model.ckpt": LIGHTNING,
    },
    "docs/reshard.md": {"out/checkpoint-4": ZERO},
    "docs/resuming.md": {"out": "hf-plain-llama/input", "train.log": LOG},
    "docs/weights-only.md": {"out/checkpoint-4": ZERO, "last.ckpt": LIGHTNING},
    "docs/reference/commands.md": {"out/checkpoint-500": ZERO, "last.ckpt": LIGHTNING, "old.pt": LIGHTNING},
    "docs/reference/containers.md": {
        "ppo.zip": zipped,
        "model.tar.gz": tarred,
        "model.pt.gz": lambda path: path.write_bytes(gzip.compress((FIXTURES / LIGHTNING).read_bytes())),
    },
    "docs/reference/layouts.md": {"node0/checkpoint-500": node(0), "node1/checkpoint-500": node(1)},
    "docs/reference/state-format.md": {"out/checkpoint-500": ZERO},
}


def local(name):
    return name.replace("://", "/")


def lay_out(inputs):
    for name, source in inputs.items():
        path = Path(local(name)).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        if callable(source):
            source(path)
        else:
            (shutil.copytree if (FIXTURES / source).is_dir() else shutil.copy)(FIXTURES / source, path)


def examples(page):
    """Each command with a real path, and the output that the page shows for it, if any."""
    text = (PROJECT / page).read_text()
    for match in re.finditer(r"(?:^(\$ )?|`)ckpt-doctor (\w+ [^`#\n]+)", text, re.MULTILINE):
        shown = re.split(r"^\$ |^```", text[match.end() + 1 :], maxsplit=1, flags=re.M)[0] if match[1] else None
        if not PLACEHOLDER.search(match[2]):
            yield match[2].strip(), shown


@pytest.mark.slow
@pytest.mark.parametrize("page", INPUTS)
def test_each_command_works_and_prints_what_the_page_shows(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    lay_out(INPUTS[page])

    assert list(examples(page))
    for example, shown in examples(page):
        command, _, redirected = local(example).partition(" > ")
        words = shlex.split(command)
        # Several examples are ways to one and the same output.
        done = CliRunner().invoke(main, words + ["--force"] * (words[0] == "convert"), catch_exceptions=False)
        if redirected:
            Path(redirected).write_text(done.stdout)
        if not shown:
            assert done.exit_code == 0, f"{example}\n{done.output}"
        else:
            pattern = ".*".join(map(re.escape, re.split(r"^\.\.\.\n", shown, flags=re.MULTILINE)))
            assert re.fullmatch(pattern, done.output, re.DOTALL), f"{example}\n{done.output}"
